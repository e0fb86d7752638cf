"""Join what was built for each target into a manifest and its files."""

import json
from collections.abc import Sequence
from importlib import resources

from tritonize.errors import InputError
from tritonize.port.bundle.contents import Built
from tritonize.runtime.bundle.manifest import (
    FORMAT,
    KIND,
    LOADER,
    MANIFEST,
    Json,
    checksum,
    digest,
)


def assemble(builds: Sequence[Built]) -> tuple[Json, dict[str, bytes]]:
    """The manifest, and every file of the folder by its name."""
    files = {
        f"{LOADER}/{source.name}": source.read_bytes()
        for source in resources.files("tritonize.runtime.bundle").iterdir()
        if source.name.endswith(".py")
    }
    state = _state_used(builds)
    calls = [
        _call([built.calls[k] for built in builds], state) for k in range(len(builds[0].calls))
    ]
    distinct = [k for k, call in enumerate(calls) if call not in calls[:k]]
    variants = []
    for built in builds:
        if any(
            built.programs[calls.index(call)] != built.programs[k] for k, call in enumerate(calls)
        ):
            raise InputError(
                f"Two of the sizes give {built.name} the same arguments but other launches, so a "
                "call could not choose between them. Sweep only what changes the arguments."
            )
        for variant in built.variants:
            kernels = []
            for kernel, image in zip(built.kernels, variant.images, strict=True):
                stem = f"{kernel['name'][:100]}.{variant.target}.{digest(image)[:8]}"
                files[name := f"kernels/{stem}.{variant.kind}"] = image
                kernels.append(kernel | {"file": name})
            variants.append(
                {
                    "kind": variant.kind,
                    "target": variant.target,
                    "driver": variant.driver,
                    "kernels": kernels,
                    "programs": [built.programs[k] for k in distinct],
                }
            )
    manifest = {
        "kind": KIND,
        "format": FORMAT,
        "name": builds[0].name,
        "built_with": builds[0].versions,
        "parameters": builds[0].parameters,
        "state": [name.removeprefix("self.") for name in state],
        "calls": [calls[k] for k in distinct],
        "variants": variants,
        "files": {name: digest(files[name]) for name in sorted(files)},
    }
    manifest["checksum"] = checksum(manifest)
    return manifest, files | {MANIFEST: json.dumps(manifest, indent=1).encode() + b"\n"}


def _state_used(builds: Sequence[Built]) -> list[str]:
    """With tied weights, a recording cannot tell which of the names was read, so all count."""
    used = set().union(*(built.used for built in builds))
    aliases = [alias for call in builds[0].calls for alias in call["aliases"]]
    used |= {first for name, first, _ in aliases if name in used or not _is_state(name)}
    used |= {name for name, first, _ in aliases if first in used or not _is_state(first)}
    return sorted(filter(_is_state, used))


def _call(calls: Sequence[Json], state: list[str]) -> Json:
    """One shape, as all targets saw it."""
    first = calls[0]
    if any(
        (call["takes"], call["aliases"]) != (first["takes"], first["aliases"]) for call in calls
    ):
        raise InputError(
            "The example inputs or the module's weights depend on the GPU, and a bundle takes "
            "the same on all. Give the inputs with --input, or build a bundle for each --target."
        )
    if absent := [name for name in state if name not in first["takes"]]:
        raise InputError(f"The module has {absent[0]} at some sizes only. Bundle them apart.")
    takes = {name: form for name, form in first["takes"].items() if not _is_state(name)}
    takes |= {name: first["takes"][name] for name in state}
    return {
        "takes": takes,
        "aliases": [alias for alias in first["aliases"] if alias[0] in takes],
        "settings": {name: text for call in calls for name, text in call["settings"].items()},
        "autocast": next((call["autocast"] for call in calls if call["autocast"]), None),
    }


def _is_state(name: str) -> bool:
    return name.startswith("self.")
