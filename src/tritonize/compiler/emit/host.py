"""The function that allocates buffers, launches kernels and calls PyTorch, in the plan's order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from tritonize.compat.fake import keyword_names
from tritonize.compiler.emit.library import library_call
from tritonize.compiler.emit.skeleton import Printed
from tritonize.compiler.emit.text import comment, indented, names_in, tidy, tuple_of, unbracketed
from tritonize.compiler.expr import Buffer
from tritonize.compiler.plan import Kernel, LibraryCall, Plan, Ref, TorchCall
from tritonize.graph.nodes import Node, View, leaves
from tritonize.graph.phrasing import late_statement
from tritonize.graph.sizes import Size, number, python


def viewed(tensor: str, views: Iterable[View]) -> str:
    for view in views:
        if view.kind in ("slice", "select"):
            dim, start, *rest = view.args
            place = python(start)
            if rest:
                length, step = rest
                place = f"{place}:{python(start + length * step)}:{python(step) * (step != 1)}"
            tensor += f"[{':, ' * dim}{place}]"
        elif view.kind == "contiguous":
            tensor += f".contiguous({memory_format(view)})"
        else:
            args = view.args[:-1] if view.kind in ("diagonal", "unfold") else view.args
            tensor += f".{view.kind}({', '.join(map(literal, args))})"
    return tensor


def memory_format(view: View) -> str:
    usual = view.kind != "contiguous" or view.args[0] == torch.contiguous_format
    return "" if usual else f"memory_format={view.args[0]}"


def literal(item: Any, device: str = "") -> str:
    """Source for an argument of an op."""
    if isinstance(item, Ref):
        return viewed(item.buffer.name, item.views)
    if isinstance(item, list | tuple):
        parts = [literal(part, device) for part in item]
        return f"[{', '.join(parts)}]" if isinstance(item, list) else tuple_of(parts)
    if isinstance(item, sympy.Basic):
        return python(item)
    if isinstance(item, torch.device):
        return device
    return number(item) if isinstance(item, int | float) else repr(item)


def size_definitions(plan: Plan, lines: Sequence[str]) -> list[str]:
    """Statements that define the sizes which `lines` use, from the inputs' shapes."""
    late = _late_sources(plan)
    definitions = _defined(lines, {k: x for k, x in plan.graph.sources.items() if k not in late})
    used = names_in([*lines, *definitions]) - {symbol.name for symbol in plan.graph.sources}
    shapes = []
    for value, buffer in plan.inputs.items():
        names = [
            str(size) if str(size) in used and size.is_Symbol else "_"
            for size in plan.graph.declared[value]
        ]
        used -= set(names)
        if set(names) - {"_"}:
            shapes.append(f"{unbracketed(names)} = {buffer.name}.shape")
    return [*shapes, *definitions]


def _defined(lines: Sequence[str], sources: dict[Size, Size]) -> list[str]:
    """Statements for those of `sources` that `lines` need, which are then taken out of it."""
    used, definitions = names_in(lines), list[str]()
    for symbol, source in reversed(list(sources.items())):
        if symbol.name in used:
            definitions.insert(0, tidy(f"{symbol} = {python(sources.pop(symbol))}"))
            used |= {part.name for part in source.free_symbols}
    return definitions


def _late_sources(plan: Plan) -> dict[Size, Size]:
    """The computed sizes that have to wait for one that depends on data."""
    late: dict[Size, Size] = {}
    for symbol, source in plan.graph.sources.items():
        if source.free_symbols & {*plan.graph.unknown, *late}:
            late[symbol] = source
    return late


def steps(
    plan: Plan, printed: Mapping[Kernel, list[Printed]], device: str, link: Callable[[str], str]
) -> list[str]:
    lines: list[str] = []
    pending, loaded = set(plan.graph.unknown), {b for k in plan.kernels() for b in k.reads()}
    kept = {*plan.results(), *plan.inputs.values(), plan.seeds}
    last_use = {buffer: step for step in plan.steps for buffer in step.writes() | step.reads()}
    freed: dict[Any, list[str]] = {}
    for buffer, user in last_use.items():
        freed.setdefault(user, []).extend([buffer.name] * (buffer not in kept))
    models, late = _models(plan), _late_sources(plan)
    for position, step in enumerate(plan.steps):
        if isinstance(step, LibraryCall):
            lines += library_call(step, {k: literal(x) for k, x in step.args.items()}, link)
        elif isinstance(step, TorchCall):
            lines += [*_torch_call(step, device, link), *_learn_sizes(step, plan, pending)]
            for buffer in (item for item in step.results if item in loaded):
                expected = f"{literal(buffer.shape)}, {buffer.dtype}"
                lines.append(tidy(f"{link('check_result')}({buffer.name}, {expected})"))
        else:
            own = [_allocation(store.buffer, plan, models, device) for store in step.stores]
            own += _launch(printed[step])
            lines += [*_defined(own, late), *own]
        # Freed at once, a temporary's memory serves the next one.
        done = sorted(freed.get(step, ()))
        if done and position < len(plan.steps) - 1:
            lines.append(f"del {', '.join(done)}")
    for buffer, target in plan.updates.items():
        if buffer in plan.in_place:
            lines.append(f"torch.autograd.graph.increment_version({target.buffer.name})")
        else:
            lines.append(tidy(f"{literal(target)}.copy_({buffer.name})"))
    return lines


def _launch(variants: list[Printed]) -> list[str]:
    if len(variants) == 1:
        return [variants[0].launch]
    first, second = variants
    return [
        f"if {first.condition}:",
        *indented([first.launch]),
        "else:",
        *indented([second.launch]),
    ]


def _models(plan: Plan) -> dict[tuple, Buffer]:
    """The first input of each shape and dtype. None stands for any."""
    given = [buffer for value, buffer in plan.inputs.items() if not value.is_sparse]
    if plan.graph.backward:  # The seeds that PyTorch's attention saves may be on the CPU.
        given = [buffer for buffer in given if buffer.dtype.is_floating_point]
    given += filter(None, [plan.seeds])
    return {
        (shape, dtype): buffer
        for buffer in reversed(given)
        for shape in (buffer.shape, None)
        for dtype in (buffer.dtype, None)
    }


def _allocation(buffer: Buffer, plan: Plan, models: dict[tuple, Buffer], device: str) -> str:
    if buffer in plan.in_place:
        return tidy(f"{buffer.name} = {literal(plan.updates[buffer])}")
    order, shape = buffer.order or (), literal(buffer.shape)
    options = f"dtype={buffer.dtype}, device={device}"
    if list(order) != sorted(order):
        return tidy(f"{buffer.name} = torch.empty_permuted({shape}, {order}, {options})")
    if not models:
        return tidy(f"{buffer.name} = torch.empty({shape}, {options})")
    # These take half the time of torch.empty, which counts when the kernel is short.
    wishes = [(shape, dtype) for shape in (buffer.shape, None) for dtype in (buffer.dtype, None)]
    model = next(models[wish] for wish in wishes if wish in models)
    options = f", dtype={buffer.dtype}" * (model.dtype != buffer.dtype)
    if model.shape != buffer.shape:
        return tidy(f"{buffer.name} = {model.name}.new_empty({shape}{options})")
    options += ", memory_format=torch.contiguous_format" * (len(order) > 1)
    return f"{buffer.name} = torch.empty_like({model.name}{options})"


def _torch_call(call: TorchCall, device: str, link: Callable[[str], str]) -> list[str]:
    node, args = call.node, {name: literal(item, device) for name, item in call.args.items()}
    names = [item.name if item is not None else "_" for item in call.results]
    origin = getattr(node.results[0], "origin", None)
    lines = comment(origin.text) if origin else []
    if node.op is None:
        return lines + [tidy(line) for line in _own_op(call, args, names[0], device)]

    for name in ("query", "key", "value") if "scaled_dot_product" in node.name else ():
        if (ref := call.args.get(name)) and ref.buffer.strided:
            args[name] = f"{link('aligned')}({args[name]})"
    # The op writes to copies, since a value of the graph never changes.
    for name in node.written:
        copies = [(names.pop(0), literal(ref)) for ref in leaves(call.args[name])]
        lines += [tidy(f"{copy} = {source}.clone()") for copy, source in copies]
        listed = ", ".join(copy for copy, _ in copies)
        args[name] = listed if isinstance(call.args[name], Ref) else f"[{listed}]"
    keywords = keyword_names(node.op)
    given = [f"{name}={text}" if name in keywords else text for name, text in args.items()]
    text = f"torch.ops.{node.op}({', '.join(given)})"
    if names and node.returns_sequence:
        text = f"{'*_, ' * bool(node.written)}{tuple_of(names)[1:-1]} = {text}"
    elif names:
        text = f"{names[0]} = {text}{'.resolve_neg()' * _may_negate_lazily(node)}"
    return [*lines, tidy(text)]


def _may_negate_lazily(node: Node) -> bool:
    """`z.conj().imag` only marks its memory as negated, which a kernel would not see."""
    return node.name in ("imag", "_neg_view")


def _own_op(call: TorchCall, args: dict[str, str], name: str, device: str) -> list[str]:
    """The nodes that capture makes itself, where a kernel cannot take their type or size."""
    kind = call.node.name
    if kind == "constant":
        options = f"dtype={call.results[0].dtype}, device={device}"
        return [f"{name} = torch.tensor({args['values']}, {options})"]
    if kind == "item":
        return [f"{name} = {args['self']}.item()"]
    if kind == "clone":
        return [f"{name} = {args['self']}.clone(memory_format=torch.contiguous_format)"]
    if kind == "retype":
        return [f"{name} = {args['self']}.to({call.results[0].dtype}, copy=True)"]
    if kind == "view":
        return [f"{name} = {viewed(args['self'], [call.args['view']])}"]
    part = viewed(name, [call.args["view"]])
    return [f"{name} = {args['self']}.clone()", f"{part}.copy_({args['part']})"]


def _learn_sizes(call: TorchCall, plan: Plan, pending: set[Size]) -> Iterator[str]:
    """Define and check the sizes that depend on a tensor's values, as that of `x[x > 0]` does."""
    new = call.symbols() & pending
    for buffer in (item for item in call.results if isinstance(item, Buffer)):
        for dim, size in enumerate(buffer.shape):
            if size in pending:
                pending.remove(size)
                yield f"{size} = {buffer.name}.shape[{dim}]"
    pending -= new
    for condition in plan.graph.late:
        if condition.free_symbols & new and not condition.free_symbols & pending:
            message = late_statement(condition)
            yield tidy(f"if {python(sympy.Not(condition))}: raise ValueError({message!r})")
