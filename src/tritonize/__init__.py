"""PyTorch code in; a readable, checked, tuned Triton file out, with the evidence."""
