import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=grad)


def exact(x):
    """On the CPU, whose irfft ignores what it is defined to ignore."""
    wide = x.detach().cpu().to(torch.complex128 if x.is_complex() else torch.float64)
    return wide.requires_grad_(x.requires_grad)


def error(actual, expected):
    assert actual.shape == expected.shape and actual.is_complex() == expected.is_complex()
    return float((exact(actual) - expected).detach().norm() / expected.detach().norm().clamp(1e-30))


def gradient_errors(ours, theirs, *inputs):
    """Of the result, then of each input's gradient."""
    wide = [exact(x) for x in inputs]
    actual, expected = ours(*inputs), theirs(*wide)
    seed = torch.randn_like(actual)
    found = torch.autograd.grad(actual, inputs, seed)
    wanted = torch.autograd.grad(expected, wide, exact(seed))
    return [error(actual, expected), *map(error, found, wanted)]


def replayed(function, *inputs):
    """The result of a CUDA graph, after its floating-point inputs have changed."""
    function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*inputs)
    for x in inputs:
        x.normal_()
    graph.replay()
    return result
