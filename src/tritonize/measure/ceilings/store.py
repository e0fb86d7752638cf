"""Keep ceilings on disk, in such a way that a disturbed measurement does not last.

A disturbance only ever makes a device look slower. So an entry holds the last few measurements,
and each figure is the best among them.
"""

import contextlib
import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from pydantic import model_validator

from tritonize.cache import cache_folder, write_whole
from tritonize.records.roofline import Ceilings, ThreadScaling
from tritonize.records.timing import Record

_METHOD = 1
"""Raise this when the probes change, so that older figures are not mixed with theirs."""
_KEPT = 3
_AGREEMENT = 0.85
_UNCONFIRMED_SECONDS = 15 * 60  # a second look at once would meet the same disturbance
_CONFIRMED_SECONDS = 7 * 24 * 3600


class _Entry(Record):
    identity: dict[str, str]
    measured_at: float
    measurements: list[Ceilings]

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if len({tuple(_rates(item)) for item in self.measurements}) != 1:
            raise ValueError("no measurements, or unlike ones")
        for item in self.measurements:
            figures = [*_rates(item).values(), item.launch_us]
            if not all(0 < figure < math.inf for figure in figures):
                raise ValueError("an impossible figure")
            if not item.memory or item.memory[-1].bytes is not None:
                raise ValueError("no main memory")
        return self

    @property
    def is_due(self) -> bool:
        """Figures are confirmed once two measurements have come near each of the best."""
        rates = [_rates(item) for item in self.measurements]
        ranked = [sorted(item[name] for item in rates) for name in rates[0]]
        confirmed = len(rates) > 1 and all(row[-2] >= _AGREEMENT * row[-1] for row in ranked)
        life = _CONFIRMED_SECONDS if confirmed else _UNCONFIRMED_SECONDS
        return abs(time.time() - self.measured_at) > life


def remembered(
    identity: Mapping[str, object], measure: Callable[[], Ceilings], refresh: bool = False
) -> Ceilings:
    key = {name: str(value) for name, value in identity.items()} | {"method": str(_METHOD)}
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    path = cache_folder("ceilings") / f"{digest[:16]}.json"
    entry = None if refresh else _read(path)
    if entry and not entry.is_due:
        return _best(entry.measurements)

    new = measure()
    entry = None if refresh else _read(path)  # another process may have written meanwhile
    earlier = entry.measurements if entry else []
    kept = [*(item for item in earlier if list(_rates(item)) == list(_rates(new))), new][-_KEPT:]
    _write(path, _Entry(identity=key, measured_at=time.time(), measurements=kept))
    return _best(kept)


def _rates(ceilings: Ceilings) -> dict[str, float]:
    return {
        **{level.name: level.gb_per_s for level in ceilings.memory},
        **ceilings.flops_per_s,
        **{f"copy on {row.threads}": row.gb_per_s for row in ceilings.scaling},
        **{f"fp32 on {row.threads}": row.flops_per_s for row in ceilings.scaling},
    }


def _best(measurements: Sequence[Ceilings]) -> Ceilings:
    newest = measurements[-1]
    best = {name: max(_rates(item)[name] for item in measurements) for name in _rates(newest)}
    return Ceilings(
        memory=[level.model_copy(update={"gb_per_s": best[level.name]}) for level in newest.memory],
        flops_per_s={unit: best[unit] for unit in newest.flops_per_s},
        launch_us=min(item.launch_us for item in measurements),
        scaling=[
            ThreadScaling(
                threads=row.threads,
                gb_per_s=best[f"copy on {row.threads}"],
                flops_per_s=best[f"fp32 on {row.threads}"],
            )
            for row in newest.scaling
        ],
    )


def _read(path: Path) -> _Entry | None:
    try:
        return _Entry.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        return None


def _write(path: Path, entry: _Entry) -> None:
    with contextlib.suppress(OSError):
        write_whole(path, entry.model_dump_json(indent=1))
