"""Assemble the generated file: kernels, the user's function, and the plumbing last."""

import hashlib
import inspect
from dataclasses import dataclass

from tritonize.compiler.emit.interface import Interface, signature_text
from tritonize.compiler.emit.linker import LIBRARY, Linker
from tritonize.compiler.emit.mapped import MappedInterface
from tritonize.compiler.emit.maps import print_map
from tritonize.compiler.emit.products import print_product
from tritonize.compiler.emit.rows import print_reduction
from tritonize.compiler.emit.scans import print_scan
from tritonize.compiler.emit.skeleton import Context, Printed
from tritonize.compiler.emit.text import formatted, indented
from tritonize.compiler.emit.twins import merge_twins
from tritonize.compiler.expr import lookups_in
from tritonize.compiler.library.mapping import Mapping
from tritonize.compiler.plan import Kernel, Plan
from tritonize.problem.spec import Carried

_IMPORTS = [
    *(f"import {module}" for module in ("builtins", "collections", "math", "torch", "triton")),
    "import triton.language as tl",
    "from torch.autograd import forward_ad",
    "from torch.compiler import is_dynamo_compiling",
    "from triton.language.extra import libdevice",
]
_OUT_OF_RANGE = (
    "An index out of range raises no error, since that would synchronise. It reads nothing, and "
    "gives NaN, or 0 in a type that has no NaN."
)


@dataclass(frozen=True)
class Face:
    """How the reference looks to its callers, which the generated file copies."""

    name: str
    signature: inspect.Signature
    carried: Carried
    is_module: bool


def _variants(kernel: Kernel, context: Context) -> list[Printed]:
    if kernel.tiling:
        return [print_product(kernel, context)]
    if kernel.find("scan"):
        return print_scan(kernel, context)
    return print_reduction(kernel, context) if kernel.inner else [print_map(kernel, context)]


def print_file(
    plan: Plan, face: Face, linker: Linker, mapping: Mapping | None = None
) -> tuple[str, list[str]]:
    """The source, without its docstring; and what it takes, as lines for that docstring."""
    stem = "forward" if face.is_module else face.name
    context = Context(plan.graph, stem, linker.link, frozenset(linker.names.values()))
    printed = {kernel: _variants(kernel, context) for kernel in plan.kernels()}
    if "grouped_lists" in plan.library_functions:
        merge_twins(variant for variants in printed.values() for variant in variants)
    kernels = [variant.source for variants in printed.values() for variant in variants]

    interface: Interface | MappedInterface
    if mapping:
        interface = MappedInterface(plan, mapping, linker.link, stem)
    else:
        interface = Interface(plan, printed, linker.link, stem)
    signature = signature_text(face.signature, face.is_module)
    public = interface.outer(f"def {'forward' if face.is_module else face.name}{signature}:")
    if face.is_module:
        public = [f"class ModelNew({face.carried.base}):", *indented(public)]
    work = ["\n".join(public)]
    registration = []
    if interface.work:
        work.append(interface.inner())
        digest = hashlib.sha256("".join(kernels + work).encode()).hexdigest()[:8]
        registration.append(interface.operator(digest))
    records = [
        f"{name} = collections.namedtuple({name!r}, {list(fields)})"
        for name, fields in interface.records.items()
        if name not in face.carried.names
    ]
    futures = [line for line in face.carried.imports if line.startswith("from __future__")]
    parts = [
        "\n".join(dict.fromkeys([*futures, *_IMPORTS, *linker.imports(), *face.carried.imports])),
        *kernels,
        *linker.sources("device_functions"),
        *linker.sources("products", *LIBRARY, on_device=True),
        linker.gluon_source(),
        *records,
        face.carried.model,
        work[0],
        face.carried.inputs,
        *linker.sources(*LIBRARY, on_device=False),
        *linker.sources("plans", "products", "launcher", on_device=False),
        *work[1:],
        *linker.sources("checks", "tracing", "tracing_lists", "library"),
        *registration,
    ]
    loads = (load for kernel in plan.kernels() for load in kernel.find("load"))
    domain = interface.domain() + [_OUT_OF_RANGE] * any(lookups_in(x.detail[1]) for x in loads)
    return formatted("\n\n\n".join(filter(None, parts))), domain
