"""Turn a recording and its compiled kernels into the steps that the loader replays."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tritonize.compat import triton_binaries
from tritonize.compat.triton_compiled import stages_of
from tritonize.errors import InputError
from tritonize.launches.record import Launch
from tritonize.port.bundle.ptx import parameter_sizes
from tritonize.port.bundle.recording import Recording
from tritonize.port.bundle.writes import written_parameters
from tritonize.runtime.bundle.manifest import Json

_NULL = bytes(8).hex()


def program(recording: Recording, kernels: Sequence[tuple[int, Any]]) -> Json:
    """`kernels` has, for each launch, its kernel's place in the manifest and the kernel itself."""
    steps: list[Json] = []
    written = set(recording.changed)
    launches = zip(recording.launches, kernels, strict=True)
    for step in recording.steps:
        if step["op"] != "launch":
            steps.append(step)
            continue
        launch, (index, compiled) = next(launches)
        try:
            parameters = _parameters(launch, compiled, recording, steps)
        except NotImplementedError as error:
            raise InputError(f"{launch.name} {error}, which a bundle cannot hold.") from None
        ir = stages_of(compiled).source_ir
        written |= {parameters[k].get("buffer", "") for k in written_parameters(ir)}
        steps.append(
            {"op": "launch", "kernel": index, "grid": step["grid"], "parameters": parameters}
        )
    # A dependent launch may start while the kernel before it still reads a released buffer.
    if not any(triton_binaries.launch_needs(compiled)["dependent"] for _, compiled in kernels):
        steps = list(_with_releases(steps, recording.returns))
    given = [name for name in recording.buffers.given if name in written]
    return {"steps": steps, "returns": recording.returns, "written": given}


def buffers_in(value: Any) -> set[str]:
    """The buffers that a part of a program names."""
    if isinstance(value, dict):
        return {value["buffer"]} if "buffer" in value else buffers_in(list(value.values()))
    return set().union(*map(buffers_in, value)) if isinstance(value, list) else set()


def _parameters(launch: Launch, compiled: Any, recording: Recording, steps: list[Json]) -> list:
    """Adds to `steps` the allocation of scratch memory, where the kernel needs some."""
    parameters = triton_binaries.parameters(compiled, launch.arguments)
    declared = parameter_sizes(stages_of(compiled).assembly)
    if [*(each.size for each in parameters), 8, 8] != declared:
        raise NotImplementedError("has parameters that this Triton lays out in an unknown way")
    forms: list[Json] = []
    for parameter in parameters:
        form: Json = {"name": parameter.name}
        if parameter.constant is None:
            view = recording.buffers.view(parameter.tensor, parameter.name)
            form |= {"buffer": view["buffer"], "offset": view["offset"]}
        else:
            form["bytes"] = parameter.constant.hex()
        forms.append(form | ({"tensor_map": parameter.tensor_map} if parameter.tensor_map else {}))
    scratch: Json = {"bytes": _NULL}
    if size := triton_binaries.scratch_bytes(compiled) * int(math.prod(launch.grid)):
        scratch = {"buffer": f"scratch {len(steps)}", "offset": 0}
        layout = {"dtype": "uint8", "shape": [size], "strides": [1]}
        steps.append({"op": "allocate", "buffer": scratch["buffer"], **layout})
    hidden = [{"name": "(global scratch)", **scratch}, {"name": "(profiling)", "bytes": _NULL}]
    return forms + hidden


def _with_releases(steps: list[Json], returns: Json) -> Iterator[Json]:
    """Let go of each temporary before the next allocation, which may then take its memory."""
    last_use = {name: k for k, step in enumerate([*steps, returns]) for name in buffers_in(step)}
    held: list[str] = []
    for k, step in enumerate(steps):
        if step["op"] == "allocate":
            yield from ({"op": "release", "buffer": name} for name in held if last_use[name] < k)
            held = [*(name for name in held if last_use[name] >= k), step["buffer"]]
        yield step
