"""The steps of `tune` that run in a worker, since they import the user's file."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import triton

from tritonize.graph.nodes import leaves
from tritonize.port.subject import Subject, load_subject
from tritonize.problem.errors import user_error
from tritonize.problem.gradients import one_call
from tritonize.problem.spec import ProblemSpec
from tritonize.problem.tensors import copied, tensors_in
from tritonize.records.retuning import Config
from tritonize.search import tuning
from tritonize.search.agreement import poisoning, same_results
from tritonize.search.attention_cases import Case, case_of_launch, home_of_file
from tritonize.search.attention_trials import Trials
from tritonize.search.choosing import Sample
from tritonize.search.table import Key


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
        with _running(subject, device), _overhearing(subject, names) as cases:
            sites = tuning.launch_sites(
                subject.module, names, one_call(spec.settings, function, inputs)
            )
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
        if cases:
            attention = Trials(home_of_file(subject.module, names), gpu, device)
            attention.compile(cases)
            samples += [
                dataclasses.replace(attention.sample(case), bypassed=bypassed)
                for case, bypassed in cases.items()
            ]
        return samples
    return None


@contextlib.contextmanager
def _overhearing(subject: Subject, names: dict[str, str]) -> Iterator[dict[Case, bool]]:
    """The file's calls of attention, and for each whether the Gluon kernel took it."""
    cases: dict[Case, bool] = {}
    if "attention_launch" not in names:
        yield cases
        return
    home = home_of_file(subject.module, names)

    def note(tensors: list, log_sums: Any, spans: Any, numbers: tuple, faster: Any = None) -> None:
        case = case_of_launch(tensors, numbers[1])

        def asked(*args: Any) -> bool:
            cases[case] = bool(faster and faster(*args))
            return cases[case]

        # With the defaults, since an entry that does not run is to be replaced.
        entries = {key: Config() for key in home.table if key[0] == names["attention_forward"]}
        with mock.patch.dict(home.table, entries):
            home.attention_launch(tensors, log_sums, spans, numbers, asked)

    with mock.patch.object(subject.module, names["attention_launch"], note):
        yield cases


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
    cases: dict[Case, bool] = {}
    try:
        example = subject.build(device), subject.inputs(device)

        def results(entries: Mapping[Key, Config]) -> list[torch.Tensor]:
            function, inputs = state = copied(example, device)
            launches.clear()
            torch.manual_seed(0)
            with (
                mock.patch.dict(table, entries),
                _running(subject, device),
                poisoning(),
                _overhearing(subject, names) as found,
            ):
                returned = leaves(one_call(spec.settings, function, inputs)())
            cases.update(found)
            numbers = (torch.Tensor, int, float)
            values = [torch.as_tensor(x) for x in returned if isinstance(x, numbers)]
            return values + tensors_in(state)

        expected = [results({})]
        # Attention rounds otherwise with each configuration, and is compared on its own.
        if cases:
            trials = Trials(home_of_file(subject.module, names), next(iter(picks))[1], device)
            if wrong := trials.disagreeing(cases, picks):
                return wrong
        if defaults := {key: Config() for key in picks if table.get(key)}:
            with contextlib.suppress(Exception):  # The entry may be there because they do not fit.
                expected.append(results(defaults))

        def agrees(entries: Mapping[Key, Config]) -> bool:
            return all(map(functools.partial(same_results, results(entries)), expected))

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
