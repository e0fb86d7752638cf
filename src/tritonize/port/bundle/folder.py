"""Put a bundle in its folder, whole or not at all, and never over files that are not a bundle's."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tritonize.errors import InputError
from tritonize.runtime.bundle.manifest import FILE_NAME, KIND, LOADER, MANIFEST

_STAGING = ".tritonize-staging-"
_PARTS = ("kernels", LOADER, MANIFEST)  # the manifest comes last, and makes the folder a bundle
_LEFT_BEHIND = re.compile(rf"{LOADER}/__pycache__/[^/]+|{re.escape(_STAGING)}.*")


def require_buildable(folder: Path, force: bool) -> None:
    """The folder must be new or empty, or with `force` hold a bundle and nothing else."""
    try:
        nearest = next(
            path for path in (folder, *folder.absolute().parents) if os.path.lexists(path)
        )
        if not nearest.is_dir():
            raise InputError(f"--bundle {folder}: {nearest} is not a folder. Name another.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"--bundle {folder}: cannot write to {nearest}. Name another folder.")
        occupied = False
        for path in folder.rglob("*"):
            name = path.relative_to(folder).as_posix()
            if _LEFT_BEHIND.fullmatch(name) or (path.is_dir() and not path.is_symlink()):
                continue
            if not (_was_bundle(folder) and (name == MANIFEST or FILE_NAME.fullmatch(name))):
                raise InputError(
                    f"--bundle {folder} holds {name}, which is no part of a bundle, so nothing "
                    "there is replaced, even with --force. Name a new or empty folder."
                )
            occupied = True
    except OSError as error:
        raise InputError(f"--bundle {folder}: {error.strerror}. Name another folder.") from error
    if occupied and not force:
        raise InputError(f"--bundle {folder} already holds a bundle. Add --force to replace it.")


def _was_bundle(folder: Path) -> bool:
    """Also true of a damaged one."""
    manifest = folder / MANIFEST
    return (folder / LOADER).is_dir() or (
        manifest.is_file() and f'"{KIND}"'.encode() in manifest.read_bytes()
    )


def write_bundle(folder: Path, files: Mapping[str, bytes], force: bool) -> None:
    """The folder itself stays, since it may be a mount point or the current one."""
    require_buildable(folder, force)  # again: compiling took a while
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
            new, old = Path(staging, "new"), Path(staging, "old")
            old.mkdir()
            for name, content in files.items():
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).write_bytes(content)
            leaving = [(folder / part, old / part) for part in reversed(_PARTS)]
            arriving = [(new / part, folder / part) for part in _PARTS]
            _move_all([move for move in leaving if move[0].exists()] + arriving)
        for stale in folder.glob(f"{_STAGING}*"):
            shutil.rmtree(stale, ignore_errors=True)
    except BaseException as error:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        if isinstance(error, OSError):
            raise InputError(f"Cannot write the bundle {folder}: {error.strerror}.") from error
        raise


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    with contextlib.ExitStack() as undo:
        for source, destination in moves:
            source.rename(destination)
            undo.callback(destination.rename, source)
        undo.pop_all()
