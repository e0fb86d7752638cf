"""From a graph with its backward pass to a plan for each pass."""
