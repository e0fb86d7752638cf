"""What the checker concluded about a candidate, and on what evidence."""

import textwrap
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

Check = Literal[
    "load",  # the candidate's file does not import, or its module cannot be built
    "exception",
    "refusal",  # it refused an input that it must take
    "compile",  # a kernel does not compile, or does not fit the GPU
    "crash",
    "timeout",
    "structure",  # the result's nesting, types, shapes, dtypes or devices
    "values",
    "unwritten",
    "out-of-bounds",
    "overflow",  # an offset wraps at the example's real size
    "mutation",
    "aliasing",
    "repeat",  # a later call, another order of programs or another configuration differs
    "statistics",
    "gradient",
    "no-kernel",  # PyTorch does all the work
    "sanitizer",
    "insensitive",  # unverifiable: a trivial answer would pass too
    "no-gpu",  # unverifiable: the candidate needs a GPU, or one was required
    "untested",  # unverifiable: no trial could be compared
]


class Failure(BaseModel):
    """One reason why the verdict is not `correct`."""

    check: Check
    detail: str
    trial: str = ""
    """The input on which it showed: sizes, layout, values and seed."""
    pattern: str = ""
    """Which elements are wrong."""
    cause: str = ""
    """The likely cause. A guess, unlike the other fields."""
    repro: str = ""
    """A script that shows the failure."""

    def __str__(self) -> str:
        where = f" Input: {self.trial}." if self.trial else ""
        return " ".join(filter(None, [self.detail + where, self.pattern, self.cause]))


class Limit(BaseModel):
    """Unusual inputs that the candidate answered with an exception, and so never wrongly."""

    kind: Literal["refusal", "compile", "exception", "state"]
    """A deliberate `raise` or `assert`; a kernel that does not compile or fit; any other
    exception; or, with no exception, a module that does not follow changes to its parameters."""
    detail: str
    trial: str
    """The first input that met this limit."""
    count: int = 1

    def __str__(self) -> str:
        return f"{self.detail} Input: {self.trial}."


class Method(BaseModel):
    """How the candidate was checked."""

    device: str = "interpreter"
    """The GPU's name, or "interpreter"."""
    trials: int = 0
    """The inputs on which the candidate's result was compared."""
    seed: int = 0
    real_size: bool = False
    """Whether a trial ran at the example's own sizes."""
    random: bool = False
    """Whether the reference draws random numbers, so that results were compared statistically."""
    gradients: bool = False
    backward: bool = False
    """Whether the problem has `--backward`, so that gradients were required."""
    mode: Literal["train", "eval"] | None = None
    """The mode in which the problem has its module."""
    both_modes: bool = False
    """Whether the module was checked in the other mode too."""
    tolerance: str = "derived from float64"
    worst_score: float = 0.0
    """The largest error, as a share of what the tolerance allows."""
    compiled_for: str | None = None
    """The target for which the launches at the example's sizes were compiled, and not run."""
    needs_gpu: list[str] = []
    """What only a GPU could have checked."""
    notes: list[str] = []
    seconds: float = 0.0

    @property
    def interpreted(self) -> bool:
        return self.device == "interpreter"


class Verdict(BaseModel):
    verdict: Literal["correct", "wrong", "unverifiable"]
    failures: list[Failure] = []
    limits: list[Limit] = []
    method: Method = Method()
    kernels: list[str] = []
    """The Triton kernels that the candidate launched."""
    torch_ops: list[str] = []
    """The computing ATen ops that the candidate left to PyTorch."""

    @property
    def correct(self) -> bool:
        return self.verdict == "correct"

    def __bool__(self) -> bool:
        return self.correct

    def __str__(self) -> str:
        return "\n".join(self._report())

    def _report(self) -> Iterator[str]:
        method = self.method
        yield f"{self.verdict.capitalize()}. {self.summary() if self.correct else ''}".strip()
        if self.correct and method.trials and not method.real_size:
            yield "The example's own size was not run."
        for failure in self.failures:
            yield f"{failure.check}: {failure.detail}"
            parts = {"Input": failure.trial, "Where": failure.pattern, "Likely": failure.cause}
            yield from (f"  {label}: {text}" for label, text in parts.items() if text)
        if method.trials and self.correct:
            passes = "forward and backward" if method.gradients else "forward only"
            if method.backward and not method.gradients:
                passes = "the gradients' values were not checked"
            modes = "train and eval modes" if method.both_modes else f"{method.mode} mode"
            passes += f"; {modes}" if method.mode else ""
            yield f"Tolerance {method.tolerance}; {passes}; seed {method.seed}."
        elif method.tolerance != Method().tolerance:
            yield f"Tolerance {method.tolerance}."
        if self.torch_ops:
            yield f"Left to PyTorch: {', '.join(self.torch_ops)}."
        lists = {
            "Limits (--strict makes them fail)": [f"{x.kind}: {x}" for x in self.limits],
            "Only a GPU could have checked": method.needs_gpu if self.correct else [],
            "Notes": method.notes,
        }
        for title, items in lists.items():
            yield from [f"{title}:", *(f"- {item}" for item in items)] if items else ()
        for failure in self.failures:
            if failure.repro:
                yield f"\nTo reproduce it:\n\n{textwrap.indent(failure.repro.rstrip(), '    ')}"

    def summary(self) -> str:
        """One sentence, which holds nothing that changes from run to run."""
        if not self.correct:
            reason = self.failures[0].detail.splitlines()[0] if self.failures else "no reason."
            return f"{self.verdict.capitalize()}: {reason}"
        method = self.method
        against = "PyTorch, statistically," if method.random else "PyTorch"
        inputs = f"{method.trials} input{'s' * (method.trials != 1)}"
        if method.backward:
            inputs += ", with gradients," if method.gradients else ", but not the gradients,"
        if not method.interpreted:
            sizes = ", the example's sizes among them" * method.real_size
            return f"Checked against {against} on {inputs} on an {method.device}{sizes}."
        compiled = f", and compiled for {method.compiled_for}" if method.compiled_for else ""
        return (
            f"Checked against {against} on {inputs} in Triton's interpreter{compiled}; "
            "never run on a GPU."
        )
