"""The version, apart from the package so that any floor may import it."""

__version__ = "0.1.0"
