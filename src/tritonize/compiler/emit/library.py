"""The line that calls a function of the kernel library, or views a complex tensor."""

from collections.abc import Callable, Iterable

import torch

from tritonize.compiler.emit.text import comment, tidy, tuple_of
from tritonize.compiler.plan import LibraryCall, Plan

_SCALES = {0.5: "{} ** -0.5", 1: "1 / {}"}
_KEYWORDS = ("high", "adds_mask")
_VIEWS = {
    "as_pairs": "torch.view_as_real({}.resolve_conj())",
    "as_complex": "torch.view_as_complex({})",
}


def library_call(call: LibraryCall, args: dict[str, str], link: Callable[[str], str]) -> list[str]:
    """`args` are the call's, as source."""
    name, targets = call.node.name, [buffer.name for buffer in call.results]
    if name in _VIEWS:
        return [tidy(f"{targets[0]} = {_VIEWS[name].format(args['self'])}")]
    spelled = [f"{key}={text}" if key in _KEYWORDS else text for key, text in args.items()]
    given = _transform(call, args) if name == "fft_dft" else spelled
    if name == "attention_whole" and call.results[0].dtype != torch.float32:
        given = [*given, f"faster={link('attention_on_hopper')}"]
    target = tuple_of(targets) if call.node.returns_sequence else targets[0]
    return [*source_lines(call), tidy(f"{target} = {link(name)}({', '.join(given)})")]


def source_lines(call: LibraryCall) -> list[str]:
    texts = dict.fromkeys(value.origin.text for value in call.node.results if value.origin)
    return [line for text in texts for line in comment(text)]


def _transform(call: LibraryCall, args: dict[str, str]) -> Iterable[str]:
    yield from (args[name] for name in ("x", "n", "dim", "count"))
    if call.args["inverse"]:
        yield "inverse=True"
    if power := call.args["power"]:
        yield f"scale={_SCALES[power].format(args['n'])}"
    if call.args["hermitian"]:
        yield "hermitian=True, real=True"


def replaceable(plan: Plan, link: Callable[[str], str]) -> list[str]:
    """Parameters of the working function, through which a tracer keeps it from launching."""
    return [f"{link(name)}={link(name)}" for name in ["launch", *plan.library_functions]]


def with_stand_ins(run: str, plan: Plan, link: Callable[[str], str]) -> str:
    """The working function as a tracer is to get it."""
    stand_ins = [f"{link(name)}={link(f'empty_{name}')}" for name in plan.library_functions]
    return f"{link('with_stand_ins')}({run}, {', '.join(stand_ins)})" if stand_ins else run
