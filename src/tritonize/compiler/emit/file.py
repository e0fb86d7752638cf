"""Assemble the generated file: kernels, the user's function, and the plumbing last."""

import hashlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass

from tritonize.compiler.emit import operators
from tritonize.compiler.emit.interface import Interface, passed_on, signature_text
from tritonize.compiler.emit.linker import LIBRARY, Linker
from tritonize.compiler.emit.mapped import MappedInterface
from tritonize.compiler.emit.maps import print_map
from tritonize.compiler.emit.products import print_product
from tritonize.compiler.emit.rows import print_reduction
from tritonize.compiler.emit.scans import print_scan
from tritonize.compiler.emit.skeleton import Context, Printed
from tritonize.compiler.emit.text import formatted, indented
from tritonize.compiler.emit.training import TrainingInterface
from tritonize.compiler.emit.twins import merge_twins
from tritonize.compiler.expr import lookups_in
from tritonize.compiler.library.mapping import Mapping
from tritonize.compiler.plan import Kernel
from tritonize.compiler.training.passes import Passes
from tritonize.problem.spec import Carried

_IMPORTS = [
    *(f"import {module}" for module in ("builtins", "collections", "math", "torch", "triton")),
    "import triton.language as tl",
    "from torch.autograd import forward_ad",
    "from torch.compiler import is_dynamo_compiling",
    "from triton.language.extra import libdevice",
]
# Up to here, a kernel for each of the user's lines reads better than fewer and shared ones.
_MOST_UNSHARED = 16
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
    guarded: bool = False
    """Whether only a caller with guards of its own will call it."""


def _variants(kernel: Kernel, context: Context) -> list[Printed]:
    if kernel.tiling:
        return [print_product(kernel, context)]
    if kernel.find("scan"):
        return print_scan(kernel, context)
    return print_reduction(kernel, context) if kernel.inner else [print_map(kernel, context)]


@dataclass
class _Printed:
    """One mode of the reference, in the pieces that stand apart in a file."""

    kernels: list[str]
    public: list[str]
    interfaces: list[Interface | MappedInterface]
    domain: list[str]
    function: str = ""


def _printed(
    passes: Passes,
    header: str,
    stem: str,
    linker: Linker,
    mapping: Mapping | None,
    guarded: bool = False,
) -> _Printed:
    stems = stem, stem.replace("forward", "backward") if "forward" in stem else f"{stem}_backward"
    printed: dict[Kernel, list[Printed]] = {}
    for plan, own in zip(passes.plans, stems, strict=False):
        context = Context(plan.graph, own, linker.link, frozenset(linker.names.values()))
        printed |= {kernel: _variants(kernel, context) for kernel in plan.kernels()}
    if len(printed) > _MOST_UNSHARED:
        merge_twins(printed, across_lines=True)
    elif "grouped_lists" in passes.forward.library_functions:
        merge_twins(printed, across_lines=False)
    kernels = [variant.source for variants in printed.values() for variant in variants]

    first: Interface | MappedInterface
    if mapping:
        first = MappedInterface(passes.forward, mapping, linker.link, stem)
    elif passes.backward:
        first = TrainingInterface(passes, printed, linker.link, stems, guarded)
    else:
        first = Interface(passes.forward, printed, linker.link, stem, guarded)
    found = _Printed(kernels, first.outer(header), [first], first.domain())
    if isinstance(first, TrainingInterface) and first.work:
        found.function = first.definition()
        found.interfaces.append(first.second)
    loads = (x for kernel in printed for x in kernel.find("load"))
    found.domain += [_OUT_OF_RANGE] * any(lookups_in(x.detail[1]) for x in loads)
    return found


def _in_both_modes(face: Face, modes: Sequence[Passes], linker: Linker) -> list[_Printed]:
    """`forward` hands its arguments to the method for training, or the one for evaluation."""
    signature = signature_text(face.signature, method=True)
    methods = {"_forward_in_training": "forward", "_forward_in_eval": "eval_forward"}
    found = [
        _printed(passes, f"def {method}{signature}:", stem, linker, None)
        for passes, (method, stem) in zip(modes, methods.items(), strict=True)
    ]
    choice = "forward = self.{} if self.training else self.{}".format(*methods)
    body = [choice, f"return forward({passed_on(face.signature)})"]
    found[0].public[:0] = [f"def forward{signature}:", *indented(body)]
    for each, other, mode in zip(
        found, [x.domain for x in found[::-1]], ("train", "eval"), strict=True
    ):
        each.domain = [line if line in other else f"After {mode}(): {line}" for line in each.domain]
    return found


def _section(title: str, sources: list[str]) -> list[str]:
    return [f"# ---- {title} ----", *sources] if sources else []


def print_file(
    modes: Sequence[Passes], face: Face, linker: Linker, mapping: Mapping | None = None
) -> tuple[str, list[str]]:
    """The source, without its docstring; and what it takes, as lines for that docstring.

    Two `modes` are a module's training and its evaluation.
    """
    stem = "forward" if face.is_module else face.name
    header = f"def {stem}{signature_text(face.signature, face.is_module)}:"
    if len(modes) == 1:
        found = [_printed(modes[0], header, stem, linker, mapping, face.guarded)]
    else:
        found = _in_both_modes(face, modes, linker)
    kernels = [source for each in found for source in each.kernels]
    lines = [line for each in found for line in each.public]
    if face.is_module:
        lines = [f"class ModelNew({face.carried.base}):", *indented(lines)]
    public, interfaces = "\n".join(lines), [x for each in found for x in each.interfaces]
    work = [interface.inner() for interface in interfaces if interface.work]
    digest = hashlib.sha256("".join([*kernels, public, *work]).encode()).hexdigest()[:8]
    registration = [x.operator(digest) for x in interfaces if x.work and not face.guarded]
    records = [
        f"{name} = collections.namedtuple({name!r}, {list(fields)})"
        for name, fields in interfaces[0].records.items()
        if name not in face.carried.names
    ]
    futures = [line for line in face.carried.imports if line.startswith("from __future__")]
    launching = linker.sources("plans", "products", "launcher", on_device=False)
    around = linker.sources("checks", "tracing", "tracing_lists", "library")

    def is_launch(source: str) -> bool:
        return source.startswith(f"def {linker.names['launch']}(")

    registering, unregistered = operators.needs(plan for passes in modes for plan in passes.plans)
    imports = [*futures, *_IMPORTS, *linker.imports(), *face.carried.imports, *registering]
    parts = [
        "\n".join(dict.fromkeys(imports)),
        *kernels,
        *linker.sources("device_functions"),
        *linker.sources("products", *LIBRARY, on_device=True),
        linker.gluon_source(),
        *records,
        face.carried.model,
        *(each.function for each in found),
        public,
        face.carried.inputs,
        *linker.sources(*LIBRARY, on_device=False),
        # The work has this as a default, which a tracer replaces.
        *filter(is_launch, launching),
        *work,
        *_section(
            "Configurations, and a kernel's first launch",
            [x for x in launching if not is_launch(x)],
        ),
        *_section("Checks, autograd and torch.compile", [*around, *registration]),
    ]
    domain = list(dict.fromkeys(line for each in found for line in each.domain)) + unregistered
    return formatted("\n\n\n".join(filter(None, parts))), domain
