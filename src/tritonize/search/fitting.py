"""See that a generated file has a configuration for every target. Nothing here imports torch."""

import ast
import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from tritonize.errors import TritonizeError
from tritonize.port.driver import Porter
from tritonize.problem.spec import ProblemSpec
from tritonize.records.generated import Generated
from tritonize.records.optimization import TableEntry, TargetFit
from tritonize.records.porting import PortedKernel, PortedTarget
from tritonize.search.writing import stored_by_content, with_table
from tritonize.targets import TARGETS, Target
from tritonize.worker import Worker
from tritonize.worker.futures import in_thread

_WORKBENCH = "tritonize.search.workbench"
_PATIENCE_SECONDS = 60.0

# What stands in for a live module that the file cannot construct. It needs no values.
_ADOPTING = """
def tritonize_adopted(*args):
    import pathlib, pickle
    from tritonize.problem.live import adopt
    return adopt(ModelNew, pickle.loads(pathlib.Path({path!a}).read_bytes()))(*args)
"""


class Fitter:
    """Ports one file in the background. It takes over `bench`, the worker that compiled it.

    Porting forks, so where CUDA may have started in `bench` it needs a `porter`. Elsewhere one
    would only import torch again, which costs more than porting does.
    """

    def __init__(self, folder: Path, bench: Worker, porter: Porter | None) -> None:
        self._folder, self._bench, self._porter = folder, bench, porter
        self._thread = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        (self._porter or self._bench).close()
        self._thread.shutdown()

    def submit(self, spec: ProblemSpec, generated: Generated) -> Future[list[TargetFit]]:
        name, harness = generated.name, ""
        if spec.live and name == "ModelNew" and "\ndef get_init_inputs(" not in generated.source:
            twin = self._folder / "module.pickle"
            with contextlib.suppress(TritonizeError):
                self._bench.call(f"{_WORKBENCH}:store_meta_module", spec, twin)
                name, harness = "tritonize_adopted", _ADOPTING.format(path=str(twin))
        # Under autocast, port would run PyTorch's ops on the CPU. The file makes its own casts.
        settings = dataclasses.replace(spec.settings, autocast=None)
        harness += f"\n{generated.runtime_names['check_autocast']} = lambda *args: None\n"

        def port(entries: list[TableEntry], targets: Sequence[Target]) -> list[PortedTarget]:
            source = _findable(with_table(generated, entries), spec) + harness
            file = ProblemSpec(stored_by_content(self._folder, source), name, settings=settings)
            if self._porter:
                return self._porter.port(file, targets, search=not entries).targets
            return self._bench.call(f"{_WORKBENCH}:port_here", file, targets, not entries).targets

        # A wait for the executor's own future could sleep through a Ctrl-C.
        return in_thread(self._thread.submit(_fit, port, generated).result)


def awaited(fitting: Future[list[TargetFit]]) -> list[TargetFit]:
    """A file that is right is not held back for long by GPUs that are not here."""
    try:
        return fitting.result(_PATIENCE_SECONDS)
    except TimeoutError:
        return unknown("it took too long; `tritonize port` will say what fits")


def for_every_size(fits: Sequence[TargetFit], target: str) -> list[TableEntry]:
    """That target's entries, widened: a default that is too large is seldom so at one size only."""
    entries = [entry for fit in fits if fit.target == target for entry in fit.entries]
    widened: dict[str, TableEntry] = {}
    for entry in entries:
        # The search only ever lowers a setting of a kernel that is too large.
        other = widened.get(entry.kernel, entry).config
        least = {name: min(value, other.get(name, value)) for name, value in entry.config.items()}
        widened[entry.kernel] = entry.model_copy(update={"size_class": (), "config": other | least})
    return list(widened.values())


def as_on(target: str, source: str, generated: Generated) -> str:
    """For a check without a GPU, whose tensors would lead the launcher to no entry."""
    return f"{source}\n{generated.runtime_names['gpu_names']} = lambda device: ({target!r},)\n"


def unknown(reason: str) -> list[TargetFit]:
    return [TargetFit(target=target.name, fits=None, reason=reason) for target in TARGETS]


def _fit(
    port: Callable[[list[TableEntry], Sequence[Target]], list[PortedTarget]], generated: Generated
) -> list[TargetFit]:
    try:
        # With an empty table, since a measured entry serves only one model of its architecture.
        results = {found.target: found for found in port([], TARGETS)}
        entries = [
            _entry(kernel, target, generated)
            for target, found in results.items()
            for kernel in found.failing
            if kernel.nearest and _takes_entries(kernel.name, generated)
        ]
        # A plan may overrule an entry, so the file is ported again with them.
        if mended := [t for t in TARGETS if any(entry.gpu == t.name for entry in entries)]:
            results |= {found.target: found for found in port(entries, mended)}
    except TritonizeError as error:
        return unknown(first_line(error))
    return [judged(found, entries) for found in results.values()]


def judged(found: PortedTarget, entries: list[TableEntry]) -> TargetFit:
    if found.error:
        return TargetFit(target=found.target, fits=None, reason=first_line(found.error))
    if found.fits:
        ours = [entry for entry in entries if entry.gpu == found.target]
        return TargetFit(target=found.target, fits=True, entries=ours)
    kernel = found.failing[0]
    reason = first_line(f"{kernel.name}: {kernel.misfits[0].detail}")
    return TargetFit(target=found.target, fits=False, reason=reason)


def first_line(message: object) -> str:
    """Without the place in a temporary file, which would mean nothing to a reader."""
    line = str(message).partition("\n")[0]
    return re.sub(r".*candidate_\w+\.py(:\d+)?: ", "", line).rstrip(".")


def _findable(source: str, spec: ProblemSpec) -> str:
    """The file may import the reference's siblings, which its temporary folder lacks."""
    if spec.path is None:
        return source
    line = f"__import__('sys').path.append({str(spec.path.resolve().parent)!a})\n"
    return re.sub(r"(?m)^(?!from __future__)", lambda _: line, source, count=1)


def _takes_entries(kernel: str, generated: Generated) -> bool:
    """A kernel that is launched in the ordinary way does not read the table."""
    launch = generated.runtime_names["launch"]
    return bool(re.search(rf"\b{launch}\(\s*{kernel},", generated.source))


def _entry(kernel: PortedKernel, target: str, generated: Generated) -> TableEntry:
    """A kernel's first integers are its extents, which its plan takes after the width."""
    assert kernel.nearest is not None
    nodes = list(ast.walk(ast.parse(generated.source)))
    functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
    plan = next(
        _plan_in(call.args[1], functions)
        for call in nodes
        if isinstance(call, ast.Call)
        and ast.unparse(call.func) == generated.runtime_names["launch"]
        and ast.unparse(call.args[0]) == kernel.name
    )
    given = kernel.config | kernel.arguments
    numbers = [given[x.arg] for x in functions[kernel.name].args.args if x.arg in given]
    extents = [int(number or 0) for number in numbers[: len(plan.args.args) - 1]]
    # As `runtime.launcher.size_class`, which cannot be imported without torch.
    rounded = (extent and 1 << (extent - 1).bit_length() for extent in extents)
    return TableEntry.model_validate(
        {
            "kernel": kernel.name,
            "gpu": target,
            "size_class": (*rounded, extents[-1] % 16 == 0),
            "config": kernel.nearest.changes,
        }
    )


def _plan_in(source: ast.AST, functions: dict[str, ast.FunctionDef]) -> ast.FunctionDef:
    """The plan that is named, or that the function which is called chooses first."""
    if isinstance(source, ast.Call):
        source = functions[ast.unparse(source.func)]
    named = (functions.get(node.id) for node in ast.walk(source) if isinstance(node, ast.Name))
    return next(plan for plan in named if plan and plan.args.kwarg and not plan.args.vararg)
