"""The ways in which launchers reach a kernel."""

import torch
import triton
import triton.language as tl
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

DEVICE = driver.active.get_active_torch_device()
PROPERTIES = driver.active.utils.get_device_properties(DEVICE.index)
MAJOR = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 0


@triton.jit
def copy(x, out, n, BLOCK: tl.constexpr = 128, TAG: tl.constexpr = None):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n), mask=i < n)


@triton.jit
def helper(x):
    tl.store(x, 0.0)


@triton.jit
def forgotten(x):
    helper(x)


def asks(x):
    assert x.is_cuda and x.device == DEVICE and x.get_device() == 0
    with torch.cuda.device(x.device):
        name = torch.cuda.get_device_properties(x.device).name
    arch = driver.active.get_current_target().arch
    tag = f"{MAJOR} {bool(torch.version.hip)} {arch} {name}"
    copy[(1,)](x, torch.empty(128, device="cuda"), 128, TAG=tag)


def warms_up(x):
    kernel = copy.warmup(x, x, 128, grid=(1,))
    kernel._init_handles()
    assert kernel.n_regs > 0 and kernel.metadata.shared == 0
    kernel[(PROPERTIES["multiprocessor_count"], 1, 1)](x, x, 128, 128, None)


def reads_values(x):
    copy[(1,)](x, x, int((x * 0 + 48)[0].item()))


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        copy[(1,)](x, out := torch.empty_like(x), 128)
        return out

    @staticmethod
    def backward(ctx, grad):
        assert grad.is_cuda
        copy[(1,)](grad, out := torch.empty(grad.shape, device="cuda"), 128, TAG="back")
        return out


differentiable = Twice.apply


@torch.library.custom_op("port_habits::copied", mutates_args=(), device_types="cuda")
def copied(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    copy[(1,)](x, out := torch.empty_like(x), 128)
    return out


copied.register_fake(lambda x: torch.empty_like(x))


def through_an_operator(x):
    return copied(x)


def _resize(arguments):
    arguments["source"].block_shape = [arguments["ROWS"], 32]


@triton.autotune([triton.Config({"ROWS": n}, pre_hook=_resize) for n in (8, 16)], key=[])
@triton.heuristics({"HALF": lambda arguments: arguments["ROWS"] // 2})
@triton.jit
def tiles(source, out, ROWS: tl.constexpr, HALF: tl.constexpr):
    target = tl.make_tensor_descriptor(out, [32, 32], [32, 1], [ROWS, 32])
    target.store([0, 0], source.load([0, 0]))


def describes(x):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    tiles[(1,)](TensorDescriptor.from_tensor(x.view(32, 32), [1, 32]), torch.empty_like(x))


def everything(x):
    for launcher in (asks, warms_up, describes):
        launcher(x)
    return differentiable(through_an_operator(x))


def get_inputs():
    return [torch.randn(1024)]
