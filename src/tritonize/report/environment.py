"""The result of `env`, on one screen."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from tritonize.records.environment import Environment, Finding, Tool
from tritonize.report.columns import Hanging

_STATES = {"ok": ("ok", "green"), "gap": ("gap", "bold red"), "skipped": ("-", "dim")}
_VERSIONS = {
    "tritonize": "tritonize",
    "python": "Python",
    "torch": "torch",
    "triton": "Triton",
    "cuda_runtime": "CUDA runtime",
    "hip_runtime": "HIP runtime",
    "driver": "driver",
}


def environment_report(record: Environment) -> Iterator[RenderableType]:
    versions = record.versions
    known = [f"{label} {versions[key]}" for key, label in _VERSIONS.items() if versions.get(key)]
    yield Text(f"{', '.join(known)}, on {versions['system']}")
    for index, gpu in enumerate(record.gpus):
        memory = f", {gpu.memory_bytes / 2**30:.0f} GiB" if gpu.memory_bytes else ""
        yield Text(f"GPU {index}: {gpu.name}, {gpu.architecture}{memory}")

    extras = [extra.model_copy(update={"name": f"extra {extra.name}"}) for extra in record.extras]
    findings = [*record.checks, *record.tools, *extras]
    width = max((len(finding.name) for finding in findings), default=0)
    for group in (record.checks, record.tools, extras):
        yield ""
        for finding in group:
            state, style = _STATES[finding.state]
            label = Text.assemble(f"{finding.name:{width}}  ", (f"{state:3}", style), "  ")
            yield Hanging(label, Text(_detail(finding)))

    gaps = [found for found in findings if found.state == "gap"]
    yield from ("", Text("What to do" if gaps else "Nothing is missing.", "bold"))
    yield from (Text(f"- {gap.name}: {gap.advice}") for gap in gaps)


def _detail(finding: Finding) -> str:
    version = finding.version if isinstance(finding, Tool) else None
    return f"{version}, {finding.detail}" if version else finding.detail
