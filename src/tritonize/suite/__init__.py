"""Many problems, on this machine's GPUs or on a Ray cluster."""
