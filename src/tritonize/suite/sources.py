"""A Python file with the siblings that it imports: what a task's key covers, and what travels."""

import ast
import contextlib
import hashlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Sources:
    main: str
    files: Mapping[str, bytes] = field(repr=False)
    """By path from the main file's folder. A file that could not be read is left out."""
    origin: Path | None = None
    """Where the main file is, if it is on this machine."""

    @property
    def digest(self) -> str:
        # The main file's name is left out: the task has its own.
        named = {"" if name == self.main else name: data for name, data in self.files.items()}
        return hashlib.sha256(repr(sorted(named.items())).encode()).hexdigest()

    def on_disk(self, folder: Path) -> Path:
        """The main file: in place, among its data files, or else unpacked into `folder`."""
        if self.origin:
            return self.origin
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder / self.main


def gathered(path: Path) -> Sources:
    """The file and all that its import statements reach in its folder. Nothing is run."""
    main = path.resolve()
    files: dict[str, bytes] = {}
    waiting = [main]
    while waiting:
        file = waiting.pop()
        name = file.relative_to(main.parent).as_posix()
        with contextlib.suppress(OSError):
            if name not in files and file.is_file():
                files[name] = file.read_bytes()
                waiting += _imported(parsed(files[name]), file, main.parent)
    return Sources(main.name, files, path)


def parsed(data: bytes) -> ast.Module | None:
    """None for what is not Python, which the worker that loads it explains."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(data.decode("utf-16") if data.startswith(b"\xff\xfe") else data)
    except (SyntaxError, ValueError, RecursionError):
        return None


def _imported(tree: ast.Module | None, file: Path, root: Path) -> Iterator[Path]:
    """Every file under `root` that an import could mean, whether or not it exists."""
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Import):
            base, modules = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.relative_to(root).parts):
            base = file.parents[node.level - 1] if node.level else root
            modules = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        else:
            continue
        for module in modules:
            folder = base
            for part in filter(None, module.split(".")):
                yield from (folder / f"{part}.py", folder / part / "__init__.py")
                folder /= part
