"""An upgrade of torch or Triton can break two places: compat/, and what generated files carry."""

import ast
import re
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src" / "tritonize"
# A generated file or a bundle cannot import tritonize, so what launches its kernels has its own.
LAUNCHING = ("launcher", "tracing", "checks", "bundle/calling", "bundle/driver", "bundle/replay")

# Gluon is no offence: it is a language that kernels are written in, as `triton.language` is.
_PRIVATE_PATH = re.compile(
    r"(torch|triton)(\.\w+)*\._(?!_)[\w.]*"
    r"|(triton\.(backends|compiler|runtime)|torch\.fx\.experimental)(\.[\w.]+)?"
)
_OF_NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}
_BY_NAME = re.compile(r"[gs]etattr|hasattr|delattr|.*\bpatch\.object")
_OF_COMPILED_KERNELS = {"asm", "packed_metadata", "launch_metadata"}
_OF_MODULES = {"_buffers", "_modules", "_parameters"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in _OF_NAMED_TUPLES


def dotted(node):
    match node:
        case ast.Name():
            return node.id
        case ast.Attribute():
            return f"{dotted(node.value)}.{node.attr}"
        case ast.Call():
            return f"{dotted(node.func)}()"
    return "..."


def imported(node):
    """Each name that it binds, with the dotted path behind it."""
    if isinstance(node, ast.Import):
        return [(x.asname or x.name.partition(".")[0], x.name) for x in node.names]
    if isinstance(node, ast.ImportFrom):
        package = "tritonize" if node.level else node.module
        return [(x.asname or x.name, f"{package}.{x.name}") for x in node.names]
    return []


def offences(source):
    """Types are unknown here, so an underscore is foreign unless the file shows whose it is."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = [pair for node in nodes for pair in imported(node)]
    known = {"tritonize", *sys.stdlib_module_names}
    owners = {"self", "cls", "super()"}
    owners |= {name for name, path in imports if path.partition(".")[0] in known}
    owners |= {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    methods = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}

    found = {path for _, path in imports if _PRIVATE_PATH.fullmatch(path)}
    for node in nodes:
        match node:
            case ast.Attribute(value=owner, attr=name):
                foreign = is_private(name) and name not in methods and dotted(owner) not in owners
                if foreign or name in _OF_COMPILED_KERNELS or _PRIVATE_PATH.fullmatch(dotted(node)):
                    found.add(dotted(node))
            case ast.Call(func=function, args=[_, ast.Constant(value=str(name)), *_]):
                foreign = is_private(name) or name in _OF_COMPILED_KERNELS
                if foreign and _BY_NAME.fullmatch(dotted(function)):
                    found.add(name)
            case ast.Constant(value=str(text)):
                if text in _OF_MODULES or _PRIVATE_PATH.fullmatch(text):
                    found.add(text)
    return found


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from triton.compiler import compile",
        "triton.runtime.driver.active",
        "torch.cuda._sleep(1)",
        "tensor._version",
        "compiled.asm['ptx']",
        "getattr(tensor, '_base', None)",
        "hasattr(compiled, 'packed_metadata')",
        "mock.patch.object(torch.cuda, '_DeviceGuard', guard)",
        "importlib.import_module('torch._inductor.compile_fx')",
        "vars(module)['_parameters']",
    ],
)
def test_each_way_in_is_seen(source):
    assert offences(source)


def test_public_names_and_our_own_pass():
    assert not offences("import os, torch; os._exit(self._code); torch.__version__; pair._fields")


def test_private_apis_stay_in_their_homes():
    files = {path.relative_to(SOURCE): path for path in SOURCE.rglob("*.py")}
    away = {name.as_posix(): path for name, path in files.items() if name.parts[0] != "compat"}
    found = {name: offences(path.read_text()) for name, path in away.items()}
    assert len(found) > 100
    expected = {f"runtime/{name}.py" for name in LAUNCHING}
    assert {name for name, used in found.items() if used} == expected
