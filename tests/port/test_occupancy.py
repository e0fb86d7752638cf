"""Occupancy against the vendors' own calculators."""

import random
import shutil
import subprocess
from pathlib import Path

import pytest
import triton

from tritonize.launches.binary import Binary
from tritonize.port.occupancy import occupancy_of
from tritonize.targets import TARGETS, target_named

HEADERS = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
CALCULATOR = r"""
#include <cstdio>
#include <cuda_occupancy.h>
int main() {
    cudaOccDeviceProp gpu; cudaOccFuncAttributes kernel; cudaOccDeviceState state;
    gpu.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
    gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
    gpu.warpSize = 32; gpu.numSms = 1;
    gpu.sharedMemPerBlock = 48 * 1024; gpu.reservedSharedMemPerBlock = 1024;
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
    int threads; size_t shared;
    while (scanf("%d %d %d %zu %zu %d %d %zu %d", &gpu.computeMajor, &gpu.computeMinor,
                 &gpu.maxThreadsPerMultiprocessor, &gpu.sharedMemPerMultiprocessor,
                 &gpu.sharedMemPerBlockOptin, &kernel.numRegs, &threads, &shared,
                 &kernel.numBlockBarriers) == 9) {
        cudaOccResult out;
        kernel.maxDynamicSharedSizeBytes = shared;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&out, &gpu, &kernel, &state, threads, shared))
            return 1;
        printf("%d %u\n", out.activeBlocksPerMultiprocessor, out.limitingFactors);
    }
}
"""
FACTORS = {"warps": 1, "registers": 2, "shared": 4, "blocks": 8, "barriers": 16}


def binary(registers, threads, shared=0, **more):
    sizes = {"spill_bytes": 0, "parameter_bytes": 0, "shared_bytes": shared}
    return Binary(registers=registers, threads=threads, **sizes, **more)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.skipif(not (HEADERS / "cuda_occupancy.h").exists(), reason="needs NVIDIA's header")
def test_nvidia_occupancy_equals_the_toolkits(tmp_path):
    program = tmp_path / "calculator"
    build = ["g++", "-xc++", "-", f"-I{HEADERS}", "-o", program]
    subprocess.run(build, input=CALCULATOR, text=True, check=True)
    draw, cases, lines = random.Random(0), [], []
    for target in [each for each in TARGETS if each.backend == "cuda"] * 3000:
        shared = min(int(2 ** draw.uniform(0, 18)) - 1, target.shared_per_block)
        registers, threads = int(2 ** draw.uniform(3, 8)), 32 * int(2 ** draw.uniform(0, 5.1))
        barriers = draw.choice((0, 1, 1, 1, 3, 16))
        cases.append((binary(registers, threads, shared, barriers=barriers), target))
        gpu = (32 * target.warps_per_sm, target.shared_per_sm, target.shared_per_block)
        numbers = (*target.capability, *gpu, registers, threads, shared, barriers)
        lines.append(" ".join(map(str, numbers)))
    answers = subprocess.check_output(program, input="\n".join(lines), text=True).splitlines()
    for line, case, answer in zip(lines, cases, answers, strict=True):
        ours = occupancy_of(*case)
        blocks, factors = map(int, answer.split())
        if ours.limiters == ["barriers"]:
            factors &= FACTORS["barriers"]  # The header also names what came second to them.
        assert (ours.blocks, sum(FACTORS[name] for name in ours.limiters)) == (blocks, factors), (
            line
        )


@pytest.mark.parametrize(
    ("registers", "waves"),
    [(64, 8), (65, 7), (72, 7), (80, 6), (96, 5), (128, 4), (168, 3), (257, 1)],
)
def test_amd_waves_on_each_simd(registers, waves):
    assert occupancy_of(binary(registers, 256), target_named("gfx942")).share == waves / 8


def test_shared_and_tensor_memory_limit_blocks():
    both = map(target_named, ("gfx942", "gfx950"))
    old, new = (occupancy_of(binary(32, 256, 32 << 10), target) for target in both)
    assert (old.blocks, old.limiters, new.blocks) == (2, ["shared"], 4)
    found = occupancy_of(binary(32, 128, tensor_memory_columns=256), target_named("b200"))
    assert (found.blocks, found.limiters) == (2, ["tmem"])
