"""Triton and Inductor each hash their own files, once in every process that compiles."""


def hash_triton() -> None:
    from triton.runtime.cache import triton_key

    triton_key()


def hash_torch() -> None:
    from torch._inductor.codecache import torch_key

    torch_key()
