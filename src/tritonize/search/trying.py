"""The steps of `tune` that run in a worker, since they import the user's file."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from unittest import mock

import torch
import triton

from tritonize.compat.torch_schemas import arrays_of
from tritonize.graph.nodes import leaves
from tritonize.port.subject import Subject, load_subject
from tritonize.problem.errors import user_error
from tritonize.problem.spec import ProblemSpec
from tritonize.problem.tensors import copied, tensors_in
from tritonize.records.retuning import Config
from tritonize.search import tuning
from tritonize.search.choosing import Sample
from tritonize.search.table import Key

# A configuration may change the order of a sum, and with it the last bits, but nothing more.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_PIECE = 2**24


def machine() -> dict[str, str] | None:
    if not torch.cuda.is_available():
        return None
    versions = {"torch_version": str(torch.__version__), "triton_version": triton.__version__}
    return {"gpu": torch.cuda.get_device_name(), **versions}


def time_size(
    spec: ProblemSpec, names: dict[str, str], gpu: str, device: str
) -> list[Sample] | None:
    """The contenders of each launch that the file makes at this size; None if memory runs out."""
    subject = load_subject(spec)
    table, size_class = (getattr(subject.module, names[name]) for name in ("TUNED", "size_class"))
    with contextlib.suppress(torch.OutOfMemoryError):
        function, inputs = subject.build(device), subject.inputs(device)
        with _running(subject, device):
            sites = tuning.launch_sites(subject.module, names, lambda: function(*inputs))
            contenders = [_contenders(site) for site in sites]
            trials = [
                (site, site.distinct([site.in_use, {}, *entries]))
                for site, entries in zip(sites, contenders, strict=True)
            ]
            tuning.compile_ahead(trials)
        samples = []
        for (site, configs), entries in zip(trials, contenders, strict=True):
            medians = tuning.median_times((site, configs))
            times = {site.effect(configs[k]): time for k, time in medians.items()}
            key = (site.kernel.__name__, gpu, size_class(site.extents))
            timed = [(e, times[site.effect(e)]) for e in entries if site.effect(e) in times]
            before, default = medians[0], times.get(site.effect({}))
            listed = key in table
            samples.append(Sample(key, site.extents, site.in_use, listed, before, default, timed))
        return samples
    return None


def _contenders(site: tuning.Site) -> list[Config]:
    """What is in use, the default and the candidates, each as an entry of the table.

    An entry names only what candidates vary, so that what a plan derives from the exact size is
    not frozen for the whole class. Other settings that are in use carry over.
    """
    listed = tuning.candidates(site.plan, site.extents)
    varied = {name for config in listed for name in config}
    entries: list[Config] = []
    for tuned in [site.in_use, {}, *listed] if listed else []:
        config = site.planned(tuned)[1]
        entry = site.in_use | {name: value for name, value in config.items() if name in varied}
        entries += [entry] * (entry not in entries)
    return entries


def disagreeing(
    spec: ProblemSpec, names: dict[str, str], picks: Mapping[Key, Config], device: str
) -> list[Key]:
    """The picks with which the file's results differ from the defaults', or from today's.

    Whole calls are compared, since the partial sums of a split kernel depend on its blocks.
    """
    subject = load_subject(spec)
    table, launches = (getattr(subject.module, names[name]) for name in ("TUNED", "LAUNCHES"))
    try:
        example = subject.build(device), subject.inputs(device)

        def results(entries: Mapping[Key, Config]) -> list[torch.Tensor]:
            function, inputs = state = copied(example, device)
            launches.clear()
            torch.manual_seed(0)
            with mock.patch.dict(table, entries), _running(subject, device), _poisoning():
                returned = leaves(function(*inputs))
            numbers = (torch.Tensor, int, float)
            values = [torch.as_tensor(x) for x in returned if isinstance(x, numbers)]
            return values + tensors_in(state)

        expected = [results({})]
        if defaults := {key: Config() for key in picks if table.get(key)}:
            with contextlib.suppress(Exception):  # The entry may be there because they do not fit.
                expected.append(results(defaults))

        def agrees(entries: Mapping[Key, Config]) -> bool:
            return all(map(functools.partial(_same_results, results(entries)), expected))

        if agrees(picks):
            return []
        return [key for key in picks if not agrees({key: picks[key]})] or list(picks)
    except torch.OutOfMemoryError as error:
        raise user_error(error, "comparing results", "Tune at smaller sizes.") from error


@contextlib.contextmanager
def _running(subject: Subject, device: str) -> Iterator[None]:
    try:
        with subject.running(device), torch.no_grad():
            yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        advice = "Give inputs and modes that the file takes, as its docstring lists them."
        raise user_error(error, f"running {subject.name}", advice) from error


@contextlib.contextmanager
def _poisoning() -> Iterator[None]:
    """In this mode `torch.empty` gives NaN, not the right answer that an earlier call left."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _same_results(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
    return len(ours) == len(theirs) and all(map(_same, ours, theirs))


def _same(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if ours.layout != torch.strided:  # It may be far too large to make dense.
        return _same_results(list(arrays_of(ours)), list(arrays_of(theirs)))
    ours, theirs = (x.detach().resolve_conj() for x in (ours, theirs))
    if ours.is_complex():
        ours, theirs = torch.view_as_real(ours), torch.view_as_real(theirs)
    if not ours.is_floating_point() or not ours.numel():
        return torch.equal(ours, theirs)
    kind = torch.finfo(ours.dtype)
    tolerance = _TOLERANCES.get(ours.dtype, kind.eps)
    for one, other in zip(*(x.reshape(-1).split(_PIECE) for x in (ours, theirs)), strict=True):
        one, other = one.double(), other.double()
        # An element that cancels to nearly nothing keeps the error of a usual one.
        sizes = other.abs().where(other.isfinite() & (other != 0), math.nan)
        usual = max(sizes.nanmedian().nan_to_num().item(), kind.smallest_normal)
        if not torch.allclose(one, other, tolerance, tolerance * usual, equal_nan=True):
            return False
    return True
