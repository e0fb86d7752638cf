"""The timer's logic, against a simulated stream whose true times are known."""

import itertools
import random
from statistics import median
from types import SimpleNamespace

import pytest
import torch

from tritonize.measure import sampling, timer


class SimulatedGpu:
    """A host and one stream, each with a clock in microseconds. No real time passes."""

    FLUSH_US = 70
    EVENT_US = 2

    def __init__(self):
        self.host = 0.0
        self.stream = 0.0
        self.log = []

    def launch(self, name, device_us, host_us=5):
        self.host += host_us
        self.stream = max(self.stream, self.host) + device_us
        self.log.append(name)

    def thunk(self, name, device_us, host_us=5):
        return lambda: self.launch(name, device_us, host_us)

    def synchronize(self):
        self.host = max(self.host, self.stream)

    def event(self, enable_timing):
        def record(stream):
            self.launch("event", self.EVENT_US, host_us=2)
            event.at = self.stream

        event = SimpleNamespace(
            record=record,
            query=lambda: event.at <= self.host,
            elapsed_time=lambda end: (end.at - event.at) / 1000,
        )
        return event

    def before(self, name):
        """What came last before each call of `name`, events and waits aside."""
        work = [item for item in self.log if item not in ("event", "hold")]
        return [first for first, second in itertools.pairwise(work) if second == name]


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimulatedGpu()
    for module in (timer, sampling):
        monkeypatch.setattr(module, "perf_counter", lambda: gpu.host / 1e6)
    monkeypatch.setattr(timer, "hold_stream", lambda us: gpu.launch("hold", us))
    monkeypatch.setattr(timer, "_cache_flush", lambda dirty: gpu.thunk("flush", gpu.FLUSH_US))
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(torch.cuda, "synchronize", gpu.synchronize)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    return gpu


def test_device_time_leaves_out_the_launch_overhead(gpu):
    times = timer.device_times({"a": gpu.thunk("a", 3, host_us=800), "b": gpu.thunk("b", 200)})
    assert times["a"] == pytest.approx([3] * len(times["b"]))
    assert times["b"] == pytest.approx([200] * len(times["a"]))


def test_a_sample_in_which_the_host_stalled_is_taken_again(gpu):
    stalls = itertools.cycle([5, 5, 5, 5, 3000])
    samples = timer.device_times({"a": lambda: gpu.launch("a", 10, next(stalls))})["a"]
    assert max(samples) == pytest.approx(10)


def test_a_host_that_became_slower_gets_a_longer_lead(gpu):
    overheads = itertools.chain([5, 5], itertools.repeat(300))
    samples = timer.device_times({"a": lambda: gpu.launch("a", 10, next(overheads))})["a"]
    assert max(samples) == pytest.approx(10)


def test_a_call_that_waits_for_the_gpu_is_timed_once_a_sample(gpu):
    def estimate_then_item():
        gpu.launch("a", 2000, host_us=40)
        gpu.synchronize()

    samples = timer.device_times({"a": estimate_then_item})["a"]
    assert median(samples) == pytest.approx(2000, abs=5)
    assert gpu.log.count("a") < len(samples) + 20


def test_each_timed_call_follows_a_restore_and_then_a_flush(gpu):
    timer.device_times({"a": timer.Call(gpu.thunk("a", 50), gpu.thunk("restore", 500))})
    assert set(gpu.before("a")[2:]) == {"flush"}
    assert set(gpu.before("flush")[7:]) == {"restore"}


@pytest.mark.parametrize("measure", [timer.device_times, timer.wall_times])
def test_drift_hits_equal_contenders_alike(gpu, measure):
    def slowing():
        gpu.launch("a", 200 * (1 + gpu.host / 1e6))

    times = measure({"first": slowing, "second": slowing}, budget=0.5)
    assert max(times["first"]) > 1.3 * min(times["first"])
    assert median(times["first"]) == pytest.approx(median(times["second"]), rel=0.01)


def test_ten_configurations_fit_the_budget(gpu):
    times = timer.device_times({n: gpu.thunk(n, 200 + n) for n in range(10)}, budget=0.1)
    assert gpu.host < 0.11e6
    assert min(map(len, times.values())) >= 20
    assert min(times, key=lambda n: median(times[n])) == 0


def test_a_slow_call_still_gets_enough_samples_for_an_interval(gpu):
    times = timer.device_times({"a": gpu.thunk("a", 1e6)}, budget=0.1)
    assert len(times["a"]) == sampling.FEWEST_SAMPLES


def test_wall_time_is_that_of_the_slower_side(gpu):
    times = timer.wall_times({"host": gpu.thunk("a", 2, 30), "device": gpu.thunk("b", 200, 30)})
    assert median(times["host"]) == pytest.approx(30, rel=0.01)
    assert median(times["device"]) == pytest.approx(200, rel=0.01)


@pytest.mark.parametrize("stalled_call", range(4))
def test_one_stall_of_the_host_does_not_tell_equal_contenders_apart(gpu, stalled_call):
    calls = itertools.count()

    def stalling():
        gpu.launch("a", 20, host_us=900 if next(calls) == stalled_call else 10)

    times = timer.wall_times({"steady": gpu.thunk("a", 20, 10), "stalling": stalling})
    assert median(times["stalling"]) == pytest.approx(median(times["steady"]), rel=0.001)


def test_sampling_ends_when_the_intervals_are_tight_and_not_before(gpu):
    chance = random.Random(0)

    def count(spread):
        times = timer.device_times({"a": lambda: gpu.launch("a", chance.gauss(200, spread))}, 10)
        return len(times["a"])

    assert count(0.2) == 40 < count(5) < count(50) == sampling.MOST_SAMPLES


def test_nothing_to_time(gpu):
    assert timer.device_times({}) == timer.wall_times({}) == {}
