import pytest
import torch

from tritonize.launches import interpreter


@pytest.fixture(autouse=True)
def seeded_and_mended():
    torch.manual_seed(0)
    if interpreter.interpreting():
        interpreter.mend()
