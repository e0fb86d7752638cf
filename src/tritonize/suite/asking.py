"""What runs in the process of a model's task: the loop of `optimize`, with that model alone."""

from collections.abc import Mapping
from dataclasses import replace

from tritonize.records.measurement import Effort, Judged
from tritonize.records.optimization import Optimization
from tritonize.records.timing import TRITON
from tritonize.search.optimize import optimize
from tritonize.suite.attempts import result_of, spec_of
from tritonize.suite.isolation import Hooks
from tritonize.suite.patterns import pattern_of
from tritonize.suite.task import Result, Task, Writer, short_of_memory


def written(hooks: Hooks, task: Task, env: Mapping[str, str]) -> Result:
    writer, spec = task.writer, spec_of(hooks, task)
    assert writer is not None
    transcript = writer.folder / f"{task.name}.transcript.jsonl"
    transcript.parent.mkdir(parents=True, exist_ok=True)
    outcome = optimize(
        spec,
        seed=task.method.seed,
        target=task.method.target,
        progress=hooks.progress,
        alone=hooks.alone,
        env=env,
        options=task.method.bench_options(),
        generators=replace(writer.generators, transcript=transcript),
    )
    record, brief = outcome.record, outcome.brief
    assert brief is not None
    pattern = pattern_of(brief.ops, any("torch.sparse" in line for line in brief.inputs))
    effort = _effort(writer, record, pattern)
    fields: dict[str, object] = {"contender": writer.name, "llm": effort}
    if record.verdict != "correct" and effort.unanswered:
        fields |= {"checked": "unchecked", "gap": effort.unanswered}
    elif record.verdict == "unverifiable" and record.attempts[-1].verdict != "unverifiable":
        last = record.attempts[-1]  # No file got a verdict from the checker.
        checked = "wrong" if last.verdict in ("wrong", "rejected") else "unchecked"
        fields |= {"checked": checked, "gap": last.detail}
    run = [
        m.model_copy(update=fields) if m.contender == TRITON else m for m in outcome.measurements
    ]
    crowded = short_of_memory([*record.method.notes, *(x.detail for x in record.attempts)])
    return result_of(hooks, task, run, crowded)


def _effort(writer: Writer, record: Optimization, pattern: str) -> Effort:
    run = record.llm
    assert run is not None
    cut_short = run.stopped in ("provider", "interrupted") or not record.attempts
    return writer.effort(
        **run.model_dump(include={"input_tokens", "output_tokens", "estimated", "stopped"}),
        pattern=pattern,
        replies=[
            Judged(round=x.round, sample=x.sample, verdict=x.verdict) for x in record.attempts
        ],
        sandboxed=record.sandbox and record.sandbox.active,
        unanswered=(run.detail or "It gave no reply.") if cut_short else None,
    )
