"""The compiler's files for one problem, and what became of each. Nothing here imports torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tritonize.errors import InputError
from tritonize.records.generated import Generated
from tritonize.records.optimization import Fate, Rival, TunedKernel
from tritonize.records.timing import ROUTE_TIE
from tritonize.records.verdict import Verdict

ROUTES = ("triton", "vendor")

_VENDOR_OP = re.compile(
    r"aten::_?(\w*convolution\w*|conv(_transpose)?\dd|(add|badd)?b?mm|(add)?mv|v?dot|inner|"
    r"matmul|(bi)?linear|einsum|tensordot|scaled_dot_product_attention|"
    r"linalg_(matmul|multi_dot|vecdot))_?"
)


@dataclass(eq=False)
class Entrant:
    generated: Generated
    left_out: str = ""
    """The flag that keeps it out of the race."""
    error: str = ""
    """Why it dropped out."""
    default_us: float | None = None
    final_us: float | None = None
    tuned: list[TunedKernel] | None = None
    """None until tuning has been tried."""
    verdict: Verdict | None = None

    @property
    def time(self) -> float:
        return self.final_us or self.default_us or float("inf")


def require_route(route: str | None, ours: bool) -> None:
    if route is not None and route not in ROUTES:
        raise InputError(f"--route takes triton or vendor, not {route!r}. Leave it out to measure.")
    if route and not ours:
        raise InputError("--route is about the compiler's file. Add --generator compiler.")


def entrants_of(files: Sequence[Generated], route: str | None) -> list[Entrant]:
    """A route keeps those with the fewest, or the most, of the vendor's products."""
    if route is None:
        return [Entrant(file) for file in files]
    counts = [sum(bool(_VENDOR_OP.fullmatch(op)) for op in file.torch_ops) for file in files]
    wanted = min(counts) if route == "triton" else max(counts)
    return [
        Entrant(file, left_out=f"--route {route}" * (count != wanted))
        for file, count in zip(files, counts, strict=True)
    ]


def in_order(entrants: Sequence[Entrant]) -> list[Entrant]:
    """Fastest first, and in a tie the earlier. If none ran, the checker is to say why not."""
    waiting = [entrant for entrant in entrants if not entrant.error] or list(entrants)
    order = []
    while waiting:
        best = min(entrant.time for entrant in waiting)
        order.append(next(entrant for entrant in waiting if entrant.time <= ROUTE_TIE * best))
        waiting.remove(order[-1])
    return order


def rivals_of(entrants: Sequence[Entrant], unmeasured: str) -> list[Rival]:
    """For the record. `unmeasured` says why a file that is fit to run may have no time."""

    def fate(entrant: Entrant) -> tuple[Fate, str]:
        if (verdict := entrant.verdict) is not None:
            if verdict.verdict == "correct":
                return "chosen", ""
            return verdict.verdict, "".join(f"{x.check}: {x.detail}" for x in verdict.failures[:1])
        if entrant.left_out:
            return "left-out", entrant.left_out
        if entrant.error:
            return "failed", entrant.error
        return ("slower", "") if entrant.default_us else ("unmeasured", unmeasured)

    def rival(entrant: Entrant) -> Rival:
        what, detail = fate(entrant)
        return Rival(
            route=entrant.generated.route,
            torch_ops=entrant.generated.torch_ops,
            fate=what,
            detail=detail,
            default_us=entrant.default_us,
            final_us=entrant.final_us,
        )

    return [rival(entrant) for entrant in entrants] if len(entrants) > 1 else []
