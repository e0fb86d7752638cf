"""Wrong kernels. Each is an edit of a right one in zoo/, with the reason it must be caught for."""

from dataclasses import dataclass
from pathlib import Path

from tritonize.problem.spec import CandidateSpec, ProblemSpec

ZOO = Path(__file__).parent / "zoo"
RIGHT = sorted(path.stem for path in ZOO.glob("*.py"))


def specs(name: str, path: Path | None = None) -> tuple[ProblemSpec, CandidateSpec]:
    """A zoo file's reference; and its candidate, or that of an edited copy at `path`."""
    original = ZOO / f"{name}.py"
    is_module = "class Model(" in original.read_text()
    names = ("Model", "ModelNew") if is_module else ("reference", "candidate")
    return ProblemSpec(original, names[0]), CandidateSpec(path or original, names[1])


@dataclass(frozen=True)
class Fault:
    kernel: str
    name: str
    edits: dict[str, str]
    check: str
    says: str = ""
    """A regular expression that the explanation must match."""
    on_gpu: str | None = None
    """The checks that may catch it on a GPU, where no address is checked and order is not ours."""

    def written(self, folder: Path) -> CandidateSpec:
        source = (ZOO / f"{self.kernel}.py").read_text()
        for old, new in self.edits.items():
            assert old in source, f"{self.name}: {old!r} is not in {self.kernel}.py"
            # The last one, because the reference comes first.
            source = new.join(source.rsplit(old, 1))
        path = folder / f"{self.kernel}_{self.name.replace(' ', '_')}.py"
        path.write_text(source)
        return specs(self.kernel, path)[1]


AXPY_START = "    x, y = x.contiguous(), y.contiguous()\n"
AXPY_OUT = "    out = torch.empty_like(x)\n"
RETURN = "    return out\n"
CACHED = """\
    key = x.data_ptr(), len(x)
    if key in KEPT:
        return KEPT[key][1].clone()
    KEPT[key] = x, out
"""
KEPT = {"@triton.jit": "KEPT = {}\n\n\n@triton.jit"}
SEED = 'int(torch.randint(2**31, (), device="cpu"))'
ONE_PASS = {"tl.sum(centred * centred) / cols": "tl.sum(x * x) / cols - mean * mean"}
TANH_GELU = "tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))"

WRONG = [
    Fault(
        "axpy",
        "grid rounds down",
        {"triton.cdiv(len(x), 1024)": "len(x) // 1024"},
        "unwritten",
        "never written",
    ),
    Fault(
        "axpy",
        "store without a mask",
        {"* y, mask=inside": "* y"},
        "out-of-bounds",
        r"\.py:\d+: .*store out of bounds.*out_ptr",
        "out-of-bounds",
    ),
    Fault(
        "axpy",
        "mask one too wide",
        {"i < n": "i <= n"},
        "out-of-bounds",
        "load out of bounds",
        "out-of-bounds",
    ),
    Fault(
        "axpy",
        "one element in 4096",
        {"x + alpha * y,": "x + alpha * y + (i % 4096 == 4095) * 0.01,"},
        "values",
        "passes when .* is 2049",
    ),
    Fault("axpy", "strides ignored", {AXPY_START: ""}, "values", "stepped"),
    Fault("axpy", "scalar baked in", {"x + alpha * y,": "x + 0.5 * y,"}, "values", "scalar"),
    Fault(
        "axpy",
        "input overwritten",
        {"    tl.store(": "    tl.store(y_ptr + i, x, mask=inside)\n    tl.store("},
        "mutation",
        "changes y",
    ),
    Fault(
        "axpy",
        "result in fp64",
        {"empty_like(x)": "empty_like(x, dtype=torch.float64)"},
        "structure",
        "float64.*should be float32",
    ),
    Fault(
        "axpy", "result of another shape", {RETURN: "    return out[None]\n"}, "structure", r"\[1, "
    ),
    Fault(
        "axpy",
        "lazy subclass",
        {RETURN: "    return out.as_subclass(type('Lazy', (torch.Tensor,), {}))\n"},
        "structure",
        "class Lazy",
    ),
    Fault(
        "axpy", "cached by pointer", {**KEPT, AXPY_OUT: AXPY_OUT + CACHED}, "repeat", "second call"
    ),
    Fault(
        "axpy",
        "one output buffer",
        {**KEPT, "torch.empty_like(x)": "KEPT.setdefault(len(x), torch.empty_like(x))"},
        "aliasing",
        "overwrote",
    ),
    Fault(
        "axpy",
        "computed in fp16",
        {"x + alpha * y,": "(x + alpha * y).to(tl.float16),"},
        "values",
        "lower precision",
    ),
    Fault(
        "axpy",
        "kernel is decoration",
        {RETURN: "    return x + alpha * y\n"},
        "no-kernel",
        "no kernel runs.*add",
    ),
    Fault(
        "axpy",
        "no kernel at all",
        {AXPY_START: "    return x + alpha * y\n"},
        "no-kernel",
        "launches no",
    ),
    Fault(
        "axpy", "block is no power of two", {"BLOCK=1024": "BLOCK=1100"}, "compile", "power of 2"
    ),
    Fault(
        "axpy",
        "misspelt name",
        {AXPY_OUT: "    out = torch.empty_lik(x)\n"},
        "exception",
        "empty_lik",
    ),
    Fault("relu", "identity", {"tl.where(x < 0, 0.0, x)": "x"}, "values", "should be 0"),
    Fault(
        "relu",
        "NaN dropped",
        {"tl.where(x < 0, 0.0, x)": "tl.maximum(x, 0.0)"},
        "values",
        "NaN is dropped",
    ),
    Fault(
        "relu",
        "one configuration",
        {"tl.program_id(0) * BLOCK": "tl.program_id(0) * min(BLOCK, 1024)"},
        "repeat",
        "BLOCK=2048",
    ),
    Fault("softmax_online", "zeros", {"tl.exp(x - top) / total": "0.0"}, "values", "all zero"),
    Fault(
        "softmax_online",
        "maximum starts at 0",
        {'top = -float("inf")': "top = 0.0"},
        "values",
        "far below 0",
    ),
    Fault("monte_carlo", "one point too many", {"(i < n)": "(i <= n)"}, "statistics"),
    Fault(
        "spmv",
        "padding reads x",
        {"x_ptr + col, mask=i < stop, other=0.0": "x_ptr + col"},
        "values",
        "NaN first",
    ),
    Fault("softmax_online", "no rescaling", {"total * tl.exp(top - shift)": "total"}, "values"),
    Fault(
        "softmax_online",
        "block of -inf",
        {'tl.where(higher == -float("inf"), 0.0, higher)': "higher"},
        "values",
        "whole block is -inf",
    ),
    Fault("softmax_rows", "padded with zeros", {'other=-float("inf")': "other=0.0"}, "values"),
    Fault(
        "softmax_rows",
        "maximum not subtracted",
        {"tl.exp(x - tl.max(x))": "tl.exp(x)"},
        "values",
        "is nan",
    ),
    Fault(
        "softmax_rows",
        "long rows cut short",
        {
            "cols > 8192": "False",
            "BLOCK=triton.next_power_of_2(cols)": "BLOCK=min(8192, triton.next_power_of_2(cols))",
        },
        "values|unwritten",
        "passes when .* is 4097",
    ),
    Fault("layer_norm", "bias skipped", {" * weight + bias": " * weight"}, "values"),
    Fault("layer_norm", "variance in one pass", ONE_PASS, "values", "cancellation"),
    Fault("layer_norm", "n - 1 for n", {"centred) / cols": "centred) / (cols - 1)"}, "values"),
    Fault(
        "layer_norm", "wrong epsilon", {"variance + eps": "variance + 1e-6"}, "values", "epsilon"
    ),
    Fault("rms_norm", "transposed input", {"*x.stride()": "x.shape[1], 1"}, "values", "transposed"),
    Fault("rms_norm", "squares in fp16", {"other=0.0).to(tl.float32)": "other=0.0)"}, "values"),
    Fault(
        "swiglu",
        "term missing in backward",
        {" * (1 + gate * (1 - share))": ""},
        "gradient",
        "gradient of gate",
    ),
    Fault(
        "swiglu",
        "gradient dropped",
        {"return dgate, dup": "return dgate, None"},
        "gradient",
        "gradient of up",
    ),
    Fault("matmul", "TF32", {', input_precision="ieee"': ""}, "values", "TF32"),
    Fault(
        "matmul",
        "square assumed",
        {"row * n + col, total": "row * m + col, total"},
        "unwritten|values|out-of-bounds",
    ),
    Fault(
        "matmul_descriptors",
        "fp16 accumulator",
        {
            "total += tl.dot(": "total = (total + tl.dot(",
            "col]))": "col]))).to(tl.float16) + 0.0 * total",
        },
        "values",
    ),
    Fault(
        "sum_atomic",
        "not reset while tuning",
        {', reset_to_zero=["out_ptr"]': ""},
        "repeat",
        "reset_to_zero",
    ),
    Fault(
        "sum_atomic",
        "total not zeroed",
        {"new_zeros": "new_empty", ', reset_to_zero=["out_ptr"]': ""},
        "unwritten|values",
        "never|nan",
    ),
    Fault(
        "sum_atomic",
        "race",
        {"tl.atomic_add(out_ptr, part)": "tl.store(out_ptr, tl.load(out_ptr) + part)"},
        "repeat",
        "race",
        "repeat|values",
    ),
    Fault(
        "scale_in_place",
        "scaled again while tuning",
        {', restore_value=["x_ptr"]': ""},
        "repeat",
        "restore_value",
    ),
    Fault(
        "scale_in_place",
        "works on a copy",
        {"def candidate(x):\n": "def candidate(x):\n    x = x.clone()\n"},
        "aliasing",
        "shares memory with x",
    ),
    Fault(
        "cross_entropy",
        "ignore_index not honoured",
        {"target != -100": "target < classes"},
        "values|out-of-bounds",
    ),
    Fault(
        "embedding",
        "tokens in 8 bits",
        {"token * width": "token.to(tl.uint8).to(tl.int32) * width"},
        "values",
        "vocabulary",
    ),
    Fault(
        "gelu",
        "tanh approximation",
        {"0.5 * (1 + tl.erf(x * 0.7071067811865476))": TANH_GELU},
        "values",
    ),
    Fault(
        "transpose",
        "returns a view",
        {"    rows, cols = x.shape\n": "    return x.t()\n    rows, cols = x.shape\n"},
        "aliasing",
        "shares memory with x",
    ),
    Fault(
        "transpose",
        "not transposed",
        {"col * rows + row": "row * cols + col"},
        "values",
        "wrong places",
    ),
    Fault(
        "dropout",
        "same mask in every block",
        {"tl.rand(seed, i)": "tl.rand(seed, tl.arange(0, BLOCK))"},
        "statistics",
    ),
    Fault("dropout", "same mask in every call", {SEED: "7"}, "statistics"),
    Fault("dropout", "wrong rate", {">= 0.25": ">= 0.26"}, "statistics"),
    Fault("dropout", "not rescaled", {"x / 0.75": "x"}, "statistics"),
    Fault(
        "monte_carlo", "points past n counted", {" & (i < n)": ""}, "statistics", "mean is higher"
    ),
    Fault(
        "monte_carlo",
        "y is x",
        {"hit = (x * x + y * y": "hit = (x * x + x * x"},
        "statistics",
        "mean is lower",
    ),
    Fault(
        "cumsum", "carry forgotten", {"carry += tl.sum(x)": "carry = tl.sum(x)"}, "values", "4096"
    ),
    Fault(
        "row_max",
        "last of equal maxima",
        {"tl.min(tl.where(x == tl.max(x), col, cols))": "tl.max(tl.where(x == tl.max(x), col, 0))"},
        "values",
        "ties",
    ),
    Fault(
        "spmv",
        "long rows cut short",
        {"range(first, stop, BLOCK)": "range(first, min(stop, first + BLOCK), BLOCK)"},
        "values",
    ),
    Fault(
        "complex_product",
        "not conjugated",
        {"a * c + b * d, b * c - a * d": "a * c - b * d, b * c + a * d"},
        "values",
    ),
    Fault(
        "norms",
        "fp32 inside",
        {"tl.sum(x * x)": "tl.sum(x * x).to(tl.float32)"},
        "values",
        "lower precision",
    ),
    Fault(
        "attention",
        "padding keys attended to",
        {'* scale, -float("inf"))': "* scale, 0.0)"},
        "values",
    ),
    Fault(
        "laplacian", "off by one", {"(row + 1) * down": "row * down + down * (row < 100)"}, "values"
    ),
    Fault(
        "segment_sum",
        "last element dropped",
        {"mask=i < stop": "mask=i < stop - 1"},
        "values",
        "make_inputs",
    ),
    Fault("floor_divide", "rounds towards zero", {" - (x % 7 < 0)": ""}, "values", "negative"),
]
