"""Versioned results. Nothing here imports torch."""
