"""Read a bundle's folder, and refuse one that is not exactly as it was written."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from .errors import BundleError

FORMAT = 1
KIND = "tritonize bundle"
MANIFEST = "manifest.json"
LOADER = "tritonize_loader"
FILE_NAME = re.compile(rf"kernels/\w[\w.-]*\.(cubin|ptx)|{LOADER}/\w+\.py", re.ASCII)

Json = dict[str, Any]


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def checksum(manifest: Json) -> str:
    """Of all that the manifest says, however it is indented and whatever ends its lines."""
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return digest(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def read_bundle(path: str | os.PathLike[str]) -> tuple[Json, dict[str, bytes]]:
    """The manifest and the files. What runs later is these bytes, whatever befalls the folder."""
    folder = Path(path).expanduser()
    if folder.name == MANIFEST and folder.is_file():
        folder = folder.parent
    manifest = _read_manifest(folder)
    files = {name: _read_file(folder, name, wanted) for name, wanted in manifest["files"].items()}
    for variant in manifest["variants"]:
        for kernel in variant["kernels"]:
            if kernel["file"] not in files:
                raise _damaged(folder, f"{MANIFEST} has no checksum for {kernel['file']}")
    return manifest, files


def _read_manifest(folder: Path) -> Json:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except OSError as error:
        raise BundleError(
            f"{folder} is not a bundle: cannot read {MANIFEST} ({error.strerror}). "
            "Give the folder that `tritonize port FILE --bundle DIR` wrote."
        ) from None
    except ValueError:
        raise _damaged(folder, f"{MANIFEST} is not JSON, so its checksum is lost") from None
    if not isinstance(manifest, dict) or manifest.get("kind") != KIND:
        raise BundleError(f"{folder} is not a bundle: its {MANIFEST} is not tritonize's.")
    # Before the checksum, which a later format may compute in another way.
    found = manifest.get("format")
    if isinstance(found, int) and found > FORMAT:
        raise BundleError(
            f"{folder} is a bundle of format {found}, and this loader reads format {FORMAT}. "
            f"Upgrade tritonize, or use the {LOADER} package inside the bundle."
        )
    if manifest.get("checksum") != checksum(manifest):
        raise _damaged(folder, f"{MANIFEST} does not match its checksum")
    return manifest


def _read_file(folder: Path, name: str, wanted: str) -> bytes:
    # Links are followed, since build systems and model caches lay files out as links.
    if not FILE_NAME.fullmatch(name):
        raise _damaged(folder, f"{MANIFEST} names {name!r}, which is no file of a bundle")
    try:
        content = (folder / name).read_bytes()
    except OSError as error:
        raise _damaged(folder, f"cannot read {name} for its checksum ({error.strerror})") from None
    if digest(content) != wanted:
        raise _damaged(folder, f"{name} does not match its checksum")
    return content


def _damaged(folder: Path, cause: str) -> BundleError:
    return BundleError(f"The bundle {folder} is damaged: {cause}. Copy or build it again.")
