import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from itertools import product
from pathlib import Path

import pytest
import torch

from tritonize.errors import InputError
from tritonize.worker import Worker, WorkerError
from tritonize.worker.futures import in_thread


@pytest.fixture(scope="module")
def worker():
    with Worker({"TRITON_INTERPRET": "0", "COLOUR": "green"}) as worker:
        yield worker


def failure(worker, function, *args, timeout=None):
    with pytest.raises(WorkerError) as caught:
        worker.call(function, *args, timeout=timeout)
    return caught.value


def ends_soon(pid):
    """Whether the process goes, or is left as a zombie for an init that does not reap."""
    for _ in range(500):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        time.sleep(0.01)
    return False


def start_grandchild():
    return subprocess.Popen(["sleep", "60"]).pid


def test_calls_share_one_other_process_and_run_in_order(worker):
    first = worker.submit(lambda: setattr(sys, "remembered", os.getpid()))
    assert worker.call(lambda: sys.remembered) == worker.call("os:getpid") != os.getpid()
    assert first.done()
    assert worker.call("os:getenv", "COLOUR") == "green"


def test_large_empty_and_unusual_tensors_travel(worker):
    tensors = [
        torch.randn(1 << 22),
        torch.empty(0, 3),
        torch.tensor(True),
        torch.eye(3).to_sparse(),
    ]
    for sent, back in zip(tensors, worker.call(lambda value: value, tensors), strict=True):
        torch.testing.assert_close(back, sent, rtol=0, atol=0)


def test_exceptions_leave_the_child_alive(worker):
    def refuse():
        raise InputError("bad input")

    pid = worker.call("os:getpid")
    with pytest.raises(InputError, match=r"^bad input$"):
        worker.call(refuse)
    error = failure(worker, lambda: 1 / 0)
    assert (error.kind, error.cause) == ("exception", "ZeroDivisionError: division by zero")
    assert "test_worker.py" in error.traceback
    assert failure(worker, sys.exit, 3).kind == "exit"
    assert "pickle" in failure(worker, lambda: (n for n in ())).cause
    assert "EOFError" in failure(worker, input).cause
    assert worker.call("os:getpid") == pid


def test_a_flood_of_output_neither_blocks_nor_shows(worker, capfd):
    def flood():
        for _ in range(50):
            os.write(1, b"\xff" * 1_000_000)
            print("x" * 1_000_000, file=sys.stderr)
        raise ValueError

    assert 0 < len(failure(worker, flood, timeout=30).output) <= 8192
    assert capfd.readouterr() == ("", "")


def test_a_segfault_is_reported_with_its_line_and_the_next_call_works(worker):
    crash = worker.submit(lambda: ctypes.string_at(0))
    after = worker.submit("os:getenv", "COLOUR")
    error = crash.exception()
    assert (error.kind, "Segmentation fault" in error.cause) == ("crash", True)
    assert "test_worker.py" in error.details
    assert after.result() == "green"


def test_an_abrupt_exit_is_reported_with_its_last_words(worker):
    error = failure(worker, lambda: (print("no licence"), os._exit(7)))
    assert error.kind == "exit"
    assert error.cause == "the worker exited with status 7 after printing: no licence"


def test_a_timeout_leaves_out_start_up_and_ends_all_descendants(worker):
    pids = worker.call(lambda: (os.getpid(), start_grandchild()), timeout=1)
    assert failure(worker, time.sleep, 60, timeout=0.1).kind == "timeout"
    assert all(map(ends_soon, pids))


def test_closing_does_not_wait_for_calls():
    with Worker() as worker:
        futures = [worker.submit(time.sleep, 60) for _ in range(2)]
    assert futures[0].done()
    assert futures[1].cancelled()
    with pytest.raises(RuntimeError, match="closed"):
        worker.call("os:getpid")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_no_child_outlives_its_parent(ending):
    script = """
        import os, signal, subprocess, sys
        from tritonize.worker import Worker

        signal.signal(signal.SIGINT, signal.default_int_handler)
        worker = Worker()
        pids = worker.call(lambda: (os.getpid(), subprocess.Popen(["sleep", "60"]).pid))
        print(*pids, int("torch" in sys.modules), flush=True)
        worker.call("time:sleep", 60)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        child, grandchild, parent_has_torch = map(int, parent.stdout.readline().split())
        parent.send_signal(ending)
        assert parent.wait(10) == -ending
    assert ends_soon(child)
    assert ends_soon(grandchild)
    assert not parent_has_torch


def test_ctrl_c_that_does_not_wake_the_main_thread_still_ends_a_wait():
    """As when it comes just before the wait begins, which a test cannot arrange."""
    before, over = signal.signal(signal.SIGINT, signal.default_int_handler), threading.Event()

    def interrupt():
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    with Worker() as worker:
        futures = [worker.submit(time.sleep, 20), in_thread(lambda: over.wait(20))]
        try:
            for future, wait, timeout in product(futures, ["result", "exception"], [None, 60]):
                with pytest.raises(KeyboardInterrupt):
                    threading.Timer(0.05, interrupt).start()
                    getattr(future, wait)(timeout)
                assert not future.done()
        finally:
            signal.signal(signal.SIGINT, before)
            over.set()


def test_a_wait_times_out_and_is_told_from_a_call_that_does():
    over = threading.Event()
    waiting, start = in_thread(lambda: over.wait(20)), time.monotonic()
    with pytest.raises(TimeoutError):
        waiting.result(0.5)
    assert time.monotonic() - start >= 0.5
    over.set()
    assert waiting.result() is True

    def late():
        raise TimeoutError("its own")

    with pytest.raises(TimeoutError, match="its own"):
        in_thread(late).result()


def test_without_isolation_calls_run_here_and_fail_alike():
    with Worker({"COLOUR": "red"}, isolate=False) as worker:
        assert worker.call(lambda: (os.getpid(), os.getenv("COLOUR"))) == (os.getpid(), "red")
        assert "COLOUR" not in os.environ
        assert isinstance(failure(worker, lambda: 1 / 0).__cause__, ZeroDivisionError)


@pytest.mark.gpu
def test_a_broken_cuda_context_gets_a_new_child(worker):
    def out_of_bounds():
        return torch.ones(2, device="cuda")[torch.tensor([9], device="cuda")].item()

    assert "assert" in failure(worker, out_of_bounds).cause
    assert worker.call(lambda: torch.ones(2, device="cuda").sum().item()) == 2


def test_only_an_unused_worker_preloads_and_its_collector_goes_on():
    with Worker() as worker:
        worker.preload("wave", "no_such_module")
        worker.preload("colorsys")
        loaded = "[name in __import__('sys').modules for name in ('wave', 'colorsys')]"
        assert worker.call("builtins:eval", loaded) == [True, False]
        assert worker.call("gc:isenabled") and worker.call("gc:get_freeze_count")
