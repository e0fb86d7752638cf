"""Load and run a bundle. It needs torch and cuda-bindings, and neither Triton nor a compiler.

Each bundle carries a copy of this package, so its imports are relative.
"""

import os
from typing import TYPE_CHECKING, Any

from .errors import BundleError

if TYPE_CHECKING:
    from .calling import Bundle

__all__ = ["BundleError", "load_bundle"]


def load_bundle(path: str | os.PathLike[str], state: Any = None, *, ptx: bool = False) -> "Bundle":
    """Check a bundle's files, and return it as a function. No GPU is touched until it is called.

    A bundled module takes its parameters and buffers from `state`, a module or a state dict, at
    each call. With `ptx`, the driver compiles the portable PTX even where a cubin would run.
    """
    from .manifest import read_bundle

    manifest, images = read_bundle(path)

    from .calling import Bundle  # imports torch, which the builder's own process does without

    return Bundle(manifest, images, state, ptx)
