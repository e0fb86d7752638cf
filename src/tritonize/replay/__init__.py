"""`tritonize.graphed`: replay a call as one CUDA graph."""
