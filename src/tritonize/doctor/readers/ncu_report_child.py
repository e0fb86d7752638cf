"""Run as a program: REPORT OUT METRIC,METRIC,... writes those metrics of each result as JSON.

NVIDIA's reader is native code, which a damaged file may crash. This imports nothing of tritonize.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import Any

_TENSOR_OPS = re.compile(r"sm__ops_path_tensor_src_\w+\.sum")
# By rule, a metric that is counted for each instruction.
_BLAME = {
    "uncoalesced": "derived__memory_l2_theoretical_sectors_global_excessive",
    "bank-conflicts": "derived__memory_l1_wavefronts_shared_excessive",
    "spills": "memory_l2_theoretical_sectors_local",
    "memory-latency": "smsp__pcsamp_warps_issue_stalled_long_scoreboard",
}


def _number(action: Any, name: str) -> float | None:
    metric = action.metric_by_name(name)
    value = None if metric is None else metric.value()
    return value if isinstance(value, int | float) else None


def _worst_line(action: Any, name: str) -> str | None:
    """Known where the kernel was compiled with line numbers, as Triton's are."""
    metric = action.metric_by_name(name)
    if metric is None or not metric.has_correlation_ids():
        return None
    addresses, lines = metric.correlation_ids(), Counter[str]()
    for place in range(metric.num_instances()):
        amount = metric.as_uint64(place)
        if amount and (source := action.source_info(addresses.as_uint64(place))):
            # Folders may name a person. This kind of path parts at either slash.
            lines[f"{PureWindowsPath(source.file_name()).name}:{source.line()}"] += amount
    return lines.most_common(1)[0][0] if lines else None


def _result(action: Any, known: set[str]) -> dict[str, Any]:
    names = [n for n in action.metric_names() if n in known or _TENSOR_OPS.fullmatch(n)]
    major, minor = (
        _number(action, f"device__attribute_compute_capability_{part}")
        for part in ("major", "minor")
    )
    return {
        # Without its casts, the name is as ncu prints it.
        "name": re.sub(r"\((?:unsigned )?(?:int|bool|long)\)(?=-?\d)", "", _name(action)),
        "arch": f"sm_{major}{minor}" if major else None,
        "flat": all(_number(action, f"launch__block_dim_{axis}") in (1, None) for axis in "yz"),
        "metrics": {
            name: (value, action.metric_by_name(name).unit() or "")
            for name in names
            if (value := _number(action, name)) is not None
        },
        "sites": {rule: at for rule, name in _BLAME.items() if (at := _worst_line(action, name))},
    }


def _name(action: Any) -> str:
    name = action.name(action.NameBase_DEMANGLED) or action.name()
    if not name:
        raise SystemExit("A result has no name.")
    return str(name)


def main(report: str, out: str, known: str) -> None:
    import ncu_report

    context, wanted = ncu_report.load_report(report), set(known.split(","))
    ranges = [context.range_by_idx(place) for place in range(context.num_ranges())]
    actions = (one.action_by_idx(place) for one in ranges for place in range(one.num_actions()))
    Path(out).write_text(json.dumps([_result(action, wanted) for action in actions]))


if __name__ == "__main__":
    main(*sys.argv[1:])
