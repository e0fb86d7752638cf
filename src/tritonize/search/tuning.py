"""Time a short list of configurations for each kernel of a generated file."""

import functools
import itertools
import statistics
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from tritonize.launches.compile import precompile
from tritonize.launches.record import Launch, record_launches
from tritonize.measure.timer import Call, clock, device_times
from tritonize.records.optimization import TunedKernel
from tritonize.runtime.launcher import size_class
from tritonize.runtime.plans import covering

Config = dict[str, int]

_SECONDS_A_KERNEL = 0.25
# One call tells enough of a kernel this long to drop what is not near the best.
_LONG_US, _NEAR = 500.0, 1.08
# A smaller gain may be noise, and the default is known to suit the whole size class.
_LEAST_GAIN = 0.005
# Their kernels add to what an earlier one wrote, so they run once and are not timed.
_NOT_REPEATABLE = {"plan_spmv_mend"}
# A plan derives these, whatever its entry says.
_DERIVED = {"ALIGN", "PEEL", "LEGS", "GROUPS"}


def _blocks(*pairs: tuple[int, int]) -> Callable[..., Iterable[Config]]:
    return lambda *extents: [{"BLOCK": block, "num_warps": warps} for block, warps in pairs]


def _tiles(
    *shapes: tuple[int, int, int], scalar_too: bool = False
) -> Callable[..., Iterable[Config]]:
    """Each is (elements, length along memory, warps). A tile that is too long grows taller."""

    def configs(batches: int, rows: int, cols: int) -> Iterable[Config]:
        for area, length, warps in shapes:
            block = covering(cols, length)
            config = {"ROWS": covering(rows, area // block), "BLOCK": block, "num_warps": warps}
            yield config
            if scalar_too and area <= 2048:  # shifted loads cannot be wide, whatever the sizes
                yield config | {"VECTOR": 1}

    return configs


def _columns(*extents: int) -> Iterable[Config]:
    for area, length, warps in itertools.product([1024, 2048, 8192], [32, 128, 256], [4, 8]):
        across = covering(extents[-1], length)
        yield {"ROWS": across, "BLOCK": area // across, "num_warps": warps}


def _scanned_columns(cols: int, rows: int) -> Iterable[Config]:
    for (area, warps), length in itertools.product([(512, 1), (2048, 4), (4096, 8)], [8, 32, 128]):
        across = covering(rows, length)
        yield {"ROWS": across, "BLOCK": area // across, "num_warps": warps}


def _resident(rows: int, cols: int) -> Iterable[Config]:
    block = covering(cols, 2**15)
    for each, warps in itertools.product([8, 16, 32, 64], [1, 2, 4, 8, 16, 32]):
        count = each * warps * 32 // block
        if count == 1 or (1 < count <= rows and warps in (4, 8)):
            yield {"ROWS": count, "num_warps": warps}


def _sweeps(shares: int, rows: int, cols: int) -> Iterable[Config]:
    block = covering(cols, 2**13)
    for (each, warps), stages in itertools.product(
        [(16, 4), (32, 4), (16, 8), (32, 8), (8, 16), (16, 16)], [1, 3, 4]
    ):
        if count := each * warps * 32 // block:
            yield {"ROWS": covering(rows, count), "STAGES": stages, "num_warps": warps}


def _windows(rows: int, cols: int) -> Iterable[Config]:
    block = covering(cols, 2**15)
    for each, warps in itertools.product([2, 4, 8, 16], [4, 8]):
        yield {"ROWS": covering(rows, each * warps * 32 // block), "num_warps": warps}


def _transforms(groups: int, rows: int, size: int) -> Iterable[Config]:
    """Few, since each takes seconds to compile."""
    return [{"ROWS": covering(rows, area // max(size, 16))} for area in (1024, 4096)]


def _passes(groups: int, rows: int, size: int, done: int, radix: int) -> Iterable[Config]:
    return [{"ROWS": count} for count in (4, 8, 16, 32) if 2048 <= count * radix <= 8192]


def _products(processors: int, groups: int, m: int, n: int, k: int) -> Iterable[Config]:
    shapes = [(128, 128, 4, 3), (128, 256, 8, 3), (64, 128, 4, 4)]
    shapes += [(128, 256, 8, 4)] if m * n >= processors * 128 * 256 else [(64, 64, 4, 4)]
    for rows, cols, warps, stages in shapes:
        yield {"ROWS": rows, "COLS": cols, "DEPTH": 64, "num_warps": warps, "num_stages": stages}


def _dots(*shapes: tuple[int, int, int, int, int]) -> Callable[..., Iterable[Config]]:
    """Each is (rows, columns, depth, warps, stages)."""

    def configs(slices: int, depth: int, rows: int, cols: int) -> Iterable[Config]:
        for down, across, deep, warps, stages in shapes:
            if (down < 2 * rows or down == 64) and (across <= 128 or cols > 128):
                tile = {"ROWS": down, "COLS": max(covering(cols, across), 16), "DEPTH": deep}
                yield tile | {"num_warps": warps, "num_stages": stages}

    return configs


def _stencils(slices: int, depth: int, rows: int, cols: int) -> Iterable[Config]:
    for down, across, warps in [(256, 16, 4), (256, 32, 4), (512, 8, 4), (256, 16, 2)]:
        yield {"ROWS": down, "COLS": covering(cols, across), "num_warps": warps}
    if cols <= 4:
        yield from ({"ROWS": down, "num_warps": warps} for down, warps in [(1024, 4), (2048, 8)])


CANDIDATES: dict[str, Callable[..., Iterable[Config]]] = {
    "plan_flat": _blocks(
        (512, 4), (1024, 4), (1024, 8), (2048, 4), (2048, 8), (4096, 8), (8192, 8)
    ),
    "plan_tiles": _tiles(
        *[(2048, 512, 4), (1024, 256, 2), (1024, 512, 4), (1024, 1024, 4), (2048, 128, 4)],
        *[(2048, 1024, 4), (2048, 2048, 4), (4096, 256, 8), (4096, 1024, 8)],
        scalar_too=True,
    ),
    "plan_pairs": _tiles((512, 256, 4), (1024, 256, 4), (2048, 256, 8), (4096, 256, 8)),
    "plan_transpose": _tiles(
        *[(1024, 32, 4), (2048, 64, 4), (4096, 128, 4), (4096, 256, 4), (8192, 128, 16)],
        *[(8192, 64, 8), (8192, 128, 8), (16384, 128, 8), (16384, 128, 16)],
    ),
    "plan_window_tiles": _tiles(
        *[(128, 64, 4), (512, 64, 4), (512, 256, 4), (512, 32, 8), (1024, 64, 8), (1024, 512, 4)]
    ),
    "plan_window_transpose": _tiles((512, 16, 4), (1024, 32, 4), (2048, 32, 8), (2048, 64, 8)),
    "plan_window_rows": _windows,
    "plan_window_columns": lambda cols, rows: _windows(rows, cols),
    "plan_rows": _resident,
    "plan_columns": lambda cols, rows: _resident(rows, cols),
    "plan_long_rows": _blocks(
        *[(1024, 2), (2048, 2), (2048, 4), (4096, 4), (4096, 8), (8192, 8), (8192, 16)],
        *[(16384, 16), (16384, 32), (32768, 32)],
    ),
    "plan_split_rows": _blocks(
        (512, 4), (1024, 2), (1024, 4), (2048, 2), (4096, 4), (4096, 8), (8192, 8)
    ),
    "plan_sweep": _sweeps,
    "plan_long_sweep": _blocks((4096, 8), (4096, 16), (8192, 8), (16384, 16), (16384, 32)),
    "plan_long_columns": _columns,
    "plan_split_columns": _columns,
    "plan_scan_rows": _resident,
    "plan_scan_columns": lambda cols, rows: _resident(rows, cols),
    "plan_scan_long_rows": _blocks(
        (512, 1), (1024, 2), (1024, 4), (2048, 4), (2048, 8), (4096, 4), (4096, 8), (8192, 16)
    ),
    "plan_scan_long_columns": _scanned_columns,
    "plan_dot": _dots(
        *[(128, 128, 32, 4, 3), (128, 128, 16, 4, 4), (256, 128, 32, 8, 3), (64, 128, 32, 4, 3)],
        *[(128, 64, 32, 4, 3), (128, 64, 32, 8, 3), (128, 256, 32, 8, 3), (128, 256, 64, 8, 3)],
    ),
    "plan_triple_dot": _dots((128, 128, 32, 8, 3), (128, 64, 32, 4, 3), (64, 64, 32, 4, 2)),
    "plan_stencil": _stencils,
    "plan_fft_rows": _transforms,
    "plan_fft_pairs": _transforms,
    "plan_fft_pass": _passes,
    "plan_spmv_shares": _blocks((256, 1), (512, 1)),
    "plan_grouped": _products,
    "plan_grouped_unaligned": lambda *extents: [
        {"ROWS": side, "COLS": side, "DEPTH": 32, "num_warps": warps, "num_stages": 2}
        for side, warps in ((128, 8), (64, 4))
    ],
}
"""By plan: from a launch's extents to what is worth trying beside the plan's default."""


def candidates(plan: Callable[..., Any], extents: tuple[int, ...]) -> list[Config]:
    listed = CANDIDATES.get(_name_of(plan))
    return list(listed(*extents)) if listed else []


def _name_of(plan: Callable[..., Any]) -> str:
    """A file numbers a name of ours that its user had taken."""
    return getattr(plan, "__name__", "").rstrip(string.digits)


@dataclass
class Site:
    """One launch of the file, with the tensors that it really had."""

    kernel: Any
    plan: Callable[..., tuple[int, Config]]
    args: tuple[Any, ...]
    extents: tuple[int, ...]
    in_use: Config
    """What the file's table holds for it."""
    addressed: list[torch.Tensor] = field(default_factory=list)
    """Tensors that it may reach through a table of addresses, and that must outlive it."""

    def planned(self, tuned: Config) -> tuple[int, Config]:
        return self.plan(self.args[0].element_size(), *self.extents, **tuned)

    def run(self, tuned: Config) -> None:
        programs, config = self.planned(tuned)
        self.kernel[(programs,)](*self.args, **config)

    def effect(self, tuned: Config) -> frozenset:
        """Equal for configurations that come to the same launch."""
        return frozenset(self.planned(tuned)[1].items())

    def distinct(self, configs: Iterable[Config]) -> list[Config]:
        found: dict[frozenset, Config] = {}
        for tuned in configs:
            found.setdefault(self.effect(tuned), tuned)
        return list(found.values())


Trial = tuple[Site, list[Config]]


def compile_ahead(trials: Iterable[Trial]) -> None:
    launches: list[Launch] = []
    for site, configs in trials:
        for config in configs:
            launches += record_launches(functools.partial(site.run, config))
    precompile(launches)


class _Addresses(torch.overrides.TorchFunctionMode):
    """Keeps each tensor whose address is taken."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr:
            self.tensors.append(args[0])
        return func(*args, **kwargs or {})


def launch_sites(
    module: ModuleType, names: dict[str, str], call: Callable[[], object]
) -> list[Site]:
    """The launches are made, since later ones and PyTorch's calls may depend on their results."""
    sites, first_launch, addresses = [], getattr(module, names["first_launch"]), _Addresses()

    def note(
        key: Any, kernel: Any, plan: Any, tensors: tuple, extents: tuple, *rest: tuple
    ) -> None:
        args = (*tensors, *extents, *itertools.chain(*rest))
        site = Site(kernel, plan, args, extents, {}, addresses.tensors)

        def overhear(*sizes: int, **tuned: int) -> tuple[int, Config]:
            site.in_use = tuned
            return 0, {}

        # Launchers of different ages look in the table differently, so the file's own is asked.
        first_launch(key, kernel, overhear, tensors, extents, *rest)
        if site.planned(site.in_use)[0]:
            sites.extend([site] * (_name_of(plan) not in _NOT_REPEATABLE))
            site.run(site.in_use)

    with mock.patch.object(module, names["first_launch"], note), addresses:
        call()
    return sites


def median_times(trial: Trial, hasty: bool = False) -> dict[int, float]:
    """Microseconds, by position, for the configurations that run. The first must.

    If `hasty`, a long kernel's clearly slower configurations are timed by a single call.
    """
    (site, configs), thunks = trial, {}
    for k, config in enumerate(configs):
        try:
            site.run(config)
        except Exception:  # too much shared memory, say
            if k == 0:
                raise
        else:
            thunks[k] = functools.partial(site.run, config)
    once = {k: clock(Call(thunk))[1] for k, thunk in thunks.items() if hasty}
    if (best := min(once.values(), default=0)) > _LONG_US:
        thunks = {k: thunk for k, thunk in thunks.items() if once[k] < _NEAR * best}
        if len(thunks) == 1:
            return once
    times = device_times(thunks, _SECONDS_A_KERNEL)
    return once | {k: statistics.median(samples) for k, samples in times.items()}


def fastest(trial: Trial) -> TunedKernel:
    (site, configs), medians = trial, median_times(trial, hasty=True)
    best = min(medians, key=lambda k: medians[k] * (1 + _LEAST_GAIN * bool(k)))
    _, config = site.planned(configs[best])
    return TunedKernel(
        kernel=site.kernel.__name__,
        gpu=torch.cuda.get_device_name(),
        size_class=size_class(site.extents),
        config={name: value for name, value in config.items() if name not in _DERIVED},
        tried=len(medians),
        device_us=medians[best],
        default_us=medians[0],
    )
