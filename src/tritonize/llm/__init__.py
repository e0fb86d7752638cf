"""Ask a language model for kernels. Nothing here imports torch, or runs a reply."""
