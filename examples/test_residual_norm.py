"""The check that belongs beside a generated layer: pytest examples/test_residual_norm.py"""

import runpy
from pathlib import Path

import torch

from tritonize.testing import assert_correct

Model = runpy.run_path(str(Path(__file__).with_name("residual_norm.py")))["Model"]
GENERATED = Path(__file__).with_name("residual_norm_triton.py")


def test_results_and_gradients_match_pytorch():
    inputs = [torch.randn(64, 256, dtype=torch.bfloat16) for _ in range(2)]
    verdict = assert_correct(Model(256), GENERATED, inputs, backward=True)
    assert verdict.method.gradients and verdict.method.both_modes
