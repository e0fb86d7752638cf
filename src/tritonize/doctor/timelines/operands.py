"""The ops that a chain may hold, and their operands as a trace records them.

A problem file is built only from this table and from numbers parsed here. No text of a trace
passes through.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

# The name in a trace, the name in torch, and the bytes; in the order of type promotion.
_DTYPES = (
    ("bool", "bool", 1),
    ("unsigned char", "uint8", 1),
    ("signed char", "int8", 1),
    ("short int", "int16", 2),
    ("int", "int32", 4),
    ("long int", "int64", 8),
    ("c10::Half", "float16", 2),
    ("c10::BFloat16", "bfloat16", 2),
    ("float", "float32", 4),
    ("double", "float64", 8),
)
_TORCH_NAMES = {traced: name for traced, name, _ in _DTYPES} | {
    "long": "int64",
    "__int64": "int64",
    "struct c10::Half": "float16",
    "struct c10::BFloat16": "bfloat16",
}
ITEMSIZE = {name: itemsize for _, name, itemsize in _DTYPES}


@dataclass(frozen=True)
class Op:
    form: str
    """Python, with a field for each of the first operands."""
    operands: int = 1
    result: str = "promoted"
    """Or `float`, `bool`, `first` (its dtype), or `reduced`."""


def _ops(names: str, form: str, operands: int = 1, result: str = "promoted") -> dict[str, Op]:
    return {name: Op(form.replace("NAME", name), operands, result) for name in names.split()}


_FLOAT = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan tanh sinh cosh asin acos"
    " atan erf erfc sigmoid"
)
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "pow": "**"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
OPS = {
    **_ops(_FLOAT, "torch.NAME({0})", result="float"),
    **_ops("abs neg sign floor ceil round trunc relu bitwise_not", "torch.NAME({0})"),
    **_ops("gelu silu mish hardswish hardsigmoid", "torch.nn.functional.NAME({0})"),
    **_ops("leaky_relu elu", "torch.nn.functional.NAME({0}, {1})", 2, "first"),
    **_ops("softplus hardtanh", "torch.nn.functional.NAME({0}, {1}, {2})", 3, "first"),
    **_ops("isnan isinf logical_not", "torch.NAME({0})", result="bool"),
    **_ops("logical_and logical_or", "torch.NAME({0}, {1})", 2, "bool"),
    **_ops("maximum minimum remainder bitwise_and bitwise_or", "torch.NAME({0}, {1})", 2),
    **_ops("clamp_min clamp_max", "torch.NAME({0}, {1})", 2),
    **_ops("clamp lerp where", "torch.NAME({0}, {1}, {2})", 3),
    **_ops("addcmul addcdiv", "torch.NAME({0}, {1}, {2}, value={3})", 4),
    **{name: Op(f"{{0}} {sign} {{1}}", 2) for name, sign in _SIGNS.items()},
    **{name: Op(f"{{0}} {sign} {{1}}", 2, "bool") for name, sign in _COMPARISONS.items()},
    **_ops("sum mean amax amin var std", "{0}.NAME({over})", result="reduced"),
    **{name: Op(f"{{0}}.a{name}({{over}})", result="reduced") for name in ("max", "min")},
    **_ops("softmax log_softmax", "torch.NAME({0}, {1}, dtype=torch.{dtype})", 2, "first"),
    "div": Op("{0} / {1}", 2, "float"),
    "masked_fill": Op("{0}.masked_fill({1}, {2})", 3, "first"),
    "copy": Op("{1}.to(torch.{dtype})", 2, "first"),
}


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    """Empty where the trace does not say."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE.get(self.dtype, 4)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Unrecorded:
    """A Python number. PyTorch wraps most in tensors, and then the trace has no value."""

    whole: bool = False


Operand = Tensor | Unrecorded | bool | int | float | tuple[int, ...] | None
Operands = tuple[Operand, ...]


@lru_cache(1 << 12)
def op_name(traced: str) -> str:
    """`add` for `aten::add_`. Chains are rebuilt without writes in place."""
    return traced[6:].strip("_") if traced.startswith("aten::") else ""


def parse_operands(dims: object, types: object, values: object) -> Operands | None:
    if not isinstance(dims, list) or len(dims) > 8:
        return None
    kinds, texts = (
        given if isinstance(given, list) and len(given) == len(dims) else [None] * len(dims)
        for given in (types, values)
    )
    try:
        return tuple(map(_operand, dims, kinds, texts))
    except (TypeError, ValueError):
        return None


def _operand(dims: list[int], kind: str | None, text: str | None) -> Operand:
    if kind in ("Scalar", "ScalarList", "Int", "Double", "Bool", "GenericList"):
        return _number(text) if text and isinstance(text, str) else Unrecorded()
    if kind == "":
        return None
    shape = tuple(dims)
    if len(shape) > 8 or not all(type(size) is int and 0 <= size < 1 << 40 for size in shape):
        raise ValueError("no shape")
    if kind is not None and kind not in _TORCH_NAMES:
        raise ValueError("no dtype that a chain may have")
    dtype = _TORCH_NAMES.get(kind or "", "")
    if not shape and dtype in ("float64", "int64", ""):
        return Unrecorded(whole=dtype == "int64")
    return Tensor(shape, dtype)


def _number(text: str) -> Operand:
    if len(text) > 60:
        raise ValueError("no number")
    if text in ("True", "False"):
        return text == "True"
    if text.startswith("["):
        return tuple(int(item) for item in text.strip("[]").split(",") if item.strip())
    return int(text) if text.lstrip("-").isdecimal() else float(text)
