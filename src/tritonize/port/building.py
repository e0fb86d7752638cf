"""Compile launches for one target, each in a process of its own, and remember what was read."""

import contextlib
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tritonize.cache import cache_folder, write_whole
from tritonize.compat.triton_capture import autotuner_passes_over
from tritonize.compat.triton_jit import Specialization
from tritonize.launches.binary import Binary, binary_of, misfits_of
from tritonize.launches.capture import Captured
from tritonize.launches.compile import explained
from tritonize.launches.host import host_arguments
from tritonize.port.forking import Crash, Pool
from tritonize.port.sources import reachable
from tritonize.records.porting import Misfit, MisfitKind
from tritonize.targets import Target
from tritonize.version import __version__

COMPILE_SECONDS = 600
_FORMAT = 2

# The first that matches the compiler's complaint names it.
_KINDS: tuple[tuple[MisfitKind, str], ...] = (
    ("static assertion", r"CompileTimeAssertionFailure"),
    ("parameter bytes", r"too much parameter space|parameter space overflow"),
    ("registers", r"Insufficient registers|[Rr]egister allocation failed"),
    (
        "unsupported type",
        r"type \S+ not supported|[Uu]nsupported (\w+ ){0,2}(d?type|conversion)|not support \S*fp8",
    ),
    (
        "unsupported instruction",
        r"requires \.target|not supported on \.target|requires NVIDIA|invalid instruction"
        r"|inline asm|for constraint|Cannot select|instruction not supported|[Uu]nknown modifier"
        r"|CUDA __nv_\w+ device function",
    ),
)
# Triton raises OutOfResources for these when it loads a kernel, and its autotuner goes on.
_PASSED_OVER = ("shared memory", "tensor memory", "threads", "registers")
_NO_ALLOCATOR = Misfit(
    kind="allocator",
    detail="here a tensor descriptor that is made in a kernel needs scratch memory: "
    "call triton.set_allocator before the launch",
)


@dataclass(frozen=True)
class Refusal:
    """Why a kernel did not compile."""

    text: str
    passed_over: bool = False
    """Whether an autotuner would go on to the next configuration."""


@dataclass(frozen=True, eq=False)
class Built:
    captured: Captured
    binary: Binary | None
    misfits: list[Misfit]
    passed_over: bool
    options: dict[str, int] = field(default_factory=dict)
    """`num_warps` and `num_stages`, as given or else the target's defaults."""
    digest: str = ""


@dataclass
class Builder:
    target: Target
    pool: Pool
    _known: dict[str, Binary | Misfit] = field(default_factory=dict)
    _passed_over: set[str] = field(default_factory=set)

    def build(self, launches: Sequence[Captured]) -> list[Built]:
        wanted = [self._specialized(captured) for captured in launches]
        missing = {}
        for captured, (digest, each) in zip(launches, wanted, strict=True):
            if each and digest not in self._known and digest not in missing:
                if binary := _remembered(digest):
                    self._known[digest] = binary
                else:
                    missing[digest] = captured, functools.partial(self._compile, each)
        outcomes = self.pool.map([work for _, work in missing.values()])
        for (digest, (captured, _)), outcome in zip(missing.items(), outcomes, strict=True):
            self._note(digest, captured, *outcome)
        return [self._built(one, *pair) for one, pair in zip(launches, wanted, strict=True)]

    def _specialized(self, captured: Captured) -> tuple[str, Specialization | None]:
        try:
            wanted = captured.specialized(self.target)
            return wanted.digest(), wanted
        except Exception as error:  # such as an option that only the other vendor has
            launch = captured.launch
            digest = f"{launch.name} {launch.options} {error}"
            self._note(digest, captured, Refusal(explained(error)), "")
            return digest, None

    def _compile(self, wanted: Specialization) -> Binary | Refusal:
        with self.pool.limited(COMPILE_SECONDS):
            try:
                return binary_of(wanted.compile(), self.target)
            except Exception as error:
                return Refusal(explained(error), autotuner_passes_over(error))

    def _note(
        self, digest: str, captured: Captured, outcome: Binary | Refusal | Crash, printed: str
    ) -> None:
        if isinstance(outcome, Binary):
            _remember(digest, outcome)
            self._known[digest] = outcome
            return
        self._known[digest] = _misfit(outcome, printed, captured, self.target)
        if isinstance(outcome, Refusal) and outcome.passed_over:
            self._passed_over.add(digest)

    def _built(self, captured: Captured, digest: str, wanted: Specialization | None) -> Built:
        known = self._known[digest]
        options = {key: wanted.options[key] for key in ("num_warps", "num_stages") if wanted}
        if isinstance(known, Misfit):
            return Built(captured, None, [known], digest in self._passed_over, options, digest)
        misfits = misfits_of(known, captured.launch.grid, self.target)
        if known.scratch_bytes and not captured.call.has_allocator:
            misfits.append(_NO_ALLOCATOR)
        if not captured.call.warmup:
            misfits += map(_on_cpu, host_arguments(captured.launch))
        passed_over = any(misfit.kind in _PASSED_OVER for misfit in misfits)
        return Built(captured, known, misfits, passed_over, options, digest)


def _on_cpu(name: str) -> Misfit:
    detail = f"the launch would fail, since {name} is a CPU tensor: move it to the GPU"
    return Misfit(kind="CPU tensor", detail=detail)


def _misfit(outcome: Refusal | Crash, printed: str, captured: Captured, target: Target) -> Misfit:
    """One line of what may be pages. MLIR and LLVM print their complaints, and raise little."""
    crashed = isinstance(outcome, Crash)
    text = outcome.text if isinstance(outcome, Refusal) else ""
    complaint = r"(?:(?<!PTXAS )\berror\s*:|\bfatal\s*:|LLVM ERROR:|(?=Assertion .* failed)) *(.+)"
    complaints = re.findall(complaint, text) or re.findall(complaint, printed)
    if complaints:
        detail = complaints[0]
    elif place := re.findall(r"^(.*)\n *\^$", text, re.MULTILINE):
        cause = text.rpartition("^")[2].strip().partition("\n")[0]
        detail = f"{cause or 'it fails'}, at `{place[-1].strip()}`"
    else:
        detail = (text or printed).strip().rpartition("\n")[2]
    named = re.findall(r"^\w+(?=: at )", text, re.MULTILINE)
    evidence = " ".join([*named, detail])
    kinds = [kind for kind, pattern in _KINDS if re.search(pattern, evidence)]
    kind: MisfitKind = kinds[0] if kinds else "compiler crash" if crashed else "compile error"
    detail = " ".join(detail.split())[:400]
    if isinstance(outcome, Crash):
        detail = f"the compiler {outcome.cause}: {detail}".removesuffix(": ")
    has_assembly = any("inline_asm" in each.src for each in reachable(captured.launch.kernel))
    # Once the front end has passed it, inline assembly is by far the likeliest cause on AMD.
    is_foreign = target.backend == "hip" and complaints and kind.startswith("compile")
    if has_assembly and (kind == "unsupported instruction" or is_foreign):
        kind, vendor = "unsupported instruction", "AMD" if target.backend == "hip" else "this GPU"
        detail = f"its inline assembly is not for {vendor}: {detail}"
    return Misfit(kind=kind, detail=detail)


def _entry(digest: str) -> Path:
    return cache_folder("port") / f"{digest}-{__version__}-{_FORMAT}.json"


def _remembered(digest: str) -> Binary | None:
    try:
        return Binary.model_validate_json(_entry(digest).read_bytes())
    except (OSError, ValueError):
        return None


def _remember(digest: str, binary: Binary) -> None:
    with contextlib.suppress(OSError):
        write_whole(_entry(digest), binary.model_dump_json())
