"""Compare a random candidate with a random reference, by the distributions of statistics.

Each call gives one value of each statistic. Calls are independent, so the two-sample
Kolmogorov-Smirnov test holds its level whatever the distribution, and however the elements of
one result depend on each other.
"""

import math
from collections.abc import Callable

import torch

FALSE_ALARM = 1e-9
"""For one test. A check makes about a thousand."""
_KEPT = 8192

Samples = torch.Tensor
"""A row for each call."""


def thinned(tensor: torch.Tensor) -> torch.Tensor:
    """The first and last elements: whole blocks, and the partial one."""
    flat = tensor.reshape(-1)
    return (
        (flat if len(flat) <= 2 * _KEPT else torch.cat([flat[:_KEPT], flat[-_KEPT:]])).cpu().clone()
    )


def disagreement(actual: Samples, expected: Samples, allowed: float = 0) -> str | None:
    """How the candidate's distribution differs from the reference's, if it surely does.

    `allowed` is a relative error of each value, where that exceeds the dtype's own.
    """
    if not actual.shape[1]:
        return None
    # The calls that set the scale take no part in the test, which keeps the rest exchangeable.
    calibration, rest = expected[: len(expected) // 5], expected[len(expected) // 5 :]
    describe = _statistics(_finite(calibration))
    ours, theirs = describe(actual.double()), describe(rest.double())
    slack = _rounding(describe, calibration, allowed)
    for name in ours:
        for sign, word in ((1, "higher"), (-1, "lower")):
            p = _chance_of_being_higher(sign * ours[name] - slack[name], sign * theirs[name])
            if p < FALSE_ALARM:
                return (
                    f"{name} is {word} than the reference's over {len(actual)} calls: typically "
                    f"{ours[name].median():.4g} against {theirs[name].median():.4g} (p = {p:.0e})"
                )
    return None


def dependence(
    actual: dict[str, Samples], expected: dict[str, Samples], one: str, other: str, allowed: float
) -> str | None:
    """As `disagreement`, for how two results of one call go together."""
    if actual[one].shape != actual[other].shape or not actual[one].shape[1]:
        return None

    def products(samples: dict[str, Samples]) -> Samples:
        pair = [_finite(samples[name]) for name in (one, other)]
        first, second = (x - x.mean(1, keepdim=True) if x.shape[1] > 1 else x for x in pair)
        return (
            (first * second)
            .mean(1, keepdim=True)
            .to(torch.promote_types(actual[one].dtype, torch.bfloat16))
        )

    how = disagreement(products(actual), products(expected), allowed)
    return how and f"of their covariance, {how}"


def _finite(samples: Samples) -> Samples:
    return samples.double().nan_to_num(0, 0, 0)


def _statistics(calibration: Samples) -> Callable[[Samples], dict[str, torch.Tensor]]:
    mean, variance = calibration.mean(0), calibration.var(0)
    floor = 0.01 * variance.mean() + 1e-12 * mean.square().mean() + 1e-300
    scale = (variance + floor).sqrt()

    def describe(samples: Samples) -> dict[str, torch.Tensor]:
        values = _finite(samples)
        unclipped = (values - mean) / scale
        z = unclipped.clamp(-8, 8)
        pairs = len(z) // 2
        one, other = z[:pairs], z[pairs : 2 * pairs]
        found = {
            "its share of NaN and infinities": 1 - samples.isfinite().double().mean(1),
            "its mean": values.mean(1),
            "its spread": z.square().mean(1),
            "the difference between two calls": (one - other).abs().mean(1),
        }
        if z.shape[1] > 1:
            found |= {
                "its bias, in standard deviations": z.mean(1),
                "its bias in the last elements": z[:, -16:].mean(1),
                "its skew": (z * z * z).mean(1),
                "the weight of its tails": z.square().square().mean(1)
                / (z.square().mean(1).square() + 0.01),
                "its largest deviation": unclipped.abs().amax(1),
                "its scale, beside the expected value": (z * mean.sign()).mean(1),
                "its share of zeros": (samples == 0).double().mean(1)
                if z.shape[1] > 64
                else z[:, 0] * 0,
                "the likeness of one part of it to another (repeats between blocks)": _echo(z),
            }
        return found

    return describe


def _echo(z: Samples) -> torch.Tensor:
    """The strongest correlation of each row with a shifted copy of itself."""
    count = z.shape[1]
    centred = (z - z.mean(1, keepdim=True)).float()
    padded = 2 << (count - 1).bit_length()
    products = torch.fft.irfft(torch.fft.rfft(centred, padded).abs().square(), padded)
    return products[:, 1:count].abs().amax(1).double() / count


def _rounding(
    describe: Callable[[Samples], dict[str, torch.Tensor]], calibration: Samples, allowed: float
) -> dict[str, float]:
    """How far rounding alone moves each statistic. The test allows that much."""
    samples = _finite(calibration[:8])
    plain = describe(samples)
    is_float = calibration.is_floating_point()
    size = max(torch.finfo(calibration.dtype).eps, 2e-5, allowed) if is_float else 0
    typical = samples.square().mean().sqrt() * (samples != 0)
    signs = torch.randint(2, samples.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    moved = [describe(samples + size * shift) for shift in (samples, typical, signs * typical)]
    slack = {
        name: 1e-9 + max((other[name] - values).abs().max().item() for other in moved)
        for name, values in plain.items()
    }
    slack["its share of zeros"] = size  # Coarse types round small values to zero.
    return slack


def _chance_of_being_higher(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    both = torch.cat([ours, theirs])
    below = [torch.searchsorted(x.sort().values, both, right=True) / len(x) for x in (theirs, ours)]
    gap = (below[0] - below[1]).max().item()
    if not len(ours) or math.exp(-2 * gap**2 * len(ours) * len(theirs) / len(both)) > 1e-3:
        return 1.0
    import scipy.stats  # It takes a second to import, and a right candidate rarely gets here.

    return scipy.stats.ks_2samp(ours.numpy(), theirs.numpy(), alternative="less").pvalue
