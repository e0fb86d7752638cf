"""What a foreign file may import, and how much a reply may leave to PyTorch.

These keep a result honest. They confine nothing: that is the sandbox's job.
"""

import ast
import re
import sys
from collections.abc import Iterator, Mapping, Sequence

from tritonize.llm.advice import MOVES, VENDOR, is_vendors
from tritonize.records.generated import Brief

_LOADERS = {"importlib", "runpy", "pkgutil", "zipimport"}
_BUILTINS = {"exec", "eval", "__import__"}
_NOT_TRITON = re.compile(
    r"(^|\.)(torch\.(compile|jit)|_inductor|_dynamo|cpp_extension|_python_dispatch|no_dispatch"
    r"|_DisableTorchDispatch)(\.|$)|\.numpy$"
)
_SMALL_SHARE = 8
"""PyTorch may finish a reduction: together its ops may touch an eighth of the largest tensor."""
_FUSED = re.compile(
    r".*(attention|dist|pool|rnn|lstm|gru|convolution|embedding_bag|linalg(?!_vector_norm)).*"
    r"|_trilinear|_fft.*|.*mm"
)
"""These never finish anything: one may do it all, without the tensors that the reference makes."""


def breach_in(tree: ast.Module, brief: Brief, stem: str | None, reply: bool) -> str | None:
    """Why this code may not even run. `stem` is the reference's module."""
    allowed = {"torch", "triton", *sys.stdlib_module_names} - _LOADERS
    allowed |= {name.partition(".")[0] for name in _imports(ast.parse(brief.carried))}
    allowed |= {name.partition(".")[0] for name in _imports(ast.parse(brief.reference))}
    for name in _imports(tree):
        package = name.partition(".")[0]
        if package == "tritonize" or (package == stem and package not in allowed):
            whose = "tritonize" if package == "tritonize" else "the reference"
            return f"It imports {whose}, but the file must stand alone."
        if reply and package not in allowed:
            return (
                f"It imports {package or 'from its own folder'}. Import only torch, triton, what "
                "the reference imports, and the standard library without its loaders."
            )
    if not reply:
        return None
    nodes = list(ast.walk(tree))
    called = {n.func.id for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)}
    dotted = [_dotted(node) for node in nodes if isinstance(node, ast.Attribute)]
    banned = [*sorted(called & _BUILTINS), *filter(_NOT_TRITON.search, [*_imports(tree), *dotted])]
    if banned:
        return f"It uses {banned[0]}. The work must be done by Triton kernels that the file holds."
    return None


def excess_work(brief: Brief, seen: Sequence[str], counted: Mapping[str, int]) -> str | None:
    """Why too much is PyTorch's. `seen` ops ran in any trial, `counted` at the example's size."""
    computes = brief.ops.keys() - MOVES
    fuses = any(not is_vendors(op) for op in computes)
    # One with an epilogue of its own, such as addmm, only where the reference calls it too.
    free = {
        op
        for family, plain in VENDOR.items()
        if fuses and computes & set(family)
        for op in {*plain, *computes.intersection(family)}
    }
    # Where the reference only moves data, a copy at the example's size is the work.
    sizes = {
        op: n for op, n in counted.items() if op not in free and not (computes and op in MOVES)
    }
    elsewhere = [op for op in seen if op not in {*counted, *free, *MOVES}]
    if sum(sizes.values()) * _SMALL_SHARE <= brief.largest:
        sizes = {op: n for op, n in sizes.items() if _FUSED.fullmatch(op)}
    if not (ops := [*sizes, *elsewhere]):
        return None
    may = "allocate, copy and cast" if computes else "allocate"
    may += ", call the reference's matmul or convolution" * bool(free)
    return (
        f"PyTorch does real work here ({', '.join(ops)}). It may only {may}, and combine a few "
        "partial results. Do the rest in Triton at every size, or raise where you cannot."
    )


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{x.name}" for x in node.names)


def _dotted(node: ast.expr) -> str:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id if isinstance(node, ast.Name) else "", *parts[::-1]])
