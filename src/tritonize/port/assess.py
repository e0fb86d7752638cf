"""Judge the launches of one target: what fits, what an autotuner would skip, what would mend it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tritonize.compat.triton_capture import constexpr_names
from tritonize.launches.capture import Captured
from tritonize.port import nearest
from tritonize.port.building import Builder, Built
from tritonize.port.flags import flags_of
from tritonize.port.occupancy import occupancy_of
from tritonize.port.recording import Phase
from tritonize.records.porting import Nearest, PortedKernel, Setting
from tritonize.targets import Target


def assess(
    launches: Sequence[tuple[str, Phase, Captured]], builder: Builder, search: bool
) -> list[PortedKernel]:
    """Each launch comes with its case and phase. Launches that share a binary are told once."""
    built = builder.build([captured for _, _, captured in launches])
    launched = {id(each.launch.kernel) for *_, each in launches if not each.call.warmup}
    kernels, tunings = [], itertools.count()
    for case, phase, choices in _distinct(launches, built):
        if all(_is_measured_only(choice, launched) for choice in choices):
            continue
        is_tuned = choices[0].captured.origin.tuning is not None
        place = {"case": case, "phase": phase, "tuning": next(tunings) if is_tuned else None}
        has_fit = any(not choice.misfits for choice in choices)
        failing = [c for c in choices if c.misfits and not (has_fit and c.passed_over)]
        # One configuration that fits is all that an autotuner needs.
        closest = min(filter(nearest.can_search, failing), key=nearest.excess, default=None)
        for choice in choices:
            outcome: dict[str, Any] = {"skipped": bool(choice.misfits) and choice not in failing}
            if search and choice is closest:
                found, outcome["searched"] = nearest.search(choice, builder)
                outcome["nearest"] = found and _nearest(found, builder.target)
            kernels.append(described(choice, builder.target).model_copy(update=place | outcome))
    return kernels


def _is_measured_only(built: Built, launched: set[int]) -> bool:
    """A launcher warms a kernel up, finds it too large, and launches it with other settings."""
    is_too_large = built.binary is not None and built.passed_over
    return (
        is_too_large and built.captured.call.warmup and id(built.captured.launch.kernel) in launched
    )


def _distinct(
    launches: Sequence[tuple[str, Phase, Captured]], built: list[Built]
) -> Iterator[tuple[str, Phase, list[Built]]]:
    """Each launch with its configurations, which are one unless it is autotuned."""
    groups: dict[object, tuple[str, Phase, list[Built]]] = {}
    for (case, phase, captured), each in zip(launches, built, strict=True):
        tuning = captured.origin.tuning
        groups.setdefault(each if tuning is None else tuning, (case, phase, []))[2].append(each)
    seen = set()
    # A launch at import comes last, so that the example's own stands for both.
    for case, phase, choices in sorted(groups.values(), key=lambda group: group[1] == "import"):
        key = (case, *((choice.digest, len(choice.misfits)) for choice in choices))
        if key not in seen:
            seen.add(key)
            yield case, phase, choices


def described(built: Built, target: Target) -> PortedKernel:
    launch, binary = built.captured.launch, built.binary
    constants = constexpr_names(launch.kernel)
    tensors = [x for x in launch.arguments.values() if hasattr(x, "data_ptr")]
    measured: dict[str, Any] = {}
    if binary is not None:
        occupancy = occupancy_of(binary, target)
        measured = binary.model_dump(include=set(PortedKernel.model_fields)) | {
            "occupancy": occupancy.share,
            "blocks_per_sm": occupancy.blocks,
            "limiters": occupancy.limiters,
            "flags": flags_of(binary, target),
        }
    return PortedKernel(
        name=launch.name,
        fits=not built.misfits,
        config=_config(built),
        arguments={
            name: value
            for name, value in launch.arguments.items()
            if type(value) is int and name not in constants
        },
        dtypes=list(dict.fromkeys(str(x.dtype).removeprefix("torch.") for x in tensors)),
        grid=launch.grid,
        misfits=built.misfits,
        **measured,
    )


def _config(built: Built) -> dict[str, Setting]:
    launch = built.captured.launch
    constants = {name: launch.arguments[name] for name in constexpr_names(launch.kernel)}
    options = built.options | launch.options
    if options.get("num_ctas") == 1:  # Every triton.Config says so.
        del options["num_ctas"]
    settings = constants | {name: options[name] for name in options if name not in constants}
    return {name: _plain(value) for name, value in settings.items()}


def _plain(value: Any) -> Setting:
    if type(value).__name__ == "constexpr":
        value = value.value
    if value is None or type(value) in (bool, int, float, str):
        return value
    return getattr(value, "__name__", None) or str(value)


def _nearest(found: nearest.Found, target: Target) -> Nearest:
    kernel = described(found.built, target)
    return Nearest(
        changes=dict(found.changes),
        grid=None if found.grid_is_stale else kernel.grid,
        **kernel.model_dump(include=set(Nearest.model_fields) - {"grid"}),
    )
