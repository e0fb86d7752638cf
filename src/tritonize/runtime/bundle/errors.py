"""How a bundle fails."""

try:
    from ...errors import TritonizeError
except ImportError:  # the copy inside a bundle
    TritonizeError = Exception  # type: ignore[assignment, misc]


class BundleError(ValueError, TritonizeError):
    """The bundle is damaged, does not suit this GPU, or was not built for this call."""
