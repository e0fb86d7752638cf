"""Tune the kernels that the disk does not know yet, and time a file against its rivals."""

import functools
import statistics

import torch

from tritonize.backend import store
from tritonize.backend.loading import Loaded, gpu_name
from tritonize.backend.rehearsing import Rehearsal, gradients
from tritonize.measure.timer import device_times
from tritonize.runtime.launcher import size_class
from tritonize.search import tuning

_SECONDS_A_ROUTE = 0.5


def tune(file: Loaded, rehearse: Rehearsal) -> None:
    if not file.own("first_launch", None):
        return
    launches = file.own("LAUNCHES", {})
    launches.clear()
    call = functools.partial(rehearse, file.function)
    sites = tuning.launch_sites(file.module, file.generated.runtime_names, call)
    gpu = gpu_name(rehearse.device)
    entries = {(site.kernel.__name__, gpu, size_class(site.extents)): site for site in sites}
    trials = {
        entry: (site, site.distinct([{}, *tuning.candidates(site.plan, site.extents)]))
        for entry, site in entries.items()
        if entry not in file.table
    }
    tuning.compile_ahead(trials.values())
    for entry, trial in trials.items():
        file.table[entry] = dict(tuning.fastest(trial).config)
        store.write(file.keys[entry], file.table[entry])
    launches.clear()


def microseconds(file: Loaded, rehearsal: Rehearsal) -> float:
    """For one call, with its backward pass."""
    args = rehearsal.copies()

    def step() -> None:
        gradients(file.function(*args.values()), args, torch.ones_like)

    with rehearsal.apart():
        return statistics.median(device_times({"step": step}, _SECONDS_A_ROUTE)["step"])
