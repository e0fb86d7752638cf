"""What the back end's tests share."""

import torch
from compiling_programs import DEVICE

from tritonize.backend import compile_graph, reports


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend=compile_graph, dynamic=dynamic, options=options or None)


def rand(*shape, grad=False):
    return torch.randn(*shape, device=DEVICE, requires_grad=grad)


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def assert_compiled():
    assert [reason for report in reports() for reason in report.fallbacks] == []
    assert sum(report.kernels for report in reports())


def assert_trains_alike(call, reference, *args, tolerance=1e-4):
    def step(function):
        out = function(*args)
        wanted = [x for x in args if torch.is_tensor(x) and x.requires_grad]
        return out, torch.autograd.grad(out.float().sin().sum(), wanted)

    close(step(call), step(reference), tolerance)


def gated(x, weight):
    gate = (x * weight).sigmoid()
    return gate * x
