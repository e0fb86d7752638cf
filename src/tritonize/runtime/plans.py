"""For each shape of kernel: how many programs to start, and a configuration that fits any GPU.

`width` is the bytes in an element. `tuned` overrides the defaults.
"""

import math

import torch
import triton

Config = dict[str, int]


def covering(size: int, most: int) -> int:
    """The smallest block that covers `size`, up to `most`."""
    return max(1, min(triton.next_power_of_2(size), most))


def plan_flat(width: int, numel: int, **tuned: int) -> tuple[int, Config]:
    block = 512 if numel % 16 else 2048 if width < 4 else 1024
    config = {"BLOCK": block, "num_warps": 4} | tuned
    return triton.cdiv(numel, config["BLOCK"]), config


def plan_tiles(width: int, batches: int, rows: int, cols: int, **tuned: int) -> tuple[int, Config]:
    block = covering(cols, 256)
    config = {"ROWS": covering(rows, 1024 // block), "BLOCK": block, "num_warps": 4}
    config |= {"VECTOR": 1 if cols % 16 else 16} | tuned
    return batches * triton.cdiv(rows, config["ROWS"]) * triton.cdiv(cols, config["BLOCK"]), config


def plan_pairs(width: int, batches: int, rows: int, cols: int, **tuned: int) -> tuple[int, Config]:
    block = covering(cols, 256)
    config = {"ROWS": covering(rows, 2048 // block), "BLOCK": block, "num_warps": 4} | tuned
    return batches * triton.cdiv(rows, config["ROWS"]) * triton.cdiv(cols, config["BLOCK"]), config


def plan_transpose(
    width: int, batches: int, rows: int, cols: int, **tuned: int
) -> tuple[int, Config]:
    block = covering(cols, 4096 // covering(rows, 64))
    config = {"ROWS": covering(rows, 4096 // block), "BLOCK": block, "num_warps": 8} | tuned
    return batches * triton.cdiv(rows, config["ROWS"]) * triton.cdiv(cols, config["BLOCK"]), config


def plan_window_tiles(
    width: int, batches: int, rows: int, cols: int, **tuned: int
) -> tuple[int, Config]:
    # Each element takes many loads, so a thread has registers for only a few.
    block = covering(cols, 64 if cols < 1024 else 256)
    config = {"ROWS": covering(rows, 256 // block), "BLOCK": block, "VECTOR": 1, "num_warps": 4}
    return plan_tiles(width, batches, rows, cols, **config | tuned)


def plan_window_transpose(
    width: int, batches: int, rows: int, cols: int, **tuned: int
) -> tuple[int, Config]:
    down = covering(rows, 1024 // covering(cols, 32))
    config = {"ROWS": down, "BLOCK": covering(cols, 1024 // down)}
    return plan_transpose(width, batches, rows, cols, **config | tuned)


def fits_registers(cols: int, most: int) -> bool:
    """Whether to hold a whole row at once. A long one must fill its block, in wide loads."""
    block = 4096 if cols <= 4096 else 8192 if cols <= 8192 else 16384
    return cols <= 2048 or (0.7 * block < cols <= block <= most and cols % 16 == 0)


def plan_rows(width: int, rows: int, cols: int, **tuned: int) -> tuple[int, Config]:
    block = covering(cols, 2**15)
    config = {"ROWS": covering(rows, 2048 // block), "num_warps": max(4, min(block // 1024, 16))}
    config |= tuned | {"BLOCK": block}
    return triton.cdiv(rows, config["ROWS"]), config


def plan_window_rows(width: int, rows: int, cols: int, **tuned: int) -> tuple[int, Config]:
    block = covering(cols, 2**15)
    config = {"ROWS": covering(rows, 512 // block), "num_warps": max(4, min(block // 256, 16))}
    return plan_rows(width, rows, cols, **config | tuned)


def row_alignment(cols: int) -> Config:
    return {"ALIGN": math.gcd(cols, 16), "PEEL": cols % 4 != 0}


def plan_long_rows(width: int, rows: int, cols: int, **tuned: int) -> tuple[int, Config]:
    # Longer rows get larger blocks, so that fewer are in flight and L2 holds them between passes.
    block = 2048 if cols < 6144 else 4096 if cols < 2**14 else 16384 if cols < 2**16 else 32768
    warps = min(block // 1024, 16 if torch.version.hip else 32)
    return rows, {"BLOCK": block, "num_warps": warps} | tuned | row_alignment(cols)


def plan_split_rows(
    width: int, splits: int, rows: int, cols: int, **tuned: int
) -> tuple[int, Config]:
    return rows * splits, {"BLOCK": 2048, "num_warps": 4} | tuned | row_alignment(cols)


def plan_sweep(width: int, shares: int, rows: int, cols: int, **tuned: int) -> tuple[int, Config]:
    # With 16 elements a thread, a multiprocessor has registers for 16 warps.
    block = covering(cols, 2**13)
    config = {"ROWS": covering(rows, 2048 // block), "STAGES": 3, "num_warps": max(block // 512, 4)}
    return shares, config | tuned | {"BLOCK": block}


def plan_long_sweep(
    width: int, shares: int, rows: int, cols: int, **tuned: int
) -> tuple[int, Config]:
    return shares, {"BLOCK": 8192, "num_warps": 16} | tuned | row_alignment(cols)


def plan_columns(width: int, cols: int, rows: int, **tuned: int) -> tuple[int, Config]:
    block = covering(cols, 256)
    config = {"ROWS": covering(rows, max(32, 2048 // block)), "num_warps": 4 if block < 128 else 8}
    config |= tuned | {"BLOCK": block}
    return triton.cdiv(rows, config["ROWS"]), config


def plan_window_columns(width: int, cols: int, rows: int, **tuned: int) -> tuple[int, Config]:
    block = covering(cols, 256)
    config = {"ROWS": covering(rows, max(16, 512 // block)), "num_warps": 4 if block < 64 else 8}
    return plan_columns(width, cols, rows, **config | tuned)


def plan_long_columns(width: int, cols: int, rows: int, **tuned: int) -> tuple[int, Config]:
    across = covering(rows, 128 if rows > 2**16 else 32)
    config = {"ROWS": across, "BLOCK": 2048 // across, "num_warps": 8} | tuned
    return triton.cdiv(rows, config["ROWS"]), config


def plan_split_columns(
    width: int, splits: int, cols: int, rows: int, **tuned: int
) -> tuple[int, Config]:
    across = covering(rows, 128)
    config = {"ROWS": across, "BLOCK": 2048 // across, "num_warps": 4} | tuned
    return triton.cdiv(rows, config["ROWS"]) * splits, config


def plan_scan_rows(width: int, rows: int, cols: int, **tuned: int) -> tuple[int, Config]:
    # Triton's reversed scans can be wrong in a tile that has fewer elements than threads.
    block = covering(max(cols, 256) if rows == 1 else cols, 4096)
    config = {"ROWS": max(1024 // block, 1), "num_warps": 4 if block <= 1024 else 8}
    config |= tuned | {"BLOCK": block}
    return triton.cdiv(rows, config["ROWS"]), config


def plan_scan_columns(width: int, cols: int, rows: int, **tuned: int) -> tuple[int, Config]:
    block = covering(cols, 64)
    config = {"ROWS": 2048 // block, "num_warps": 4} | tuned | {"BLOCK": block}
    return triton.cdiv(rows, config["ROWS"]), config


def plan_scan_long_rows(width: int, rows: int, cols: int, **tuned: int) -> tuple[int, Config]:
    # With few rows, only larger blocks keep enough loads in flight.
    block = 2048 if rows >= 1024 or cols < 2**14 else 8192
    config = {"BLOCK": block, "num_warps": 4 if block == 2048 else 16}
    return rows, config | tuned | {"ALIGN": math.gcd(cols, 16)}


def plan_scan_long_columns(width: int, cols: int, rows: int, **tuned: int) -> tuple[int, Config]:
    # Narrower tiles make more programs, down to the 32 bytes that memory delivers at once.
    across = covering(rows, max(32 // width, covering(rows // 512, 64)))
    config = {"ROWS": across, "BLOCK": min(2048 // across, 256), "num_warps": 4} | tuned
    return triton.cdiv(rows, config["ROWS"]), config
