"""Compile a function in this process, and compare the generated file with it."""

import importlib.util
import sys
import tempfile
import uuid
from pathlib import Path
from types import SimpleNamespace

import torch

from tritonize.compiler.generate import generate, generate_rivals
from tritonize.graph.nodes import leaves
from tritonize.problem.live import adopt, live_spec
from tritonize.problem.load import load_problem
from tritonize.problem.tensors import copied, map_tensors

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_FOLDER = tempfile.TemporaryDirectory()


def imported(source):
    path = Path(_FOLDER.name) / f"generated_{uuid.uuid4().hex}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def compiled(reference, *example, settings=None):
    problem = load_problem(live_spec(reference, example, settings, isolate=False))
    return _loaded(generate(problem), problem, reference)


def rivals(reference, *example, settings=None):
    problem = load_problem(live_spec(reference, example, settings, isolate=False))
    return [_loaded(generated, problem, reference) for generated in generate_rivals(problem)]


def _loaded(generated, problem, reference):
    module = imported(generated.source)
    call = adopt(module.ModelNew, reference) if problem.is_module else getattr(module, problem.name)
    return SimpleNamespace(call=call, module=module, **vars(generated))


def tensor(*shape, dtype=torch.float32, seed=None):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    values = torch.randn(shape, dtype=torch.float64, generator=generator)
    if dtype == torch.bool:
        values = values > 0
    elif not dtype.is_floating_point:
        values = (values * 5).long()
    return values.to(dtype).to(DEVICE)


def transposed(x):
    """The same values, with the dimensions in the opposite order in memory."""
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def sliced(x):
    """The same values, misaligned and with gaps."""
    room = x.new_zeros([2 * size + 1 for size in x.shape] or [2])
    return room[(slice(1, None, 2),) * x.ndim or 1].copy_(x)


def assert_same(actual, expected, tolerance=None):
    assert type(actual).__name__ == type(expected).__name__
    for ours, theirs in zip(leaves(actual), leaves(expected), strict=True):
        if not torch.is_tensor(theirs):
            torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=2e-5)
            continue
        bound = tolerance or TOLERANCES.get(theirs.dtype, 0)
        bound *= theirs.is_floating_point() or theirs.is_complex()
        bound = bound or 2e-5 * theirs.is_complex()
        torch.testing.assert_close(ours, theirs, rtol=bound, atol=bound, equal_nan=True)


def assert_matches(call, reference, *args, tolerance=None):
    """The results agree, and so do the arguments afterwards, in three layouts."""
    for layout in (lambda x: x, transposed, sliced):
        ours = map_tensors(copied(args, DEVICE), layout)
        theirs = copied(ours, DEVICE)
        with torch.no_grad():
            assert_same(call(*ours), reference(*theirs), tolerance)
        assert_same(ours, theirs, tolerance)
