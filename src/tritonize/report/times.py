"""The table of contenders, the same for `optimize` and `bench`."""

from tritonize.measure.estimate import compare
from tritonize.records.figures import byte_size, percent
from tritonize.records.timing import Estimate
from tritonize.report.columns import Columns
from tritonize.report.wording import factor, microseconds


def times_table(clock: str = "device us", share: str = "of bound") -> Columns:
    return Columns("", [clock, "95%", "vs eager", share, "wall us", "memory", "compile"])


def time_cells(
    device: Estimate,
    against: str,
    share: float | None,
    wall: Estimate,
    peak_bytes: int | None,
    compile_seconds: float | None,
) -> list[str]:
    spread = max(device.high - device.median, device.median - device.low) / device.median
    return [
        microseconds(device.median),
        f"+-{spread:.1%}",
        against,
        percent(share),
        microseconds(wall.median),
        byte_size(peak_bytes or 0),
        f"{compile_seconds or 0:.1f} s",
    ]


def versus(ours: Estimate | None, eager: Estimate | None) -> str:
    if ours is None or eager is None:
        return "-"
    return "tie" if compare(ours, eager) == "tie" else factor(eager.median / ours.median)
