"""Load a problem: a reference, its example inputs and its settings."""
