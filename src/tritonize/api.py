"""The Python face of tritonize."""

import functools
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console, RenderableType

from tritonize.errors import TritonizeError
from tritonize.measure import bench as measuring
from tritonize.measure.advice import benchmark_of
from tritonize.measure.options import BenchOptions
from tritonize.problem.choose import name_of
from tritonize.problem.live import adopt, live_spec, require_replaceable
from tritonize.problem.spec import CandidateSpec, Settings, autocast_name
from tritonize.records import store
from tritonize.records.benchmark import Benchmark
from tritonize.records.measurement import Measurement
from tritonize.records.optimization import Optimization
from tritonize.records.stamp import checksum
from tritonize.records.timing import TRITON
from tritonize.records.verdict import Verdict
from tritonize.report.measurements import benchmark_report
from tritonize.report.optimization import optimization_report
from tritonize.search import optimize as search
from tritonize.search import writing
from tritonize.search.generators import generators_from
from tritonize.targets import target_named
from tritonize.verify.checker import check_once
from tritonize.verify.keywords import require_known
from tritonize.verify.trial import Candidate

Implementation = Callable[..., Any] | str | os.PathLike[str]
CHECK_KEYWORDS = ("tf32", "autocast", "backward", "isolate")
"""Those that `check` takes beside its `options`."""


class Optimized:
    """A generated file, called as the reference was.

    It has the fields of `evidence` as attributes too: `verdict`, `recommendation`, `timing`.
    """

    def __init__(self, reference: Callable[..., Any], source: str, evidence: Optimization) -> None:
        self.source = source
        self.evidence = evidence
        self._reference = reference
        self._function: Callable[..., Any] | None = None
        if evidence.generator != "llm":
            self._function = self._imported()

    @property
    def function(self) -> Callable[..., Any]:
        """The generated function, or a module that shares the reference's parameters.

        A model's code enters this process only here, so that `source` can be read first.
        """
        if self._function is None:
            self._function = self._imported()
        return self._function

    @function.setter
    def function(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _imported(self) -> Callable[..., Any]:
        source, reference = self.source, self._reference
        name = f"tritonize_{checksum(source)}"
        if name not in sys.modules:  # torch.compile looks a function's module up there
            path = writing.stored_by_content(Path(_folder().name), source)
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec is not None and spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            sys.modules[name] = module
        target = getattr(sys.modules[name], self.evidence.name)
        return adopt(target, reference) if isinstance(reference, torch.nn.Module) else target

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._function or self.function)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in (*Optimization.model_fields, *Optimization.model_computed_fields):
            raise AttributeError(f"'Optimized' object has no attribute {name!r}")
        return getattr(self.evidence, name)

    def __repr__(self) -> str:
        return _rendered(optimization_report(self.evidence))

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Write the file. Without `force`, only tritonize's own unedited output is replaced."""
        path = Path(path).expanduser()
        writing.write(path, self.source, force)
        self.evidence.output = str(path)
        return path


def optimize(
    fn_or_module: Callable[..., Any],
    example_inputs: Any,
    *,
    tf32: bool = False,
    autocast: torch.dtype | str | None = None,
    backward: bool = False,
    target: str = "sm_90",
    seed: int = 0,
    isolate: bool = True,
    route: str | None = None,
    llm: str | None = None,
    llm_command: str | None = None,
    generator: str | Sequence[str] | None = None,
    candidates: Iterable[str | os.PathLike[str]] | None = None,
    rounds: int | None = None,
    samples: int | None = None,
    max_tokens: int | None = None,
    transcript: str | os.PathLike[str] | None = None,
) -> Optimized:
    """Turn a function or module into a checked, tuned Triton file.

    `example_inputs` is a list with one item for each argument. `target` is what to compile for
    when there is no GPU. With `isolate=False` the work is done in this process, and nothing is
    pickled. Raises InputError for bad input, and TritonizeError if the file fails its check.

    With `backward`, the file has a backward pass too: for the inputs that have `requires_grad`, or
    all floating-point ones if none has, and for the parameters that require a gradient.

    Matmuls and convolutions go the fastest way, unless `route` is "triton" or "vendor".

    The keywords from `llm` on are the command's flags. No transcript is kept unless one is named.
    A model's code runs in this process only once you call the result or read its `function`.
    """
    generators = generators_from(
        llm, llm_command, generator, candidates, rounds, samples, max_tokens, transcript
    )
    if isinstance(fn_or_module, torch.nn.Module):
        require_replaceable(fn_or_module)
    spec = live_spec(fn_or_module, example_inputs, _settings(tf32, autocast, backward), isolate)
    outcome = search.optimize(
        spec,
        isolate=isolate,
        target=target_named(target).name,
        seed=seed,
        generators=generators,
        route=route,
    )
    if outcome.record.verdict != "correct":
        raise TritonizeError(_rendered(optimization_report(outcome.record)))
    return Optimized(fn_or_module, outcome.source, outcome.record)


def check(
    reference: Callable[..., Any],
    candidate: Implementation,
    example_inputs: Any,
    *,
    tf32: bool = False,
    autocast: torch.dtype | str | None = None,
    backward: bool = False,
    isolate: bool = True,
    **options: Any,
) -> Verdict:
    """Say whether a Triton implementation computes what the reference does.

    The candidate is a function, a module or "file.py[:name]". The options are the command's:
    `strict`, `exact_shapes`, `finite`, `require_gpu`, `sanitize`, `rtol`, `atol`, `timeout`,
    `memory`, `target` and `seed`. The verdict is true if it is `correct`, and prints as a report.
    """
    require_known("tritonize.check", options, CHECK_KEYWORDS)
    other = _candidate(candidate, isolate)
    spec = live_spec(reference, example_inputs, _settings(tf32, autocast, backward), isolate)
    return check_once(spec, other, isolate, **options)


class Benched:
    """The contenders of one run. It prints as a table, and `result["eager"]` is a record."""

    def __init__(self, evidence: Benchmark) -> None:
        self.evidence = evidence
        self.timed, self.records, self.matches = evidence.timed, evidence.records, evidence.matches

    def __getitem__(self, contender: str) -> Measurement:
        return {record.contender: record for record in self.records}[contender]

    def __repr__(self) -> str:
        return _rendered(benchmark_report(self.evidence))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Add the records to a results file, for `tritonize report` and `tritonize compare`."""
        path = Path(path).expanduser()
        store.append(path, self.records)
        return path


def bench(
    reference: Callable[..., Any],
    candidates: Implementation | Sequence[Implementation] | Mapping[str, Implementation],
    example_inputs: Any,
    *,
    tf32: bool = False,
    autocast: torch.dtype | str | None = None,
    backward: bool = False,
    device: str = "cuda",
    check: bool | Mapping[str, Any] = True,
    compile: bool = True,
    max_autotune: bool = False,
    seconds: float = BenchOptions.seconds,
    timeout: float = BenchOptions.timeout,
    seed: int = 0,
    isolate: bool = True,
) -> Benched:
    """Check candidates, and time them beside eager PyTorch and torch.compile.

    `candidates` is one, a list, or a dict by name; each is what `tritonize.check` takes. `check`
    may be a dict of that function's options. A wrong candidate gets a record without times.
    """
    if isinstance(candidates, Mapping):
        pairs = [(str(name), candidate) for name, candidate in candidates.items()]
    elif isinstance(candidates, Sequence) and not isinstance(candidates, str):
        pairs = [(_label(candidate), candidate) for candidate in candidates]
    else:
        pairs = [(_label(candidates), candidates)]
    checking = check if isinstance(check, Mapping) else {}
    require_known("The `check` of tritonize.bench", checking)
    options = BenchOptions(
        str(device), check is not False, compile, max_autotune, seed, seconds, timeout, checking
    )
    entrants = measuring.named((name, _candidate(each, isolate)) for name, each in pairs)
    spec = live_spec(reference, example_inputs, _settings(tf32, autocast, backward), isolate)
    return Benched(benchmark_of(measuring.bench(spec, entrants, options, isolate=isolate)))


def _candidate(candidate: Implementation, isolate: bool) -> Candidate:
    from tritonize.verify.candidates import live_candidate  # It imports Triton.

    if isinstance(candidate, Optimized):
        path = writing.stored_by_content(Path(_folder().name), candidate.source)
        return CandidateSpec(path, candidate.evidence.name)
    if isinstance(candidate, str | os.PathLike):
        return CandidateSpec.parse(os.fspath(candidate))
    return live_candidate(candidate, isolate)


def _label(candidate: Implementation) -> str:
    if isinstance(candidate, str | os.PathLike):
        return CandidateSpec.parse(os.fspath(candidate)).label
    return TRITON if isinstance(candidate, Optimized) else name_of(candidate)


def _settings(tf32: bool, autocast: torch.dtype | str | None, backward: bool) -> Settings:
    return Settings(tf32, autocast_name(autocast), backward=backward)


def _rendered(report: Iterable[RenderableType]) -> str:
    console = Console(width=100, color_system=None, force_jupyter=False, markup=False)
    with console.capture() as capture:
        for part in report:
            console.print(part)
    return capture.get().rstrip()


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """Holds the files of live results until the process ends."""
    return tempfile.TemporaryDirectory(prefix="tritonize-")
