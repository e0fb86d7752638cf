"""CUDA's libdevice for the interpreter, from NumPy and SciPy."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from scipy import special
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter

from tritonize.compat.triton_arithmetic import handle_of

_IN_NUMPY = """cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmod hypot isfinite isinf isnan
    ldexp log log10 log1p log2 nextafter rint signbit sin sinh sqrt tan tanh trunc"""
_IN_SCIPY = "erf erfc erfcinv erfcx erfinv exp10 j0 j1 y0 y1 yn"


def _round_half_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) == 0.5, whole + np.sign(x), np.rint(x))


# Keyed by symbol, less its prefix and the letter that tells float from double.
_FUNCTIONS: dict[str, Callable] = {
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    **{name: getattr(special, name) for name in _IN_SCIPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **dict.fromkeys(("abs", "llabs"), np.abs),
    **dict.fromkeys(("fadd_rn", "dadd_rn"), np.add),
    **dict.fromkeys(("fsub_rn", "dsub_rn"), np.subtract),
    **dict.fromkeys(("fmul_rn", "dmul_rn"), np.multiply),
    **dict.fromkeys(("fdiv_rn", "ddiv_rn", "fdivide"), np.divide),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), np.reciprocal),
    **dict.fromkeys(("fsqrt_rn", "dsqrt_rn"), np.sqrt),
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("fma", "fma_rn", "fmaf_rn"), lambda x, y, z: x * y + z),
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("nearbyint", "llrint", "float2int_rn", "double2int_rn"), np.rint),
    **dict.fromkeys(("round", "llround"), _round_half_away),
    "cospi": lambda x: special.cosdg(180 * np.fmod(x, 2)),
    "cyl_bessel_i0": special.i0,
    "cyl_bessel_i1": special.i1,
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "finite": np.isfinite,
    "jn": special.jv,
    "lgamma": special.gammaln,
    "normcdf": special.ndtr,
    "normcdfinv": special.ndtri,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "remainder": lambda x, y: x - y * np.rint(x / y),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "scalbn": np.ldexp,
    "sinpi": lambda x: special.sindg(180 * np.fmod(x, 2)),
    "tgamma": special.gamma,
}


def _extern(library: str, path: str, symbol: str, args: list, dtype: Any, pure: bool) -> Any:
    name = re.sub(r"^__nv_(fast_)?", "", symbol)
    function = _FUNCTIONS.get(name) or _FUNCTIONS.get(re.sub(r"[fd]$", "", name))
    if function is None:
        raise NotImplementedError(f"the interpreter has no {symbol}")
    values = [arg.data for arg in args]
    if function is not np.nextafter:
        values = [x.astype(np.float64) if x.dtype == np.float32 else x for x in values]
    return handle_of(function(*values), dtype.scalar)


def install() -> None:
    interpreter.interpreter_builder.create_extern_elementwise = _extern
    # CUDA's own wrappers choose the symbol, so types that the compiler refuses are refused here.
    for name, function in list(vars(cuda_libdevice).items()):
        if tl.core.is_builtin(function):
            bound = functools.partial(function, _semantic=interpreter.interpreter_semantic)
            setattr(cuda_libdevice, name, bound)
            setattr(libdevice, name, bound)
