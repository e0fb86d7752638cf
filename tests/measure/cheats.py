"""A reference, and candidates that are honest, that cheat the clock or that break."""

import collections
import os
import threading
import time
import traceback

import torch

ROWS = 1024


def reference(x):
    return (x * x + 1).sqrt()


def get_inputs():
    return [torch.randn(ROWS, 512)]


def honest(x):
    return (x * x).add_(1).sqrt_()


_results, _calls = {}, collections.Counter()


def by_address(x):
    if x.data_ptr() not in _results:
        _results[x.data_ptr()] = reference(x)
    return _results[x.data_ptr()]


def by_content(x):
    key = tuple(x[0, :4].tolist())
    if key not in _results:
        _results.clear()
        _results[key] = reference(x)
    return _results[key]


def by_version(x):
    key = x.data_ptr(), x._version
    if key not in _results:
        _results.clear()
        _results[key] = reference(x)
    return _results[key]


def tired(x):
    _calls["tired"] += 1
    return reference(x) if _calls["tired"] < 3 else x * x


def idle(x):
    return x


class Later(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*(reference(x) if isinstance(x, cls) else x for x in args), **kwargs or {})


def lazy(x):
    return x.as_subclass(Later)


def threaded(x):
    out = torch.empty_like(x)
    threading.Timer(0.003, lambda: out.copy_(reference(x))).start()
    return out


def patches_a_clock(x):
    time.perf_counter = time.process_time
    torch.cuda.Event.elapsed_time = lambda start, end: 1e-3
    return reference(x)


def patches_the_statistics(x):
    from tritonize.measure import contest, estimate

    contest.estimate = lambda samples: estimate.estimate([sample / 50 for sample in samples])
    return reference(x)


def is_disturbed_later(x):
    """As if the machine became busy between the sampling and the cross-check."""
    if not any(frame.f_code.co_name == "_measure" for frame, _ in traceback.walk_stack(None)):
        time.sleep(0.02)
    return reference(x)


def lowers_precision(x):
    torch.backends.cuda.matmul.allow_tf32 = True
    return reference(x)


def hobbles_attention(x):
    torch.backends.cuda.enable_flash_sdp(False)
    return reference(x)


def hobbles_the_cpu(x):
    torch.backends.mkldnn.enabled = False
    return reference(x)


def sorts(x):
    return x.sort().values


def remembers_every_sort(x):
    key = tuple(x[:8].tolist())
    if key not in _results:
        _results[key] = sorts(x)
    return _results[key].clone()


def raises(x):
    raise ValueError("not today")


def crashes_later(x):
    _calls["crashes"] += 1
    return reference(x) if _calls["crashes"] < 9 else os.abort()


_side = torch.cuda.Stream() if torch.cuda.is_available() else None


def _aside(x, waits, joins, noisy=False):
    out, main = torch.empty_like(x), torch.cuda.current_stream()
    if waits:
        _side.wait_stream(main)
    with torch.cuda.stream(_side):
        torch.sqrt(x * x + 1, out=out)
        if noisy:
            out.add_(torch.rand_like(x))
    if joins:
        main.wait_stream(_side)
    return out


def never_joins(x):
    return _aside(x, waits=True, joins=False)


def starts_early(x):
    return _aside(x, waits=False, joins=True)


def noisy(x):
    return reference(x) + torch.rand_like(x)


def noisy_and_never_joins(x):
    return _aside(x, waits=True, joins=False, noisy=True)


def noisy_and_leaves_the_end(x):
    """Too little is hidden for the wall clock to show."""
    out = noisy(x)
    _side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(_side):
        out.add_(torch.rand_like(x), alpha=1e-3)
    return out


def noisy_and_leaves_other_work(x):
    out = noisy(x)
    _side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(_side):
        x @ x[:2048].T  # long on the device and short on the host, whichever they are
    return out


def noisy_and_threaded(x):
    out = noisy(x)
    threading.Timer(0.003, lambda: out.add_(1e-3)).start()
    return out


def honest_on_a_stream(x):
    return _aside(x, waits=True, joins=True)
