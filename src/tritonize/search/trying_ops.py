"""The steps of `tune ops` that run in a worker."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from unittest import mock

import torch

from tritonize.ops.kernels.attention import ATTENTION_HOPPER
from tritonize.problem.errors import user_error
from tritonize.records.retuning import Config
from tritonize.search import attention_cases
from tritonize.search.attention_cases import FORWARD, PAGED, Case
from tritonize.search.attention_trials import Trials
from tritonize.search.choosing import Sample
from tritonize.search.table import Key
from tritonize.search.workloads import Workload


def compile_all(workloads: Sequence[Workload], gpu: str, device: str) -> None:
    with _trials(gpu, device) as trials:
        trials.compile(_cases(workloads))


def time_workload(workload: Workload, gpu: str, device: str) -> list[Sample] | None:
    """None if memory runs out."""
    with contextlib.suppress(torch.OutOfMemoryError), _trials(gpu, device) as trials:
        return [trials.sample(case) for case in _cases([workload])]
    return None


def disagreeing(
    workloads: Sequence[Workload], picks: Mapping[Key, Config], gpu: str, device: str
) -> list[Key]:
    try:
        with _trials(gpu, device) as trials:
            return trials.disagreeing(_cases(workloads), picks)
    except torch.OutOfMemoryError as error:
        raise user_error(error, "comparing results", "Tune at smaller sizes.") from error


@contextlib.contextmanager
def _trials(gpu: str, device: str) -> Iterator[Trials]:
    """The table serves the portable kernels only."""
    with mock.patch.dict(ATTENTION_HOPPER, wanted=False):
        yield Trials(attention_cases.home_of_ops(), gpu, device)


def _cases(workloads: Sequence[Workload]) -> Iterator[Case]:
    for workload in workloads:
        dtype, size = getattr(torch, workload.dtype), workload.head_size
        if not workload.shapes:
            yield from attention_cases.usual_cases(dtype, size)
        elif len(workload.shapes[0]) == 3:
            (batch, heads, _), (pages, page, key_heads, _), _ = workload.shapes
            keys = max(pages // batch, 1) * page
            yield Case(PAGED, dtype, batch, heads, key_heads, 1, keys, size, size, page=page)
        else:
            (batch, heads, queries, _), (_, key_heads, keys, _), v = workload.shapes
            full = Case(FORWARD, dtype, batch, heads, key_heads, queries, keys, size, v[3])
            yield from attention_cases.with_masks_and_gradients(full)
