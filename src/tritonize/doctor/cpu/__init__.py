"""Rules for code that runs on the CPU."""
