import pytest
import torch

from tritonize.errors import InputError
from tritonize.problem.grammar import TensorInput, parse_input


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bf16[4096,1024]", TensorInput("bfloat16", (4096, 1024))),
        (" torch.Float32 [4 x 32_000] ", TensorInput("float32", (4, 32000))),
        ("fp16[3,]", TensorInput("float16", (3,))),
        ("f64[]", TensorInput("float64", ())),
        ("i64[4096]:0..50257", TensorInput("int64", (4096,), (0, 50257))),
        ("f32[2]:-0.5..1e3", TensorInput("float32", (2,), (-0.5, 1000))),
        ("0.5", 0.5),
        ("1e8", 1e8),
        ("-3", -3),
        ("True", True),
        ("none", None),
    ],
)
def test_accepted(text, expected):
    parsed = parse_input(text)
    assert (parsed, type(parsed)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("4096,1024", "Write a tensor as"),
        ("f32(4)", "Write a tensor as"),
        ("f33[4]", "Use one of f16"),
        ("f32[-1]", "whole numbers"),
        ("f32[4,,4]", "whole numbers"),
        ("i64[4]:5", "LOW..HIGH"),
        ("i64[4]:0..0.5", "LOW..HIGH"),
        ("f32[4]:0...5", "LOW..HIGH"),
        ("i64[4]:5..5", "empty"),
        ("u8[4]:0..257", "holds only 0..256"),
        ("f16[4]:0..1e6", "holds only"),
        ("bool[4]:0..2", "takes no range"),
    ],
)
def test_refused(text, advice):
    with pytest.raises(InputError, match=advice) as caught:
        parse_input(text)
    assert text in str(caught.value)


def test_stated_inputs_replace_the_files_own(load):
    source = "def f(*args):\n    return args\ndef get_inputs():\n    raise RuntimeError"
    problem = load(source, "bf16[3,2]", "i32[999]:5..8", "f32[999]:2..3", "bool[]", "-inf")
    half, index, bounded, flag, scalar = problem.inputs("cpu", 0)
    assert (half.dtype, half.shape) == (torch.bfloat16, (3, 2))
    assert (index.dtype, index.unique().tolist()) == (torch.int32, [5, 6, 7])
    assert 2 <= bounded.min() < bounded.max() < 3
    assert (flag.dtype, flag.shape, scalar) == (torch.bool, (), -float("inf"))
    assert problem.ranges == {1: (5, 8)}
