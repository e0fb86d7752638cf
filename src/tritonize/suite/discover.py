"""From the command's paths to tasks. No file is run here."""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from importlib import resources
from pathlib import Path

from tritonize.errors import InputError
from tritonize.problem.constants import with_constants
from tritonize.problem.spec import ProblemSpec
from tritonize.records.stamp import provenance
from tritonize.suite import builtin
from tritonize.suite.sources import Sources, gathered, parsed
from tritonize.suite.task import Method, Task

_INPUTS = {"get_inputs", "make_inputs"}


@dataclass(frozen=True)
class Found:
    tasks: list[Task]
    skipped: list[Path]
    """The files in the folders that neither are problems nor belong to one."""


def discover(
    paths: Sequence[str],
    method: Method,
    only: Sequence[str] = (),
    candidates: Path | None = None,
) -> Found:
    """The problems at `paths`, or the built-in ones. Raises InputError if there are none."""
    if candidates and not candidates.is_dir():
        raise InputError(f"{candidates}: no such folder. --candidates takes a folder of files.")
    tasks, skipped = _from_paths(paths, candidates) if paths else (list(_built_in()), [])
    if not tasks:
        raise InputError(
            f"Found no problem in {', '.join(paths)}. A problem's file defines get_inputs()."
        )
    chosen = [replace(task, method=method) for task in _selected(tasks, only)]
    if candidates:
        chosen = [replace(task, candidate=_candidate(task, tasks, candidates)) for task in chosen]
    return Found(chosen, skipped)


def _built_in() -> Iterator[Task]:
    for problem, small in builtin.SMALL.items():
        large = resources.files(builtin).joinpath(f"{problem}.py").read_text("utf-8")
        for size, text in {"small": with_constants(large, small), "large": large}.items():
            name = f"{problem}_{size}"
            yield Task(name, problem, Sources(f"{name}.py", {f"{name}.py": text.encode()}))


def _from_paths(paths: Sequence[str], candidates: Path | None) -> tuple[list[Task], list[Path]]:
    problems: dict[tuple[Path, str | None], Path] = {}
    roots, skipped = [], []
    for text in paths:
        if (folder := Path(os.path.abspath(text))).is_dir():
            roots.append(folder)
            files, others = _sorted_out(list(_python_files(folder, candidates)))
            for file in files:
                problems.setdefault((file.resolve(), None), file)
            skipped += others
        else:
            spec = ProblemSpec.parse(text)
            assert spec.path is not None
            roots.append(spec.path.parent)
            problems.setdefault((spec.path.resolve(), spec.name), spec.path)
    root = os.path.commonpath(roots)
    tasks: dict[str, Task] = {}
    for (_, function), file in problems.items():
        name = file.relative_to(root).as_posix().removesuffix(".py")
        name += f".{function}" if function else ""
        if name in tasks:
            raise InputError(f"Two problems would be named {name}. Rename {file}.")
        tasks[name] = Task(name, name, gathered(file), function)
    return [tasks[name] for name in sorted(tasks, key=_natural)], skipped


def _natural(name: str) -> list[int | str]:
    """So that 2_relu comes before 10_gelu."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _python_files(root: Path, candidates: Path | None) -> Iterator[Path]:
    def wanted(folder: Path) -> bool:
        return not (
            folder.name.startswith((".", "_"))
            or os.path.exists(folder / "pyvenv.cfg")
            or (candidates and folder.resolve() == candidates.resolve())
        )

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}. Name the folders that can be read.")

    for folder, folders, names in os.walk(root, onerror=refuse):
        folders[:] = sorted(name for name in folders if wanted(Path(folder, name)))
        for name in sorted(names):
            if name.endswith(".py") and not name.startswith((".", "_")):
                yield Path(folder, name)


def _sorted_out(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """The problems, and the files that are of no use to them."""
    sources = {file: gathered(file) for file in files}
    imported = {
        file.resolve().parent / name
        for file, found in sources.items()
        for name in found.files
        if name != found.main
    }
    problems, others = [], []
    for file, found in sources.items():
        data = found.files.get(found.main)
        tree = None if data is None else parsed(data)
        names, defined = _names(tree) if tree else (set(), set())
        is_candidate = (
            (data is not None and provenance(file) != "foreign")
            or ("ModelNew" in names and "Model" not in names)
            or file.with_name(file.name.replace("_triton.py", ".py")) in sources.keys() - {file}
        )
        if is_candidate:
            continue
        if file.resolve() in imported:
            if names & _INPUTS and defined - _INPUTS - {"get_init_inputs"}:
                problems.append(file)
        # A file that cannot be read may well be a problem, so it must count as a failure.
        elif tree is None or names & {"Model", *_INPUTS}:
            problems.append(file)
        else:
            others.append(file)
    return problems, others


def _names(tree: ast.Module) -> tuple[set[str], set[str]]:
    """Every name that the file binds, and its public functions and classes."""
    definitions = (ast.FunctionDef, ast.ClassDef)
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, definitions):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    defined = {node.name for node in tree.body if isinstance(node, definitions)}
    return names, {name for name in defined if not name.startswith("_")}


def _tails(name: str) -> list[str]:
    """a/b/c, b/c and c."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _selected(tasks: list[Task], patterns: Sequence[str]) -> list[Task]:
    def matches(task: Task, pattern: str) -> bool:
        names = [*_tails(task.name), task.problem]
        return any(name == pattern or fnmatchcase(name, pattern) for name in names)

    for pattern in patterns:
        if not any(matches(task, pattern) for task in tasks):
            some = ", ".join(task.name for task in tasks[:20]) + ", ..." * (len(tasks) > 20)
            raise InputError(f"--only {pattern} matches no problem. The names are {some}.")
    return [task for task in tasks if not patterns or any(matches(task, p) for p in patterns)]


def _candidate(task: Task, tasks: list[Task], folder: Path) -> Sources | None:
    """Folders may be left out of a candidate's path, unless it could then be another problem's."""
    others = [other for other in tasks if other.problem != task.problem]
    taken = {tail for other in others for tail in _tails(other.name)}
    stems = [task.name, *(tail for tail in _tails(task.name) if tail not in taken), task.problem]
    reference = task.reference.origin
    for stem in stems:
        for path in (folder / f"{stem}_triton.py", folder / f"{stem}.py"):
            if path.is_file() and not (reference and reference.resolve() == path.resolve()):
                return gathered(path.absolute())
    return None
