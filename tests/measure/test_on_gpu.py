"""The timer on a real GPU, which nothing else may use meanwhile."""

import time
from statistics import median

import pytest
import torch

from tritonize.measure.ceilings import copy_bandwidth
from tritonize.measure.estimate import compare, estimate
from tritonize.measure.timer import device_times, peak_bytes, wall_times

pytestmark = [pytest.mark.gpu, pytest.mark.alone]


def medians(times):
    return {name: median(samples) for name, samples in times.items()}


def busy(microseconds):
    until = time.perf_counter() + microseconds / 1e6
    while time.perf_counter() < until:
        pass


def test_host_overhead_shows_in_wall_time_only():
    x = torch.rand(32_000, device="cuda")
    thunks = {"plain": lambda: x + 1, "late": lambda: (busy(500), x + 1)}
    device, wall = medians(device_times(thunks)), medians(wall_times(thunks))
    assert device["late"] == pytest.approx(device["plain"], abs=2)
    assert device["plain"] < 15
    assert wall["plain"] < 100 < 500 < wall["late"]


def test_device_time_agrees_with_the_wall_clock_and_the_copy_on_a_large_call():
    x = torch.rand(1 << 28, device="cuda")
    thunks = {"add": lambda: x + 1}
    device = median(device_times(thunks)["add"])
    assert device == pytest.approx(median(wall_times(thunks)["add"]), rel=0.04)
    assert 2 * x.nbytes / device / 1e3 == pytest.approx(copy_bandwidth(), rel=0.1)


def test_the_cache_is_cold(monkeypatch):
    x = torch.rand(torch.cuda.get_device_properties(0).L2_cache_size // 16, device="cuda")
    cold = median(device_times({"scale": lambda: x.mul_(1.0)})["scale"])
    monkeypatch.setattr("tritonize.measure.timer._cache_flush", lambda dirty: lambda: None)
    warm = median(device_times({"scale": lambda: x.mul_(1.0)})["scale"])
    assert cold > 1.05 * warm


def test_a_call_ties_with_itself_and_beats_five_percent_more_work():
    more = torch.rand(21 << 22, device="cuda")
    less = more[: 20 << 22]
    times = device_times({"a": lambda: less + 1, "b": lambda: less + 1, "more": lambda: more + 1})
    a, b, slower = (estimate(times[name]) for name in ("a", "b", "more"))
    assert (compare(a, b), compare(a, slower)) == ("tie", "faster")


def test_ten_configurations_take_a_fraction_of_a_second():
    x = torch.rand(1 << 26, device="cuda")
    thunks = dict.fromkeys(range(10), lambda: x + 1)
    device_times(thunks, budget=0)
    began = time.perf_counter()
    times = device_times(thunks, budget=0.2)
    assert time.perf_counter() - began < 0.5
    assert max(medians(times).values()) < 1.02 * min(medians(times).values())


def test_peak_bytes_counts_temporaries_and_the_result_but_not_the_input():
    x = torch.rand(1 << 23, device="cuda")
    torch.cuda.empty_cache()
    assert peak_bytes(lambda: (x + 1) * 2) == pytest.approx(2 * x.nbytes, rel=0.05)
    assert peak_bytes(lambda: x.add_(1)) == 0
