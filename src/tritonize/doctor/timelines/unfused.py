"""The rule for chains of small kernels, each of which makes its own trip through memory."""

from collections.abc import Iterator

from tritonize.doctor.timelines.breakdown import SYNC, Breakdown
from tritonize.doctor.timelines.chains import SHORTEST, Chain, Chains, find_chains
from tritonize.doctor.timelines.problem import inputs, outputs, problem_text
from tritonize.doctor.timelines.run import Run
from tritonize.doctor.timelines.wording import Found
from tritonize.records.figures import counted, duration

# A model spreads this fault over several chains, so they are judged together first.
_LEAST_TOGETHER, _LEAST_EACH = 0.05, 0.02
_LEAST_US = 100
_MOST_CHAINS, _MOST_COMPARED = 4, 256
_TRAINING = (
    "The saving includes the backward pass: for training, use `tritonize optimize --backward`."
)
_FUSED_OPTIMIZER = 0.4
"""Adam passes over its tensors about 18 times op by op, and 7 times when fused."""


def unfused(run: Run, parts: Breakdown) -> Iterator[Found]:
    found = find_chains(run, [wait.end for wait in parts.waits if wait.cause == SYNC])
    chains = sorted(found.chains.values(), key=_saving, reverse=True)
    optimizer = list(_optimizer(run, found))
    together = sum(map(_saving, chains)) + sum(each.saving_us or 0 for each in optimizer)
    if together < _LEAST_TOGETHER * parts.judged:
        return
    best = _with_twins(run, chains[:_MOST_COMPARED])[:_MOST_CHAINS]
    for each in (*(_describe(run, twins, parts) for twins in best), *optimizer):
        if (each.saving_us or 0) >= max(_LEAST_US, _LEAST_EACH * parts.judged):
            yield each


def _with_twins(run: Run, chains: list[Chain]) -> list[list[Chain]]:
    """One piece of code makes several chains, as a norm does with and without a residual."""
    by_code: dict[object, list[list[Chain]]] = {}
    for chain in chains:
        groups = by_code.setdefault((run.location(chain.call), chain.idioms), [])
        if twins := next((group for group in groups if _alike(group[0], chain)), None):
            twins.append(chain)
        else:
            groups.append([chain])
    every = [twins for groups in by_code.values() for twins in groups]
    return sorted(every, key=lambda twins: sum(map(_saving, twins)), reverse=True)


def _alike(one: Chain, other: Chain) -> bool:
    """The same arithmetic, but for a few ops at its ends."""
    short, long = sorted((one.arithmetic, other.arithmetic), key=len)
    more = len(long) - len(short)
    inside = (long[start : start + len(short)] for start in range(more + 1))
    return 2 * more <= len(short) and short in inside


def _saving(chain: Chain) -> float:
    """One kernel still reads the inputs and writes the results, and is no faster than any op."""
    fused = chain.longest
    if values := chain.values:
        moved = sum(each.tensor.bytes for value in values for each in (value, *value.sources))
        needed = sum(value.tensor.bytes for value in inputs(values) + outputs(values))
        fused = min(chain.time, max(fused, chain.time * needed / max(moved, 1)))
    # A fused backward pass reads the inputs and a gradient, and writes gradients.
    return chain.time - fused + max(0.0, chain.backward_time - 1.5 * fused)


def _describe(run: Run, twins: list[Chain], parts: Breakdown) -> Found:
    chain, *others = twins
    trained = any(each.backward_kernels for each in twins)
    names = ", ".join(chain.names[:12]) + (", ..." if len(chain.names) > 12 else "")
    known = " and ".join(chain.idioms)
    evidence = (
        f"{counted(chain.kernels, 'kernel')} in a row"
        + (f" on {chain.tensor}" if chain.tensor else "")
        + f" each make a trip through memory. The chain ran {counted(chain.runs, 'time')}, for "
        f"{duration(chain.time)} of {duration(parts.judged)}"
    )
    if chain.backward_kernels:
        evidence += (
            f", and its backward pass took {duration(chain.backward_time)} more in "
            f"{counted(chain.backward_kernels, 'kernel')}"
        )
    if others:
        evidence += (
            ". With other sizes, types or neighbours it ran "
            f"{counted(sum(each.runs for each in others), 'more time')}, for "
            f"{duration(sum(each.time + each.backward_time for each in others))}"
        )
    if chain.values:
        advice = (
            "Fuse them into one kernel: compare the problem file with your code, then give it to "
            "`tritonize optimize`."
        )
    else:
        advice = (
            "Fuse them into one kernel: give the function to `tritonize optimize`. From a PyTorch "
            "trace with `record_shapes=True` and `with_stack=True`, the doctor writes that problem "
            "file and names the line."
        )
    if trained:
        advice += f" {_TRAINING}"
    return Found(
        f"{known}: {names}" if known else names,
        evidence + ".",
        advice,
        sum(map(_saving, twins)),
        run.location(chain.call),
        problem_text(chain.values, trained) if chain.values else None,
    )


def _optimizer(run: Run, found: Chains) -> Iterator[Found]:
    work = run.timeline.work
    names = {work.name[index] for index in found.optimizer}
    if len(names) < SHORTEST or any("Fused" in name for name in names):
        return
    time = sum(map(work.length, found.optimizer))
    yield Found(
        found.optimizer_name[:80],
        f"The optimiser runs {counted(len(found.optimizer), 'elementwise kernel')} of "
        f"{len(names)} kinds, for {duration(time)}. Each passes over parameters or their state.",
        "Pass `fused=True` to Adam, AdamW, SGD or Adagrad. Wrap the `step` of another optimiser in "
        "`torch.compile`.",
        time * (1 - _FUSED_OPTIMIZER),
        run.location(run.launch[found.optimizer[0]]),
    )
