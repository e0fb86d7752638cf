"""Diagnose a Triton file from its compiler and from the addresses of a sample of programs."""
