"""A reference's graph: its ops without mutation, its symbolic sizes, and what they must obey."""
