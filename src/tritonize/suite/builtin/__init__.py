"""The built-in problems. Each file is written at its large size, and is read as text."""

SMALL: dict[str, dict[str, int]] = {
    "s000": {"LENGTH": 32_000},
    "softmax": {"ROWS": 1024, "COLUMNS": 1024},
    "laplacian": {"BATCH": 1, "SIDE": 512},
    "monte_carlo_pi": {"POINTS": 100_000},
    "grouped_gemm": {"GROUPS": 4, "TOKENS": 64, "INNER": 256, "COLUMNS": 256},
    "spmv": {"ROWS": 4096},
    "fft": {"BATCH": 128},
    "transpose": {"SIDE": 512},
    "layer_norm": {"ROWS": 512, "WIDTH": 768},
    "attention": {"BATCH": 1, "HEADS": 4, "TOKENS": 256},
}
"""For each file, the constants of its small size."""
