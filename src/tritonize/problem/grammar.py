"""The `--input` grammar: `bf16[4096,1024]`, `i64[4096]:0..50257`, `f32[8]:grad`, `0.5`, `true`."""

import re
from dataclasses import dataclass

from tritonize.errors import InputError

DTYPES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "u8": "uint8",
    "bool": "bool",
    "c64": "complex64",
    "c128": "complex128",
}
_SPELLINGS = (
    DTYPES
    | {name: name for name in DTYPES.values()}
    | {"fp16": "float16", "fp32": "float32", "fp64": "float64"}
)
_INTEGER_LIMITS = {f"int{n}": (-(2 ** (n - 1)), 2 ** (n - 1)) for n in (8, 16, 32, 64)} | {
    "uint8": (0, 256)
}
_FLOAT_MAXIMA = {"float16": 65504, "bfloat16": 3.38e38, "float32": 3.4e38, "float64": 1e308}
_WORDS = {"true": True, "false": False, "none": None}
_TENSOR = re.compile(r"(?:torch\.)?(\w+)\s*\[([^\]]*)\]\s*(?::(.*))?")
_FORMS = "Write a tensor as bf16[4096,1024] or i64[4096]:0..50257, or a scalar as 0.5, 3 or true."

Scalar = bool | int | float | None


@dataclass(frozen=True)
class TensorInput:
    """A contiguous tensor of random values."""

    dtype: str
    """A torch dtype's name."""
    shape: tuple[int, ...]
    range: tuple[float, float] | None = None
    """The values are uniform from the first bound up to, but without, the second."""
    requires_grad: bool = False

    @property
    def is_integer(self) -> bool:
        return self.dtype in _INTEGER_LIMITS


def parse_input(text: str) -> TensorInput | Scalar:
    word = text.strip().lower()
    if word in _WORDS:
        return _WORDS[word]
    for number in (int, float):
        try:
            return number(word)
        except ValueError:
            continue
    match = _TENSOR.fullmatch(plain := re.sub(r"\s*:\s*grad$", "", word))
    if not match:
        raise InputError(f"--input {text!r} is neither a tensor nor a scalar. {_FORMS}")
    spelling, sizes, bounds = match.groups()
    if spelling not in _SPELLINGS:
        raise InputError(f"--input {text!r}: unknown dtype. Use one of {', '.join(DTYPES)}.")
    parts = [part.strip() for part in re.split("[,x]", sizes.strip().removesuffix(","))]
    if parts == [""]:
        parts = []
    if not all(re.fullmatch(r"\d+(_\d+)*", part) for part in parts):
        raise InputError(f"--input {text!r}: sizes must be whole numbers, as in f32[4096,1024].")
    dtype = _SPELLINGS[spelling]
    stated = None if bounds is None else _parse_range(text, bounds, dtype)
    if plain != word and (dtype == "bool" or dtype in _INTEGER_LIMITS):
        raise InputError(f"--input {text!r}: {dtype} has no gradient. Leave :grad out.")
    return TensorInput(dtype, tuple(map(int, parts)), stated, plain != word)


def _parse_range(text: str, bounds: str, dtype: str) -> tuple[float, float]:
    if dtype == "bool" or dtype.startswith("complex"):
        raise InputError(f"--input {text!r}: a {dtype} tensor takes no range. Leave it out.")
    number = int if dtype in _INTEGER_LIMITS else float
    try:
        low, high = map(number, re.split(r"(?<!\.)\.\.(?!\.)", bounds))  # 0...5 is ambiguous
    except ValueError:
        raise InputError(
            f"--input {text!r}: write the range as LOW..HIGH, as in i64[4096]:0..50257."
        ) from None
    if not low < high:
        raise InputError(f"--input {text!r}: the range is empty. HIGH is left out, so raise it.")
    least, most = _INTEGER_LIMITS.get(dtype) or (-_FLOAT_MAXIMA[dtype], _FLOAT_MAXIMA[dtype])
    if low < least or high > most:
        raise InputError(f"--input {text!r}: {dtype} holds only {least}..{most}. Narrow the range.")
    return low, high
