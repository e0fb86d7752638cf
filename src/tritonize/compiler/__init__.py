"""From a reference's graph to the source of a Triton file."""
