"""On the PYTHONPATH of a command that `tritonize doctor` records."""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    folder = os.environ.get("TRITONIZE_RECORD_FOLDER")
    package = os.path.join(os.path.dirname(here), "__init__.py")
    spec = importlib.util.spec_from_file_location("_tritonize_hook", package)
    if folder and spec:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        importlib.import_module(spec.name + ".attaching").attach(folder)


def _chain() -> None:
    """Run the sitecustomize that this one hides."""
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    try:
        _start()
    finally:
        _chain()
