"""What a model is asked. Each prompt stands alone, so its length does not grow with the rounds."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tritonize.llm.advice import pattern_advice, triton_advice
from tritonize.llm.feedback import clipped, timed, without_paths
from tritonize.llm.model import Message, Prompt
from tritonize.records.generated import Brief
from tritonize.records.measurement import Measurement
from tritonize.targets import KIB, Target

FULL, SHORT, SHORTEST = range(3)
"""SHORT has no best kernel or history; SHORTEST no advice or earlier reply either."""

_LONGEST_KERNELS = 12_000
_MOST_HISTORY = 8

_SYSTEM = (
    "You write fast, correct GPU kernels in Triton. Answer with one complete Python file in one "
    "```python block, never a diff or a part, and keep any other text short."
)
_FORWARD_ONLY = " Only the forward pass is needed."
_RULES = (
    "Import only torch, triton, the standard library and what the reference imports. Write no "
    "tests and no get_inputs().",
    "Triton kernels do the work. PyTorch may allocate, copy, cast and combine a few partial "
    "results. It may do a matmul or convolution of the reference, if your kernels do the rest "
    "and there is a rest. No torch.compile, and no fallback to PyTorch.",
    "Use the inputs' device and the current stream. Keep no results between calls, and change "
    f"no global setting.{_FORWARD_ONLY}",
)
_BACKWARD = (
    "Write the backward pass too: put the kernels in a `torch.autograd.Function`, save little "
    "with `ctx.save_for_backward`, and recompute what is cheap. Gradients are checked as results "
    "are. `grad_output` may have any strides, 0 included, and must not be overwritten. No second "
    "derivative is needed."
)
_CHECKS = (
    "Other sizes: 0, 1, primes, and up to 70,000 on one axis. Transposed, sliced, expanded and "
    "misaligned views. Other scalar arguments and parameter values.",
    "Large, small, offset and tied values, zeros, -inf, inf and NaN.",
    "The tolerance comes from float64: about the reference's own rounding error, no more.",
    "Stray loads and stores, unwritten output, races and changed inputs are caught.",
    "You may raise ValueError for an unusual size or layout, but never answer it wrongly.",
)


@dataclass(frozen=True)
class Task:
    brief: Brief
    target: Target
    baselines: Sequence[Measurement] = ()
    """PyTorch's times, with the roofline. Empty without a GPU."""


@dataclass(frozen=True)
class Tried:
    """A kernel, and what to say of it."""

    code: str
    remark: str


def prompt_for(
    task: Task,
    best: Tried | None = None,
    last: Tried | None = None,
    history: Sequence[str] = (),
    length: int = FULL,
) -> Prompt:
    """`last` is the reply to improve on, and `history` has a line for each earlier one."""
    parts = list(_task(task, length))
    if length == FULL and best and not (last and last.code == best.code):
        parts.append(f"# The best kernel so far\n{best.remark}\n{_fenced(best.code)}")
    if length == FULL and history:
        parts.append(_listed("Earlier attempts", history[-_MOST_HISTORY:]))
    turns = []
    if last and last.code and length < SHORTEST:
        turns = [_fenced(last.code), f"{last.remark}\n\nSend the whole file again, improved."]
    elif last:
        parts.append(f"# Your last reply\n{clipped(last.remark, 600)}")
    first, *rest = map(without_paths, ["\n\n".join(filter(None, parts)), *turns])
    later = [Message("assistant", rest[0]), Message("user", rest[1])] if rest else []
    return Prompt(_SYSTEM, [Message("user", first), *later])


def kernels_of(source: str) -> str:
    """The `triton.jit` functions of one of our files, without its launch plumbing."""
    lines, texts = source.split("\n"), []
    for node in ast.parse(source).body:
        marks = getattr(node, "decorator_list", [])
        if any(ast.unparse(mark).startswith("triton.jit") for mark in marks):
            texts.append("\n".join(lines[marks[0].lineno - 1 : node.end_lineno]))
    while texts and sum(map(len, texts)) > _LONGEST_KERNELS:
        texts.pop()
    return "\n\n\n".join(texts)


def _task(task: Task, length: int) -> Iterator[str]:
    brief = task.brief
    yield f"Rewrite this PyTorch reference with Triton kernels, as fast as you can. {_face(brief)}"
    yield _fenced(brief.reference) if brief.reference else "Its source is not available."
    ops = [f"It runs these ATen ops: {', '.join(brief.ops)}."] * bool(brief.ops)
    yield _listed("The example, which is what is timed", [*brief.inputs, *brief.modes, *ops])
    rules = list(_RULES[: 2 if length == SHORTEST else None])
    if brief.backward:
        rules = [*(rule.removesuffix(_FORWARD_ONLY) for rule in rules), _BACKWARD]
    yield _listed("Rules", rules)
    if length == SHORTEST:
        return
    yield _listed("The machine", _machine(task))
    yield _listed("The roofline", _roofline(task))
    yield _listed("What the checker tries", _CHECKS)
    yield _listed("Advice", [*pattern_advice(brief), *triton_advice(brief.versions["triton"])])


def _face(brief: Brief) -> str:
    if not brief.base:
        return f"Define the function `{brief.name}`, with the same arguments and results."
    built = (
        "Its constructor is not run: it gets the attributes of the reference's instance."
        if brief.live_module
        else "It takes the same constructor arguments, and has the same state_dict keys."
    )
    return (
        f"Define `class ModelNew({brief.base})` with a new `forward`; the base class is added to "
        f"your file. {built}"
    )


def _machine(task: Task) -> Iterator[str]:
    target, versions = task.target, task.brief.versions
    card = task.baselines[0].machine.device if task.baselines else f"such as an {target.card.name}"
    yield f"{target.name} ({card}), with torch {versions['torch']} and Triton {versions['triton']}."
    yield (
        f"A program may have {target.shared_per_block // KIB} KiB of shared memory and "
        f"{target.threads_per_block // target.warp_size} warps of {target.warp_size} threads. An "
        f"SM has {target.registers_per_sm:,} registers. Grid axes 1 and 2 end at "
        f"{target.max_grid[1]:,}."
    )
    if not task.baselines:
        yield (
            "No GPU is at hand: the file is compiled for that one, and run in Triton's "
            "interpreter, which has no inline assembly."
        )


def _roofline(task: Task) -> Iterator[str]:
    line = next((row.roofline for row in task.baselines if row.roofline), None)
    if costs := line.costs if line else task.brief.costs:
        flops = "".join(f"; {count:.3g} FLOPs ({unit})" for unit, count in costs.flops.items())
        yield f"It must read {costs.bytes_read:,} bytes and write {costs.bytes_written:,}{flops}."
    if line and line.bound != "unknown":
        yield f"That takes at least {line.floor_us:,.1f} us here. The limit is {line.bound}."
    yield from (f"{row.contender}: {timed(row)}." for row in task.baselines if row.trusted)


def _listed(title: str, items: Iterable[str]) -> str:
    lines = [f"- {item}" for item in items]
    return "\n".join([f"# {title}", *lines]) if lines else ""


def _fenced(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}python\n{code.strip()}\n{fence}"
