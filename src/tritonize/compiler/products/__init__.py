"""Matmuls and convolutions: each is a kernel of its own, which takes in the work that follows."""
