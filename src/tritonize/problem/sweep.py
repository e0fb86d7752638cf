"""`--sweep NAME=SIZES`: one problem at several sizes. Nothing here imports torch."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence

from tritonize.errors import InputError
from tritonize.problem.constants import constants_in
from tritonize.problem.errors import shown, user_error
from tritonize.problem.grammar import parse_input
from tritonize.problem.reading import read_source
from tritonize.problem.spec import ProblemSpec

MOST_SIZES = 256
_NUMBER = r"\d{1,18}(?:_\d{1,18}){0,6}"
_FORMS = "Write it as N=1000,2000,5000, or as N=256..8192 for each doubling between the two."


def swept(spec: ProblemSpec, inputs: Sequence[str], sweeps: Sequence[str]) -> list[ProblemSpec]:
    """`spec` with these `--input` values, at every combination of the sweeps' sizes.

    A name stands for a size in the inputs, or for a constant at the top of the file, or both.
    """
    assert spec.path is not None
    sizes = _sizes(sweeps)
    try:
        constants = constants_in(read_source(spec.path))
    except SyntaxError as error:
        error.filename = str(spec.path)
        raise user_error(error, "reading the file", "Fix the syntax.") from error
    for name in sizes:
        if name not in constants and all(_filled(text, {name: 1}) == text for text in inputs):
            raise InputError(
                f"--sweep {name}: {shown(spec.path)} assigns no {name} at its top level, and no "
                f"--input has such a size. Add one, as in --input 'f32[4096,{name}]'."
            )

    def at(values: dict[str, int]) -> ProblemSpec:
        texts = tuple(_filled(text, values) for text in inputs)
        for text in texts:
            parse_input(text)
        changed = tuple((name, value) for name, value in values.items() if name in constants)
        return dataclasses.replace(spec, inputs=texts, constants=changed)

    return list(map(at, _combinations(sizes)))


def swept_inputs(inputs: Sequence[str], sweeps: Sequence[str]) -> list[tuple[str, ...]]:
    """The `--input` values at every combination, where there is no file."""
    sizes = _sizes(sweeps)
    for name in sizes:
        if all(_filled(text, {name: 1}) == text for text in inputs):
            raise InputError(f"--sweep {name}: no --input has such a size. Add one.")
    return [tuple(_filled(text, values) for text in inputs) for values in _combinations(sizes)]


def _sizes(sweeps: Sequence[str]) -> dict[str, list[int]]:
    sizes = dict(map(_parse, sweeps))
    if len(sizes) < len(sweeps):
        raise InputError("--sweep names one size twice. Give all its values in one list.")
    if math.prod(map(len, sizes.values())) > MOST_SIZES:
        raise InputError(f"--sweep asks for more than {MOST_SIZES} sizes. Split it up.")
    return sizes


def _combinations(sizes: dict[str, list[int]]) -> list[dict[str, int]]:
    return [dict(zip(sizes, each, strict=True)) for each in itertools.product(*sizes.values())]


def _parse(text: str) -> tuple[str, list[int]]:
    name, _, values = (part.strip() for part in text.partition("="))
    if not name.isidentifier():
        raise InputError(f"--sweep {text!r} does not begin with a name. {_FORMS}")
    sizes: list[int] = []
    for item in values.split(","):
        match = re.fullmatch(rf"\s*({_NUMBER})(?:\s*\.\.\s*({_NUMBER}))?\s*", item)
        low, high = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 0 < low <= high:
            raise InputError(f"--sweep {text!r}: sizes are whole numbers above 0. {_FORMS}")
        sizes += [low << power for power in range((high // low).bit_length())] + [high]
    return name, list(dict.fromkeys(sizes))


def _filled(text: str, values: dict[str, int]) -> str:
    # A word before a bracket is a dtype.
    return re.sub(r"\b[^\W\d]\w*\b(?!\s*\[)", lambda m: str(values.get(m[0], m[0])), text)
