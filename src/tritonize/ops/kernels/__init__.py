"""The part of each op that is copied into generated files: kernels, plans and launches.

These files use only torch, Triton, `math` and what `runtime` defines, and check no argument.
"""
