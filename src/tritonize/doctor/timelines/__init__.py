"""Rules for a program over time: what the GPU waited for."""
