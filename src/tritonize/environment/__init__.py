"""What this machine can do. Whatever may crash or hang is tried in a process of its own."""
