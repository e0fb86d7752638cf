"""Is a candidate right? Nothing that `checker` imports needs torch: its workers do."""
