"""Print a plan as a file that a person would be glad to maintain."""
