"""Say what was computed, and on which machine."""

import collections
import contextlib
import importlib
import inspect
import platform
import re
from pathlib import Path

import torch

from tritonize.compat.torch_schemas import arrays_of
from tritonize.measure.surroundings import driver_version
from tritonize.problem.grammar import DTYPES
from tritonize.problem.load import Problem
from tritonize.problem.pickling import is_dense
from tritonize.problem.reading import read_source
from tritonize.problem.tensors import tensors_in
from tritonize.records.measurement import Case, Machine, text_hash
from tritonize.verify.trees import leaves
from tritonize.version import __version__

_SHORT_NAMES = {long: short for short, long in DTYPES.items()}
_LONGEST_LIST = 4


def case_of(problem: Problem) -> Case:
    spec, settings = problem.spec, problem.settings
    name = problem.name
    if spec.path:
        name = spec.path.stem + f":{spec.name}" * (spec.name not in (None, spec.path.stem))
    # Other gradients are other work.
    inputs = [_stated(item, settings.backward) for item in problem.example]
    if problem.init_args:
        inputs.append(f"{problem.name}({', '.join(map(_stated, problem.init_args))})")
    if isinstance(problem.target, torch.nn.Module):  # Its class alone does not say how large it is.
        count = sum(parameter.numel() for parameter in problem.target.parameters())
        inputs += [f"{count:,} parameters"] * bool(count)
    # A constant need not show in the inputs, and its values must not pass for one case.
    inputs += [f"{constant}={value}" for constant, value in spec.constants]
    integers = [item for item in leaves(problem.example) if type(item) is int]
    return Case(
        problem=name,
        inputs=inputs,
        elements=_elements(problem) or max([0, *integers]),
        tf32=settings.tf32,
        autocast=settings.autocast,
        eval=settings.eval,
        backward=settings.backward,
        sha256=_source_hash(spec.path or problem.target),
    )


def _elements(problem: Problem) -> int:
    """Of a sparse tensor, those that are stored. The example does not know how many they are."""
    tensors = tensors_in(problem.example)
    if any(x.layout != torch.strided for x in tensors):
        tensors = tensors_in(problem.inputs("cpu", 0))
    return sum((arrays_of(x) or [x])[-1].numel() for x in tensors)


def _source_hash(code: object) -> str:
    """Of a file or a callable, however its lines end. Empty where there is no source."""
    if isinstance(code, Path):
        return text_hash(read_source(code))
    with contextlib.suppress(OSError, TypeError):
        return text_hash(inspect.getsource(code if inspect.isroutine(code) else type(code)))
    return ""


def machine(device: str) -> Machine:
    versions = {
        "tritonize": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    with contextlib.suppress(ImportError):
        versions["triton"] = importlib.import_module("triton").__version__
    if device == "cpu":
        return Machine(
            device=_cpu_name(), kind="cpu", threads=torch.get_num_threads(), versions=versions
        )
    if not torch.cuda.is_available():
        return Machine(device="", kind="none", versions=versions)
    libraries = {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    versions |= {name: str(version) for name, version in libraries.items() if version}
    return Machine(
        device=torch.cuda.get_device_name(), kind="cuda", driver=driver_version(), versions=versions
    )


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return name[1]
    return platform.processor() or platform.machine()


def _stated(value: object, gradients: bool = False) -> str:
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        text = f"{_SHORT_NAMES.get(dtype, dtype)}[{','.join(map(str, value.shape))}]"
        text += ":grad" * (gradients and value.requires_grad)
        if not is_dense(value):
            return f"{text} {str(value.layout).removeprefix('torch.').removeprefix('sparse_')}"
        return text if value.is_contiguous() else f"{text} strides {value.stride()}"
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{key}: {_stated(item, gradients)}" for key, item in value.items())
            + "}"
        )
    if isinstance(value, list | tuple):
        items = [_stated(item, gradients) for item in value]
        if len(items) > _LONGEST_LIST:
            items = [f"{n} x {x}" if n > 1 else x for x, n in collections.Counter(items).items()]
        return f"[{', '.join(items)}]"
    plain = value is None or isinstance(value, int | float | complex | str | torch.dtype)
    return repr(value) if plain else type(value).__name__
