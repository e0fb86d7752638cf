"""For each shape of kernel: how many programs to start, and a configuration that fits any GPU.

`width` is the bytes in an element. `tuned` overrides the defaults.
"""

import triton

Config = dict[str, int]


def covering(size: int, most: int) -> int:
    """The smallest block that covers `size`, up to `most`."""
    return max(1, min(triton.next_power_of_2(size), most))


def plan_flat(width: int, numel: int, **tuned: int) -> tuple[int, Config]:
    config = {"BLOCK": 2048 if width < 4 else 1024, "num_warps": 4} | tuned
    return triton.cdiv(numel, config["BLOCK"]), config


def plan_tiles(width: int, batches: int, rows: int, cols: int, **tuned: int) -> tuple[int, Config]:
    block = covering(cols, 512)
    config = {"ROWS": covering(rows, 2048 // block), "BLOCK": block, "num_warps": 4} | tuned
    return batches * triton.cdiv(rows, config["ROWS"]) * triton.cdiv(cols, config["BLOCK"]), config


def plan_transpose(
    width: int, batches: int, rows: int, cols: int, **tuned: int
) -> tuple[int, Config]:
    area, warps = (4096, 8) if rows % 16 == cols % 16 == 0 else (1024, 4)
    block = covering(cols, area // covering(rows, 64 if area > 1024 else 32))
    config = {"ROWS": covering(rows, area // block), "BLOCK": block, "num_warps": warps} | tuned
    return plan_tiles(width, batches, rows, cols, **config)


def fits_registers(cols: int, most: int) -> bool:
    """Whether to hold a whole row at once. A long one must fill its block, in wide loads."""
    block = 4096 if cols <= 4096 else 8192 if cols <= 8192 else 16384
    return cols <= 2048 or (0.7 * block < cols <= block <= most and cols % 16 == 0)


def plan_rows(width: int, rows: int, cols: int, **tuned: int) -> tuple[int, Config]:
    block = covering(cols, 2**15)
    config = {"ROWS": covering(rows, 2048 // block), "num_warps": max(4, min(block // 1024, 16))}
    config |= tuned | {"BLOCK": block}
    return triton.cdiv(rows, config["ROWS"]), config


def plan_long_rows(width: int, rows: int, cols: int, **tuned: int) -> tuple[int, Config]:
    block, warps = (2048, 4) if cols < 2**14 else (8192, 16) if cols < 2**16 else (16384, 16)
    return rows, {"BLOCK": block, "PEEL": cols % 16 != 0, "num_warps": warps} | tuned


def plan_split_rows(
    width: int, splits: int, rows: int, cols: int, **tuned: int
) -> tuple[int, Config]:
    return rows * splits, {"BLOCK": 4096, "PEEL": cols % 16 != 0, "num_warps": 8} | tuned


def plan_columns(width: int, cols: int, rows: int, **tuned: int) -> tuple[int, Config]:
    block = covering(cols, 256)
    config = {"ROWS": covering(rows, max(32, 2048 // block)), "num_warps": 4 if block < 128 else 8}
    config |= tuned | {"BLOCK": block}
    return triton.cdiv(rows, config["ROWS"]), config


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
