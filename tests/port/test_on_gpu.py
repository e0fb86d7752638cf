"""What `port` predicts without the GPU, against what the GPU's driver says. Run it with -s."""

from pathlib import Path

import pytest
import torch

from tritonize.launches.record import record_launches
from tritonize.port.driver import port
from tritonize.problem.files import import_file
from tritonize.problem.spec import ProblemSpec
from tritonize.targets import RESERVED_SHARED, TARGETS

pytestmark = pytest.mark.gpu
cuda = pytest.importorskip("cuda.bindings.driver")

FILE = Path(__file__).parent / "files" / "varied.py"


@pytest.fixture
def target():
    found = [each for each in TARGETS if each.capability == torch.cuda.get_device_capability()]
    if torch.version.hip or not found:
        pytest.skip("needs one of the NVIDIA targets")
    torch.zeros(1, device="cuda")  # makes the context current
    return found[0]


def checked(status, *values):
    assert status == cuda.CUresult.CUDA_SUCCESS, status
    return values[0] if values else None


def as_the_driver_sees(compiled):
    """Registers, spilled bytes, shared bytes and resident blocks."""
    module = checked(*cuda.cuModuleLoadData(compiled.asm["cubin"]))
    function = checked(*cuda.cuModuleGetFunction(module, compiled.name.encode()))

    def attribute(name):
        return getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")

    registers, spills, static = (
        checked(*cuda.cuFuncGetAttribute(attribute(name), function))
        for name in ("NUM_REGS", "LOCAL_SIZE_BYTES", "SHARED_SIZE_BYTES")
    )
    dynamic, threads = compiled.metadata.shared, 32 * compiled.metadata.num_warps
    opt_in = attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")
    blocks = 0
    if cuda.cuFuncSetAttribute(function, opt_in, dynamic)[0] == cuda.CUresult.CUDA_SUCCESS:
        occupancy = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor
        blocks = checked(*occupancy(function, threads, dynamic))
    checked(*cuda.cuModuleUnload(module))
    return registers, spills, static + dynamic, blocks


def test_predictions_equal_the_drivers(target):
    (result,) = port(ProblemSpec.parse(FILE), [target], search=False).targets
    module = import_file(FILE)
    inputs = [x.cuda() for x in module.get_inputs()]
    launches = record_launches(lambda: module.launch_all(*inputs))
    assert len(launches) == len(result.kernels) >= 20

    print(f"\n{torch.cuda.get_device_name()}, predicted/driver")
    print(f"{'kernel':<30}{'registers':>14}{'spills':>14}{'shared':>14}{'blocks':>14}  limiters")
    wrong = []
    for launch, kernel in zip(launches, result.kernels, strict=True):
        compiled = launch.kernel.warmup(*launch.arguments.values(), grid=(1,), **launch.options)
        predicted = kernel.registers, kernel.spill_bytes, kernel.shared_bytes, kernel.blocks_per_sm
        actual = as_the_driver_sees(compiled)
        name = " ".join(map(str, [kernel.name, *kernel.config.values()]))
        pairs = "".join(f"{f'{a}/{b}':>14}" for a, b in zip(predicted, actual, strict=True))
        print(f"{name:<30}{pairs}  {', '.join(kernel.limiters)}")
        if predicted != actual or kernel.fits != (actual[-1] > 0):
            wrong.append((name, predicted, actual))
    assert not wrong
    limiters = {limiter for kernel in result.kernels for limiter in kernel.limiters}
    assert limiters >= {"warps", "blocks", "registers", "shared"}


def test_the_targets_limits_are_the_devices(target):
    limits = {
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": target.shared_per_sm,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": target.shared_per_block,
        "RESERVED_SHARED_MEMORY_PER_BLOCK": RESERVED_SHARED,
        "MAX_THREADS_PER_MULTIPROCESSOR": 32 * target.warps_per_sm,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": target.blocks_per_sm,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": target.registers_per_sm,
        "MAX_GRID_DIM_Y": target.max_grid[1],
    }
    device = checked(*cuda.cuDeviceGet(torch.cuda.current_device()))
    names = {
        name: getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}") for name in limits
    }
    assert {n: checked(*cuda.cuDeviceGetAttribute(a, device)) for n, a in names.items()} == limits
