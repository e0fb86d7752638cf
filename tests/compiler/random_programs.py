"""Random programs over the compiler's op tables, as source text."""

import random

import torch
import torch.nn.functional as F
from compiling_programs import DEVICE, imported

from tritonize.compiler.lower.elementwise import PREDICATES, SMOOTH, STEPPED

# {a} and {b} are tensors, {d} and {e} dimensions of {a}, {k} a small positive int.
STRUCTURAL = [
    "{a}.transpose({d}, {e})",
    "{a}.transpose({d}, {e}).contiguous()",
    "{a}.movedim({d}, -1)[..., 1:]",
    "{a}.movedim({d}, 0)[::2]",
    "{a}.select({d}, -1)",
    "{a}.unsqueeze({d})",
    "{a}.flatten()",
    "{a}.flatten(-2)",
    "{a}.flip({d})",
    "{a}.roll({k}, {d})",
    "{a}.repeat_interleave(2, {d})",
    "{a}.tril({k} - 2)",
    "torch.cat([{a}, {b}], {d})",
    "torch.stack([{a}, {b}], {d})",
    "F.pad({a}, ({k}, 1), value=2)",
    "{a}.sum({d})",
    "{a}.sum(({d}, {e}), keepdim=True)",
    "{a}.mean({d}, keepdim=True)",
    "{a}.amax({d}, keepdim=True)",
    "{a}.min({d})[0]",
    "{a}.var({d}, correction=0, keepdim=True)",
    "{a}.softmax({d})",
    "{a}.log_softmax({d})",
    "{a}.logsumexp({d})",
    "{a}.norm(dim={d}, keepdim=True)",
    "F.layer_norm({a}, {a}.shape[-1:], eps=0.1)",
    "{a}.any({d})",
    "{a}.cumsum({d})",
    "torch.where({a} > 0.3, {a}, {b})",
    "{a}.double()",
    "{a}.clone()",
]
# Operands, weights and biases are all computed, so each may bring a reduction or a scan along.
LAYERS = [
    "{a} @ {b}.mT",
    "{a}.mT @ {b}",
    "{a} @ {b}.flatten(0, -2).mean(0)",
    "torch.einsum('...ij,...ij->...i', {a}, {b})",
    "torch.einsum('bij,ckj->bick', {a}, {b})",
    "F.linear({a}, y, {b}.sum(-1).flatten(0, -2)[0])",
    "torch.baddbmm({b}.cumsum(-1)[..., :1], {a}, {a}.mT, alpha=0.5)",
    "torch.addmm({a} @ {a}.t(), {a}, {b}.t(), beta=2)",
    "F.conv1d({a}, {b}[..., :{k}], {b}.mean((1, 2)), padding=1)",
    "F.conv1d({a}, y[:, None, :{k}], {b}.amax(-1)[0], 2, groups=y.shape[0])",
    "F.conv2d({a}[:, None], {b}[:2, None, :2, :{k}], dilation=(1, 2), padding=2)[:, 1]",
    "F.conv_transpose1d({a}, y[..., None].expand(-1, -1, 2), {b}.sum((0, 1)), {k})",
    "F.max_pool1d({a}, 2, {k}, ceil_mode=True)",
    "F.avg_pool2d({a}, 3, {k}, 1, count_include_pad=False)",
    "F.adaptive_avg_pool1d({a}, {k})",
    "F.batch_norm({a}, None, None, {b}.mean((0, 2)), training=True, eps=0.1)",
    "F.group_norm({a}, 1, y[:, 0], {b}.amax((0, 2)), eps=0.1)",
    "F.instance_norm({a}, eps=0.1)",
    "{a}.gather({d}, {b}.argmax({d}, keepdim=True))",
    "{a}[z.flatten()[:5] % 2]",
    "F.cross_entropy({a}, {b}.argmin(1), reduction='none', label_smoothing=0.1)",
    "F.huber_loss({a}, {b}.expand_as({a}))",
    "{a}.flip({d}).cumsum({d}).flip({d})",
    "{a}.sigmoid().cumprod({d})",
    "{a}.logcumsumexp({d})",
    "F.interpolate({a}, scale_factor={k})",
]
UPDATES = [
    "{a}.add_({b})",
    "{a}[..., 1:] = {b}[..., :-1] * 2",
    "{a}[0] = {k}",
    "{a}[::2].mul_(0.5)",
]
TABLE = sorted({name.partition(".")[0] for name in [*SMOOTH, *STEPPED, *PREDICATES]})
TABLE = [name for name in TABLE if not name.startswith("_")]


def defined(source):
    return imported(f"import torch\nimport torch.nn.functional as F\n{source}").program


def run(source, args):
    scope = {"torch": torch, "F": F}
    exec(source, scope)
    return scope["program"](*args)


def source_of(lines, results):
    body = [*lines, f"return {', '.join(results)}"]
    return "def program(x, y, z):\n" + "".join(f"    {line}\n" for line in body)


def arguments(sizes, seed, double=False):
    generator = torch.Generator().manual_seed(seed)
    x, y = (torch.randn(shape, generator=generator) for shape in (sizes, sizes[1:]))
    z = torch.randint(-4, 5, sizes, generator=generator, dtype=torch.int32)
    return (x.double(), y.double(), z) if double else (x, y, z)


def is_stable(source, sizes, seed):
    """Whether float32 agrees closely with float64, so that a difference would be our fault."""
    narrow, wide = (run(source, arguments(sizes, seed, double)) for double in (False, True))
    run(source, [a.to(DEVICE) for a in arguments(sizes, seed)])  # A GPU refuses more than a CPU.
    moved = [a * (1 + 2e-6) if a.is_floating_point() else a for a in arguments(sizes, seed, True)]
    return (
        all(
            torch.allclose(narrow.double(), other.double(), rtol=5e-5, atol=5e-5, equal_nan=True)
            for other in (wide, run(source, moved))
        )
        and not (narrow.double().abs().nan_to_num(0, 0, 0) > 1e4).any()
    )


def random_program(seed, all_sizes, with_layers=False):
    """Grown a line at a time. A line stays if PyTorch takes it at every one of the sizes."""
    rng = random.Random(seed)
    lines, names = [], ["x", "y", "z"]
    while len(lines) < 6:
        new, kind = f"v{len(lines)}", rng.random()
        a, b = rng.choice(names[-2:]), rng.choice(names)
        if with_layers and rng.random() < 0.5:
            template = rng.choice(LAYERS)
        elif kind < 0.45:
            template = rng.choice(STRUCTURAL)
        elif kind < 0.55:
            template = rng.choice(UPDATES)
        else:
            operands = rng.choice(["{a}", "{a}, {b}", "{a}, {k}", "{a}, {b}, x", "{a}, -1, {k}"])
            template = f"torch.ops.aten.{rng.choice(TABLE)}({operands})"
        text = template.format(a=a, b=b, d=rng.randrange(3), e=-1, k=rng.randint(1, 3))
        line = f"{text}; {new} = {a}" if template in UPDATES else f"{new} = {text}"
        source = source_of([*lines, line], [new])
        try:
            kept = all(is_stable(source, sizes, seed) for sizes in all_sizes)
        except (RuntimeError, IndexError, TypeError, AttributeError, ValueError):
            continue
        if kept:
            lines.append(line)
            names.append(new)
    return source_of(lines, [names[-1], rng.choice(names[3:-1])])
