"""Every function that the printer may call exists for both vendors: their libdevices differ."""

import pytest
import torch
from compiling_programs import compiled, tensor

from tritonize.compiler.emit.primitives import COSTLY
from tritonize.report.porting import porting_report

UNARY = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor lgamma
    log log10 log1p log2 round rsqrt sigmoid sin sinh sqrt tan tanh trunc
"""
BINARY = "atan2 copysign floor_divide fmod hypot pow"


def everything(x, y):
    terms = [getattr(torch, name)(x) for name in UNARY.split()]
    terms += [getattr(torch, name)(x, y) for name in BINARY.split()]
    return sum(terms) + y.sqrt().floor()


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_every_primitive_compiles_for_both_vendors(ported, tmp_path, dtype):
    x = tensor(8, dtype={"f32": torch.float32, "f64": torch.float64}[dtype])
    source = compiled(everything, x, x + 1).source
    unused = {name for name in COSTLY if f".{name}(" not in source}
    assert unused == ({"div_rn", "sqrt_rn"} if dtype == "f64" else set())
    (file := tmp_path / "everything.py").write_text(source)
    porting = ported(f"{file}:everything", "sm_86,gfx942", [f"{dtype}[64]"] * 2)
    assert porting.fits, "\n".join(map(str, porting_report(porting)))
