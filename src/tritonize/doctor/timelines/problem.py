"""A chain as a problem file for `optimize`."""

import math
import textwrap

from tritonize.doctor.timelines.dataflow import Value
from tritonize.doctor.timelines.operands import OPS, Operand, Tensor, Unrecorded

_NEED_POSITIVE = {"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "div", "addcdiv"}
TRAINED = "It ran with a backward pass, so give it to `tritonize optimize --backward`."


def inputs(chain: list[Value]) -> list[Value]:
    sources = (source for value in chain for source in value.sources)
    return list(dict.fromkeys(source for source in sources if source not in chain))


def outputs(chain: list[Value]) -> list[Value]:
    used = {source for value in chain for source in value.sources}
    # A sum that is then normalised is a residual, which the next layer needs too.
    first = chain[0]
    residual = first.op == "add" and not first.idiom and len(first.sources) == 2
    if residual and any(value.idiom.endswith("Norm") for value in chain):
        used.discard(first)
    return [value for value in chain if value not in used]


def problem_text(chain: list[Value], backward: bool) -> str:
    given = inputs(chain)
    names = {value: f"x{n}" if len(given) > 1 else "x" for n, value in enumerate(given)}
    scalars: dict[str, str] = {}

    def text(operand: Value | Operand) -> str:
        if isinstance(operand, Value):
            return names[operand]
        if isinstance(operand, Unrecorded):
            name = f"c{len(scalars)}"
            scalars[name] = "2" if operand.whole else "0.5"
            return name
        if isinstance(operand, float) and not math.isfinite(operand):
            return f'float("{operand}")'
        return "None" if isinstance(operand, Tensor) else repr(operand)

    lines: list[str] = []
    for value in chain:
        taken = sum(other.op == value.op for other in chain[: len(lines)])
        operands = value.operands
        if value.op in ("add", "sub") and operands[2:] in ([1], [Unrecorded()], [None]):
            operands = operands[:2]
        expression = _expression(value, [text(operand) for operand in operands])
        names[value] = f"{'cast' if value.op == 'copy' else value.op}_{taken + 1}"
        lines.append(f"    {names[value]} = {expression}")
    positive = any(
        (value.op in _NEED_POSITIVE and not value.idiom and isinstance(value.operands[-1], Value))
        or (value.op == "pow" and value.operands[1] not in (2, 3, 4))
        for value in chain
    )
    masks = {source for value in chain if value.op in ("eq", "ne") for source in value.sources}
    examples = [_example(value.tensor, positive, value in masks) for value in given]
    examples += scalars.values()
    return "\n".join(
        [
            _docstring(chain, list(scalars), backward),
            "\nimport torch\n\n",
            f"def chain({', '.join([*(names[value] for value in given), *scalars])}):",
            *lines,
            f"    return {', '.join(names[value] for value in outputs(chain))}\n\n",
            "def get_inputs():\n    return [",
            *(f"        {example}," for example in examples),
            "    ]\n",
        ]
    )


def _expression(value: Value, texts: list[str]) -> str:
    axes, keep = value.over
    over = [f"dim={axes[0] if len(axes) == 1 else axes}"] * bool(axes) + ["keepdim=True"] * keep
    if value.op in ("var", "std"):
        over.append(f"correction={texts[1]}")
    if value.op in ("add", "sub") and len(texts) == 3:
        texts = [texts[0], f"{texts[2]} * {texts[1]}"]
    if value.op == "pow" and texts[0].startswith("-"):
        texts = [f"({texts[0]})", texts[1]]
    if value.op == "copy" and value.sources[0].tensor.dtype == value.tensor.dtype:
        return f"{texts[1]}.clone()"
    return OPS[value.op].form.format(*texts, over=", ".join(over), dtype=value.tensor.dtype)


def _example(tensor: Tensor, positive: bool, mask: bool) -> str:
    shape, dtype = tensor.shape, f"dtype=torch.{tensor.dtype}"
    if tensor.dtype == "bool":
        return f"torch.rand({shape}) < 0.25"
    if mask:
        return f"torch.randint(0, 4, {shape}).to(torch.{tensor.dtype})"
    if "float" not in tensor.dtype:
        return f"torch.randint(1, 100, {shape}, {dtype})"
    return f"torch.rand({shape}, {dtype}) + 0.5" if positive else f"torch.randn({shape}, {dtype})"


def _docstring(chain: list[Value], scalars: list[str], backward: bool) -> str:
    guesses = [
        "Which result feeds which op. A trace does not say, so it was inferred from their order. "
        "Two inputs may be one tensor in your code.",
        "What is returned. Add any value on the way that your code uses later.",
        "The layout and values of the inputs. Views and writes in place are left out.",
    ]
    if known := list(dict.fromkeys(value.idiom for value in chain if value.idiom)):
        guesses.append(
            f"The constants: the ops match {' and '.join(known)}, so the usual are used."
        )
    if scalars:
        guesses.append(f"The values of {', '.join(scalars)}, which the trace does not record.")
    if any(value.op == "gelu" for value in chain):
        guesses.append("Whether gelu is the exact one or its tanh approximation.")
    items = (textwrap.fill(g, 96, initial_indent="- ", subsequent_indent="  ") for g in guesses)
    return (
        '"""A chain of ops that `tritonize doctor` rebuilt from a trace.\n\n'
        + f"{TRAINED}\n\n" * backward
        + "The ops, their order, shapes and dtypes were recorded. The rest is a guess: compare it "
        "with your\ncode before you use the result.\n\n" + "\n".join(items) + '\n"""'
    )
