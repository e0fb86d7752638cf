"""Decide whether the Triton file is worth using, and say why in one sentence."""

from dataclasses import dataclass

from tritonize.measure.estimate import Outcome, compare
from tritonize.records.timing import Contender, Estimate, Recommendation

_HOST_BOUND = 1.1
"""Wall time over device time, beyond which the device time is not what the caller waits for."""
_AT_MEMORY_LIMIT = 0.9


@dataclass(frozen=True)
class _Match:
    """The Triton file against one rival, on one clock."""

    ours: Estimate
    theirs: Estimate

    @property
    def outcome(self) -> Outcome:
        return compare(self.ours, self.theirs)

    @property
    def factor(self) -> str:
        least, most = sorted([self.ours.median, self.theirs.median])
        return f"{most / least:.{2 if most < 10 * least else 0}f}x"


def recommend(
    eager: Contender, compiled: Contender, triton: Contender
) -> tuple[Recommendation, str]:
    """The file is worth using only if it beats eager. torch.compile changes the reason alone."""
    if triton.gap:
        return "keep-pytorch", f"The Triton file was not timed ({triton.gap})."
    clause = _about_compiled(compiled, triton)
    if eager.gap:
        return "use", f"The Triton file runs where eager PyTorch does not ({eager.gap}){clause}."

    device, wall = _matches(triton, eager)
    match = wall or device
    reason = {
        "faster": f"The Triton file is {match.factor} as fast as eager PyTorch",
        "tie": "Eager PyTorch is as fast as the Triton file",
        "slower": f"Eager PyTorch is {match.factor} as fast as the Triton file",
    }[match.outcome]
    if wall:
        reason += " in wall time a call, which launch overhead bounds at this size"
        if device.outcome not in ("tie", wall.outcome):
            winner = "the file" if device.outcome == "faster" else "eager"
            reason += f" (on the device alone {winner} is {device.factor} as fast)"
    elif match.outcome != "faster" and (eager.share_of_copy or 0) >= _AT_MEMORY_LIMIT:
        reason += " and already runs at the memory limit"
    return "use" if match.outcome == "faster" else "keep-pytorch", f"{reason}{clause}."


def _about_compiled(compiled: Contender, triton: Contender) -> str:
    if compiled.gap:
        return "; torch.compile was not timed"
    device, wall = _matches(triton, compiled)
    match, clock = wall or device, " in wall time" if wall else ""
    clause = {
        "faster": f"; the file is {match.factor} as fast as torch.compile{clock}",
        "tie": f"; torch.compile is as fast as the file{clock}",
        "slower": f"; torch.compile is {match.factor} as fast as the file{clock}",
    }[match.outcome]
    if wall and wall.outcome == "faster" and device.outcome != "faster":
        # Inside a larger compiled model, torch.compile's overhead is paid once, not for this call.
        factor = f"{device.factor} " if device.outcome == "slower" else ""
        clause += f", but torch.compile is {factor}as fast on the device"
    return clause


def _matches(triton: Contender, rival: Contender) -> tuple[_Match, _Match | None]:
    """The match in device time, and that in wall time if the host holds either of the two back."""
    assert triton.device_us and triton.wall_us and rival.device_us and rival.wall_us
    host_bound = (
        triton.wall_us.median > _HOST_BOUND * triton.device_us.median
        or rival.wall_us.median > _HOST_BOUND * rival.device_us.median
    )
    wall = _Match(triton.wall_us, rival.wall_us) if host_bound else None
    return _Match(triton.device_us, rival.device_us), wall
