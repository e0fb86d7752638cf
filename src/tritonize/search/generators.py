"""Who may write a kernel, and how much may be asked of a model. Nothing here imports torch."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tritonize.errors import InputError
from tritonize.problem.spec import CandidateSpec

ROUNDS, SAMPLES = 3, 1
_MOST_SAMPLES = 64
_KINDS = ("compiler", "llm", "user")


@dataclass(frozen=True)
class Generators:
    """The default is our own generators alone."""

    llm: str | None = None
    """As in "anthropic:MODEL" or "openai:MODEL"."""
    command: str | None = None
    """A program that reads the prompt and prints the reply, in place of `llm`."""
    rounds: int = ROUNDS
    samples: int = SAMPLES
    """Replies a round."""
    max_tokens: int | None = None
    """Of all prompts and replies together."""
    candidates: tuple[CandidateSpec, ...] = ()
    """The user's own kernels."""
    ours: bool = True
    """Whether the compiler and the library take part. If not, no prompt shows their kernels."""
    transcript: Path | None = None
    """Where prompts and replies are kept, and a run resumes from. None keeps nothing."""
    insist: bool = False
    """Ask the model even if another generator's kernel is at the roofline."""

    def __post_init__(self) -> None:
        if self.llm is not None and self.command is not None:
            raise InputError("--llm and --llm-command each name the model. Give one of them.")
        limits = {"--rounds": self.rounds, "--samples": self.samples}
        limits |= {} if self.max_tokens is None else {"--max-tokens": self.max_tokens}
        for flag, value in limits.items():
            if type(value) is not int or value < 1:
                raise InputError(f"{flag} takes a whole number from 1 up, not {value!r}.")
        if self.samples > _MOST_SAMPLES:
            raise InputError(f"--samples takes at most {_MOST_SAMPLES}. Ask for more --rounds.")
        if not (self.ours or self.foreign):
            raise InputError("No generator is left. Give --llm, --llm-command or --candidate.")

    @property
    def asks(self) -> bool:
        return self.llm is not None or self.command is not None

    @property
    def foreign(self) -> bool:
        """Whether anyone but tritonize writes a kernel."""
        return self.asks or bool(self.candidates)


def generators_from(
    llm: str | None = None,
    command: str | None = None,
    generator: str | Iterable[str] | None = None,
    candidates: Iterable[str | os.PathLike[str]] | None = None,
    rounds: int | None = None,
    samples: int | None = None,
    max_tokens: int | None = None,
    transcript: str | os.PathLike[str] | None = None,
) -> Generators:
    """From the flags, where None is one that was left out. None may be without effect."""
    named = [generator] if isinstance(generator, str) else list(generator or ())
    kinds = {kind.strip() for name in named for kind in str(name).split(",")}
    if unknown := sorted(kinds - set(_KINDS)):
        raise InputError(f"--generator takes compiler, llm or user, not {unknown[0]!r}.")
    if isinstance(candidates, str | os.PathLike):
        candidates = [candidates]
    files = list(candidates or ())
    asks = llm is not None or command is not None
    needs = {"llm": (asks, "--llm or --llm-command"), "user": (bool(files), "--candidate")}
    for kind, (given, flag) in needs.items():
        if kind in kinds and not given:
            raise InputError(f"--generator {kind} needs {flag}.")
        if kinds and given and kind not in kinds:
            raise InputError(
                f"--generator {','.join(sorted(kinds))} leaves out what {flag} enters. "
                f"Add --generator {kind}, or leave the other flag out."
            )
    of_a_model = {
        "--rounds": rounds,
        "--samples": samples,
        "--max-tokens": max_tokens,
        "--transcript": transcript,
    }
    for flag, value in of_a_model.items():
        if value is not None and not asks:
            raise InputError(f"{flag} is about a model. Name one with --llm or --llm-command.")
    if not all(isinstance(file, str | os.PathLike) for file in files):
        raise InputError('A candidate must be a file, as "file.py[:name]", since it is copied.')
    return Generators(
        llm,
        command,
        ROUNDS if rounds is None else rounds,
        SAMPLES if samples is None else samples,
        max_tokens,
        tuple(dict.fromkeys(CandidateSpec.parse(os.fspath(file)) for file in files)),
        ours=not kinds or "compiler" in kinds,
        transcript=None if transcript is None else Path(os.path.expanduser(transcript)),
        insist="llm" in kinds,
    )
