"""The worker's side of a race: compile, tune and time one problem's files on shared inputs."""

import contextlib
import functools
import gc
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tritonize.launches.compile import precompile
from tritonize.launches.record import Launch, record_launches
from tritonize.measure import timer
from tritonize.measure.quiet import until_quiet
from tritonize.problem.devices import running
from tritonize.problem.files import import_file
from tritonize.problem.gradients import one_call
from tritonize.problem.live import adopt
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec
from tritonize.records.generated import Generated
from tritonize.records.optimization import TunedKernel
from tritonize.runtime.launcher import gpu_names, size_class
from tritonize.search import tuning

DEVICE = "cuda"

_ROUGH_SECONDS, _FINE_SECONDS, _WALL_SECONDS = 0.08, 0.2, 0.05
_LONG_US = 2000.0
"""Beside a call this long, neither the cache nor the host matters to a rough time."""
_LEAST_SHARE = 0.005
"""Of the largest tensor's elements. A kernel with less to do is not worth the time to tune."""


@dataclass
class TunableFile:
    """A generated file, imported, with the arguments of its call."""

    module: ModuleType
    names: dict[str, str]
    call: Callable[[], object]
    configs: dict[tuple, list[tuning.Config]] = field(default_factory=dict)
    """Those that are worth timing, by `_key`."""

    @property
    def has_table(self) -> bool:
        return hasattr(self.module, self.names["first_launch"])

    def forget_launches(self) -> None:
        """A launch that the file remembers neither reads the table nor shows to the tuner."""
        getattr(self.module, self.names["LAUNCHES"]).clear()

    def trials(self) -> list[tuning.Trial]:
        """It makes the call. Launches that would share an entry are tuned as the last of them."""
        sites = self.sites().values()
        most = max(map(_largest_tensor, sites), default=0)
        return [
            (site, site.distinct(site.in_use | x for x in [{}, *candidates]))
            for site in sites
            if max(_largest_tensor(site), math.prod(site.extents)) >= _LEAST_SHARE * most
            for candidates in [tuning.candidates(site.plan, site.extents)]
        ]

    def sites(self) -> dict[tuple, tuning.Site]:
        self.forget_launches()
        return {_key(x): x for x in tuning.launch_sites(self.module, self.names, self.call)}


class Track:
    """Between two steps it holds the inputs and the module's state, and no other tensor."""

    def __init__(self, spec: ProblemSpec, files: Sequence[tuple[Path, Generated]]) -> None:
        self._problem, self._sources = load_problem(spec), files
        self._files: dict[int, TunableFile] = {}
        self._example: tuple[Any, tuple] | None = None

    def compile_ahead(self) -> None:
        """All configurations of all files at once, where a real call would wait for each kernel."""
        launches = [launch for k in range(len(self._sources)) for launch in self._dry_run(k)]
        precompile(launches, self._load_libraries)

    def _load_libraries(self) -> None:
        """The first call of cuDNN or cuBLAS takes a second."""
        if any(generated.torch_ops for _, generated in self._sources):
            with contextlib.suppress(Exception):  # A later step will meet it again.
                self.build_inputs()
                assert self._example is not None
                with self._running():
                    self._example[0](*self._example[1])
            self.give_back()

    def _dry_run(self, k: int) -> list[Launch]:
        """On a copy of the file, in which any tables of meta tensors stay behind."""
        problem, trials = self._problem, []

        def call() -> None:
            with contextlib.suppress(Exception):  # The real call shows whether it is a fault.
                file = self._imported(k, problem.reference("meta"), problem.example)
                here = gpu_names(torch.device(DEVICE))
                setattr(file.module, file.names["gpu_names"], lambda device: here)
                with problem.running("meta"), torch.no_grad():
                    if file.has_table:
                        trials.extend(file.trials())
                    else:
                        file.call()

        launches = record_launches(call) if self._sources[k][1].kernels else []
        for site, configs in trials:
            for config in configs:
                with contextlib.suppress(Exception):
                    launches += record_launches(functools.partial(site.run, config))
        return launches

    def build_inputs(self) -> None:
        if self._example is None:
            self._example = self._problem.reference(DEVICE), self._problem.inputs(DEVICE, 0)

    def warm_up(self, k: int) -> None:
        """Run a file, so that no kernel or library is left to load once the clock matters."""
        assert self._example is not None
        file = self._files[k] = self._imported(k, *self._example)
        with self._running():
            if file.has_table:
                # The tuner holds all of a call's temporaries at once, which the call need not.
                with contextlib.suppress(torch.OutOfMemoryError):
                    file.configs = _loaded(file.trials())
            file.call()
        gc.collect()
        torch.cuda.empty_cache()

    def tune(self, k: int) -> list[TunedKernel]:
        """Find the fastest configurations, and enter them in the file's table."""
        file = self._files[k]
        if not file.configs:
            return []
        until_quiet()
        try:
            with self._running():
                tuned = _fastest(file)
        except torch.OutOfMemoryError:
            return []
        table = getattr(file.module, file.names["TUNED"])
        table.update({(x.kernel, x.gpu, x.size_class): x.config for x in tuned})
        file.forget_launches()
        return tuned

    def times(self, ks: Sequence[int], rough: bool) -> dict[int, float]:
        """Microseconds for each file's whole call. No result outlives its call."""
        until_quiet()
        with self._running():
            return _times({k: self._files[k].call for k in ks}, rough)

    def give_back(self) -> None:
        """The allocator has kept blocks of the sizes of every file's temporaries."""
        torch.cuda.empty_cache()

    def clear(self) -> None:
        self._files, self._example = {}, None
        gc.collect()
        torch.cuda.empty_cache()

    def _imported(self, k: int, reference: Any, inputs: tuple) -> TunableFile:
        path, generated = self._sources[k]
        module = import_file(path)
        function = getattr(module, generated.name)
        if isinstance(reference, torch.nn.Module):
            function = adopt(function, reference)
        call = one_call(self._problem.settings, function, inputs)
        return TunableFile(module, generated.runtime_names, call)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        problem = self._problem
        with running(DEVICE, problem.settings, problem.default_device, timed=True), torch.no_grad():
            yield
        timer.synchronize()  # A bad access must fail this step, and not another file's.


def _key(site: tuning.Site) -> tuple:
    return site.kernel.fn, size_class(site.extents)


def _largest_tensor(site: tuning.Site) -> int:
    return max(x.numel() for x in site.args if isinstance(x, torch.Tensor))


def _loaded(trials: list[tuning.Trial]) -> dict[tuple, list[tuning.Config]]:
    tuning.compile_ahead(trials)  # PyTorch's results may have other strides than in the dry run.
    return {_key(site): _working(site, configs) for site, configs in trials}


def _working(site: tuning.Site, configs: list[tuning.Config]) -> list[tuning.Config]:
    """One that does not compile would otherwise be compiled again, with the device held."""
    working = configs[:1]
    for config in configs[1:]:
        with contextlib.suppress(Exception):  # too much shared memory, say
            site.run(config)
            timer.synchronize()  # Once a suite stops this task, its queue would disturb another.
            working.append(config)
    return working


def _fastest(file: TunableFile) -> list[TunedKernel]:
    sites = file.sites()
    return [tuning.fastest((sites[key], file.configs[key])) for key in sites if key in file.configs]


def _times(calls: Mapping[int, timer.Thunk], rough: bool) -> dict[int, float]:
    """The device's time; or the host's, where launching takes longer."""
    if rough:
        # The first of the two calls allocates.
        single = {k: min(timer.clock(timer.Call(calls[k]))[1] for _ in range(2)) for k in calls}
        if min(single.values()) > _LONG_US:
            return single
    times = _medians(timer.device_times(calls, _ROUGH_SECONDS if rough else _FINE_SECONDS))
    if short := {k: call for k, call in calls.items() if times[k] < _LONG_US}:
        walls = _medians(timer.wall_times(short, _WALL_SECONDS))
        times |= {k: max(times[k], wall) for k, wall in walls.items()}
    return times


def _medians(samples: Mapping[int, list[float]]) -> dict[int, float]:
    return {k: statistics.median(each) for k, each in samples.items()}
