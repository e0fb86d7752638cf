"""The tiles of a product reduce their own part of the statistics of what follows it."""

import copy

import pytest
import torch
from compiling_programs import DEVICE, assert_same, compiled, rivals, tensor
from torch import nn


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def convolved(*after, layer=lambda: nn.Conv2d(5, 12, 3)):
    return lambda: (nn.Sequential(layer(), *copy.deepcopy(after)), (2, 5, 200, 200), (2, 5, 13, 16))


def linear(*after):
    return lambda: (nn.Sequential(nn.Linear(8, 300), *copy.deepcopy(after)), (2**13, 8), (150, 8))


MODELS = {
    "group": convolved(nn.GroupNorm(4, 12)),
    "group_mean": convolved(nn.GroupNorm(4, 12), Then(lambda x: x.mean((1, 2, 3)))),
    "batch_mean": convolved(nn.BatchNorm2d(12), nn.AdaptiveAvgPool2d(1)),
    "phases": convolved(nn.GroupNorm(4, 12), layer=lambda: nn.ConvTranspose2d(5, 12, 3, 2, 1)),
    "groups": convolved(nn.GroupNorm(3, 10 * 3), layer=lambda: nn.Conv2d(5, 30, 3, groups=5)),
    "columns": linear(nn.BatchNorm1d(300)),
    "exponentials": linear(Then(lambda x: x.logsumexp(1))),
    "place": linear(Then(lambda x: x.argmax(1))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_statistics_come_from_the_products_kernel(name):
    torch.manual_seed(0)
    model, example, other = MODELS[name]()
    for parameter in model.to(DEVICE)[1].parameters():
        nn.init.normal_(parameter)
    reference = copy.deepcopy(model)
    result = next(iter(rivals(model, torch.empty(example, device=DEVICE))))
    assert result.torch_ops == []
    (product,) = (
        kernel
        for kernel in result.source.split("@triton.jit")
        if "def forward_convolution(" in kernel or "def forward_matmul(" in kernel
    )
    assert product.count("tl.store(") >= 2 and "partial_" in product
    x = tensor(*other, seed=1)
    with torch.no_grad():
        assert_same(result.call(x), reference(x), tolerance=3e-3)


def test_a_norms_mean_is_divided_exactly():
    """The interpreter divides exactly either way. A GPU's 2 ulp would show in a constant row."""
    source = compiled(lambda x: torch.layer_norm(x, x.shape[-1:]), tensor(3, 14)).source
    assert "mean = tl.div_rn(" in source and "mean = total /" not in source
