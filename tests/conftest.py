import fcntl
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if "gpu" in item.keywords:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Parallel workers share the GPU, but for a test that is marked `alone`."""
    if not torch.cuda.is_available():
        return (yield)
    with open(item.config.inipath) as queue, open(__file__) as gpu:
        fcntl.flock(queue, fcntl.LOCK_EX)  # so that nobody overtakes a test that waits to be alone
        fcntl.flock(gpu, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        try:
            return (yield)
        finally:
            fcntl.flock(gpu, fcntl.LOCK_UN)  # A forked child may still have the file open.
