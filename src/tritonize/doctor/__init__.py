"""From any profile to the few things worth fixing. Reading one never imports torch."""
