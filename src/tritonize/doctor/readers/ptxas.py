"""What `ptxas -v` says, alone or inside a build's log."""

import re

from tritonize.doctor.kernels.names import demangled
from tritonize.doctor.kernels.record import Kernel
from tritonize.doctor.profile import Profile
from tritonize.doctor.readers.opening import Opened

_SIGN = re.compile(r"ptxas\s+(info|warning)\s*:")
_ENTRY = re.compile(r"Compiling entry function '([^']+)' for '(\w+)'")
_PROPERTIES = re.compile(r"Function properties for '?([^\s']+)")
_SPILLS = r"(\d{1,12}) bytes spill stores,\s+(\d{1,12}) bytes spill loads"
_FRAME = re.compile(rf"\b(\d{{1,12}}) bytes stack frame,\s+{_SPILLS}")
_USED = re.compile(r"Used (\d{1,4}) registers")
_SHARED = re.compile(r"\b(\d{1,12}) bytes smem")
_STACK = re.compile(r"\b(\d{1,12}) bytes cumulative stack size")
_WARNED_SPILLS = re.compile(rf"local memory in function '([^']+)', {_SPILLS}")
_WARNED_STACK = re.compile(r"for function '([^']+)', size of stack frame: (\d{1,12}) bytes")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def recognises(opened: Opened) -> bool:
    return bool(_SIGN.search(_COLOUR.sub("", opened.head_text)))


def read(opened: Opened) -> Profile:
    kernels: list[Kernel] = []
    entries: dict[str, Kernel] = {}
    symbol, arch = "", None
    entry: Kernel | None = None
    awaited: Kernel | None = None
    for whole in opened.text.split("\n"):
        line = " ".join(whole.split())
        if match := _ENTRY.search(line):
            symbol, arch = match.groups()
            entry = entries[symbol] = _kernel(symbol, arch)
            kernels.append(entry)
        elif match := _PROPERTIES.search(line):
            awaited = entries.get(match[1])
            if awaited is None or awaited.stack_bytes is not None:
                awaited = _kernel(match[1], arch)
                kernels.append(awaited)
        elif awaited and (match := _FRAME.search(line)):
            frame = map(float, match.groups())
            awaited.stack_bytes, awaited.spill_store_bytes, awaited.spill_load_bytes = frame
            awaited = None
        elif entry and (match := _USED.search(line)):
            shared, stack = _SHARED.search(line), _STACK.search(line)
            entry.registers = float(match[1])
            entry.static_shared_bytes = float(shared[1]) if shared else 0.0
            if stack:
                entry.stack_bytes = max(entry.stack_bytes or 0, float(stack[1]))
            entry = None
    if unfinished := entry or awaited:
        raise opened.refusal(f"the log is cut short in the part for {unfinished.name[:80]}.")
    # Device functions have no `Used` line, and matter only for their local memory.
    kernels = [k for k in kernels if k.registers is not None or k.stack_bytes]
    kernels = kernels or _warned(opened.text)
    if not kernels:
        raise opened.refusal("ptxas describes no kernel here. Compile with `-Xptxas -v`.")
    return Profile("ptxas -v", kernels=kernels)


def _kernel(symbol: str, arch: str | None) -> Kernel:
    # A clone of a device function ends in `$1`.
    name = demangled(re.sub(r"\$\d+$", "", symbol))
    return Kernel(name, triton=False if symbol.startswith("_Z") else None, arch=arch)


def _warned(text: str) -> list[Kernel]:
    """For a build with `-warn-spills` and no `-v`. With both, the warnings only repeat."""
    kernels: dict[str, Kernel] = {}
    for symbol, stores, loads in _WARNED_SPILLS.findall(text):
        kernel = kernels.setdefault(symbol, _kernel(symbol, None))
        kernel.spill_store_bytes, kernel.spill_load_bytes = float(stores), float(loads)
    for symbol, stack in _WARNED_STACK.findall(text):
        kernel = kernels.setdefault(symbol, _kernel(symbol, None))
        kernel.stack_bytes = float(stack)
        kernel.spill_store_bytes = kernel.spill_store_bytes or 0.0
    return list(kernels.values())
