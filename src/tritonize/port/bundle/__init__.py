"""Build a bundle: binaries, and the allocations and launches that a call makes."""
