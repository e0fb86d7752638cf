"""Import a user's Python file, whatever its name and folder."""

import __future__

import ast
import contextlib
import hashlib
import importlib
import importlib.machinery
import io
import linecache
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType

import torch

from tritonize.problem.constants import with_constants
from tritonize.problem.devices import cuda_redirected
from tritonize.problem.errors import user_error
from tritonize.problem.reading import read_source

_folders: list[str] = []
"""The folders that were added to `sys.path`, so that files can import their siblings."""
_imported: dict[Path, ModuleType] = {}


@contextlib.contextmanager
def already_imported(module: ModuleType) -> Iterator[None]:
    """Let `import_file` give this module, and not run its file a second time."""
    path = Path(str(module.__file__))
    _imported[path] = module
    try:
        yield
    finally:
        del _imported[path]


def remember_source(file: str, text: str) -> None:
    """Let tracebacks, `inspect` and `triton.jit` see this text as the file's."""
    lines = io.StringIO(text if text.endswith("\n") else text + "\n").readlines()
    linecache.cache[file] = (len(text), None, lines, file)


def import_file(
    path: Path | str,
    constants: Mapping[str, int] | None = None,
    excuse: Callable[[BaseException], bool] | None = None,
) -> ModuleType:
    """Run the file as a new module. Raises InputError if it cannot be read or does not finish.

    Where a top-level statement raises an error that `excuse` accepts, the next one runs.
    """
    path = Path(path).absolute()
    if path in _imported:
        return _imported[path]
    text = read_source(path)
    remember_source(str(path), text)
    try:
        if constants:
            text = with_constants(text, constants)
        code = compile(text, str(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        raise user_error(error, "reading the file", "Fix the syntax.") from error

    name = _module_name(path)
    module = ModuleType(name)
    module.__file__ = str(path)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, origin=str(path))
    sys.modules[name] = module
    shim = contextlib.nullcontext() if torch.cuda.is_available() else cuda_redirected("cpu")
    try:
        with _as_script(path), shim, _driver(text):
            if excuse is None:
                exec(code, vars(module))
            else:
                _run_each_statement(text, code, module, excuse)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        advice = 'Fix that line, or move it under `if __name__ == "__main__":`.'
        if isinstance(error, ImportError):
            advice = "Install that module, or put it beside the file and import it by its name."
        raise user_error(error, f"importing {path.name}", advice) from error
    return module


def _run_each_statement(
    text: str, whole: CodeType, module: ModuleType, excuse: Callable[[BaseException], bool]
) -> None:
    flags = whole.co_flags & __future__.annotations.compiler_flag
    tree = ast.parse(text)
    module.__doc__ = ast.get_docstring(tree, clean=False)
    for statement in tree.body:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            continue  # Alone, any string would pass for the docstring.
        code = compile(ast.Module([statement], []), whole.co_filename, "exec", flags, True)
        try:
            exec(code, vars(module))
        except (Exception, SystemExit) as error:
            if not excuse(error):
                raise


def _driver(text: str) -> contextlib.AbstractContextManager:
    if "triton" not in text:
        return contextlib.nullcontext()
    from tritonize.compat.triton_jit import stand_in_driver  # It imports Triton.

    return stand_in_driver()


def _module_name(path: Path) -> str:
    """A free name that is the same in every process, for the sake of compilers' caches."""
    stem = re.sub(r"\W|^(?=\d)", "_", path.stem, flags=re.ASCII)
    name = first = f"{stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    count = 1
    while name in sys.modules:
        count += 1
        name = f"{first}_{count}"
    return name


@contextlib.contextmanager
def _as_script(path: Path) -> Iterator[None]:
    """Give the file the `sys.path` and `sys.argv` that `python file.py` would."""
    folder = str(path.resolve().parent)
    importlib.invalidate_caches()
    _forget_shadowed_siblings(folder)
    argv, sys.argv = sys.argv, [str(path)]
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.argv = argv
        if folder in sys.path:
            sys.path.remove(folder)
        # Functions may import siblings later. At the end of the path, a sibling named
        # `profile.py` cannot take the place of a module that torch imports lazily.
        if folder not in sys.path:
            sys.path.append(folder)
        if folder not in _folders:
            _folders.append(folder)


def _forget_shadowed_siblings(folder: str) -> None:
    """Two folders may each have a `helpers.py`: drop another folder's, if this one has its own."""
    others = [other for other in _folders if other != folder]
    find = importlib.machinery.PathFinder.find_spec
    for entry in Path(folder).iterdir() if others else ():
        name = entry.name.removesuffix(".py")
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if loaded and any((spec := find(name, [o])) and spec.origin == loaded for o in others):
            for key in [key for key in sys.modules if key.partition(".")[0] == name]:
                del sys.modules[key]
