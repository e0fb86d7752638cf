"""What to ask Nsight Compute for. A metric that a GPU lacks comes back as `n/a`."""

from collections.abc import Iterable

from tritonize.doctor.kernels.rules import RULES

_ALWAYS = ("SpeedOfLight", "LaunchStats")
_INSTRUCTIONS = ("fadd", "fmul", "ffma", "dadd", "dmul", "dfma", "hadd", "hmul", "hfma")
_TENSOR_TYPES = ("fp16", "bf16_dst_fp32", "tf32_dst_fp32", "fp8", "fp64", "int8")
_FOR_CHARTS = (
    "l1tex__t_bytes.sum",
    "sm__cycles_elapsed.avg.per_second",
    *(f"sm__sass_thread_inst_executed_op_{kind}fma_pred_on.sum.peak_sustained" for kind in "fdh"),
    *(f"smsp__sass_thread_inst_executed_op_{op}_pred_on.sum" for op in _INSTRUCTIONS),
    *(f"sm__ops_path_tensor_src_{kind}.sum" for kind in _TENSOR_TYPES),
)


def _arguments(names: Iterable[str]) -> tuple[str, ...]:
    unique = dict.fromkeys([*_ALWAYS, *names])
    metrics = ",".join(name for name in unique if "_" in name)
    sections = (word for name in unique if "_" not in name for word in ("--section", name))
    return *sections, *(("--metrics", metrics) if metrics else ())


NCU_ARGUMENTS = _arguments([*(name for rule in RULES for name in rule.needs), *_FOR_CHARTS])
"""Sections and metrics only: enough for every rule, the roofline and the traffic of each level."""


def collecting_command(rules: Iterable[str]) -> str:
    """One rule's metrics are worth spelling out. For several, ncu's own name for all is shorter."""
    wanted = set(rules)
    needs = [name for rule in RULES if rule.id in wanted for name in rule.needs]
    arguments = " ".join(_arguments(needs)) if len(wanted) == 1 else "--set full"
    return f"ncu {arguments} --csv --page raw --log-file profile.csv COMMAND"
