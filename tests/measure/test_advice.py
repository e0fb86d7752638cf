import numpy
import pytest

from tritonize.measure.advice import recommend
from tritonize.measure.estimate import compare, estimate
from tritonize.records.timing import Contender, Estimate


def around(median, spread=0.001):
    return Estimate(median=median, low=median * (1 - spread), high=median * (1 + spread), count=99)


def timed(device, wall=None, share=0.5):
    return Contender(
        name="any", device_us=around(device), wall_us=around(wall or device), share_of_copy=share
    )


def noisy(rng, centre, count=100):
    """Timings have a hard floor and a long tail."""
    return list(centre * (1 + 0.02 * rng.exponential(size=count)))


def test_an_outlier_moves_neither_the_median_nor_its_interval():
    result = estimate([100.0, 101.0, 99.0] * 10 + [1e6])
    assert (result.median, result.count) == (100, 31)
    assert 99 <= result.low <= result.high <= 101


def test_the_interval_covers_the_true_median_about_19_times_in_20():
    rng = numpy.random.default_rng(1)
    truth = 200 * (1 + 0.02 * numpy.log(2))
    results = [estimate(noisy(rng, 200, count=40)) for _ in range(200)]
    assert 180 <= sum(result.low <= truth <= result.high for result in results) <= 198


def test_equal_calls_tie_and_three_percent_is_found():
    rng = numpy.random.default_rng(2)
    for _ in range(20):
        base, same, slower = (estimate(noisy(rng, centre)) for centre in (200, 200, 206))
        assert compare(base, same) == "tie"
        assert (compare(base, slower), compare(slower, base)) == ("faster", "slower")


def test_a_small_difference_or_one_inside_the_noise_is_a_tie():
    assert compare(around(100), around(101.9)) == "tie"
    assert compare(around(100, spread=0.1), around(115, spread=0.1)) == "tie"


GAP = Contender(name="any", gap="out of device memory")
CASES = {
    "wins": (
        (timed(1200), timed(250), timed(200)),
        "use",
        "The file is 6.00x as fast as eager. The file is 1.25x as fast as torch.compile.",
    ),
    "torch.compile wins": (
        (timed(4000), timed(160), timed(200)),
        "use",
        "The file is 20x as fast as eager. torch.compile is 1.25x as fast as the file.",
    ),
    "all at the memory limit": (
        (timed(184, share=0.97), timed(183), timed(182)),
        "keep-pytorch",
        "Keep PyTorch: eager is as fast as the file, and already runs at the memory limit."
        " torch.compile is as fast as the file.",
    ),
    "loses": (
        (timed(100), GAP, timed(150)),
        "keep-pytorch",
        "Keep PyTorch: eager is 1.50x as fast as the file. torch.compile was not timed.",
    ),
    "a faster kernel behind a slower launch": (
        (timed(6, wall=9), timed(5, wall=36), timed(5, wall=18)),
        "keep-pytorch",
        "Keep PyTorch: eager is 2.00x as fast as the file in wall time (on the device, the"
        " file is 1.20x as fast). The file is 2.00x as fast as torch.compile in wall time (on the"
        " device, they tie). At this size, launching takes longer than the GPU's work.",
    ),
    "fewer launches": (
        (timed(20, wall=60), GAP, timed(20, wall=20)),
        "use",
        "The file is 3.00x as fast as eager in wall time (on the device, they tie)."
        " torch.compile was not timed. At this size, launching takes longer than the GPU's work.",
    ),
    "only the file fits": (
        (GAP, GAP, timed(200)),
        "use",
        "The file runs where eager does not (out of device memory). torch.compile was not timed.",
    ),
    "the file does not fit": (
        (timed(200), timed(200), GAP),
        "keep-pytorch",
        "Keep PyTorch: the file was not timed (out of device memory).",
    ),
}


@pytest.mark.parametrize(("contenders", "verdict", "reason"), CASES.values(), ids=CASES)
def test_recommendation(contenders, verdict, reason):
    assert recommend(*contenders) == (verdict, reason)
