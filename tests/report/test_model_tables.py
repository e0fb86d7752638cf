"""Models side by side, from made-up records."""

import io
import json

from report.invented import NO_GPU, run
from rich.console import Console

from tritonize.records import store
from tritonize.records.measurement import Effort, Judged
from tritonize.report.page import render_page
from tritonize.report.summary import summarize, summary_report


def by(model, problem, verdicts, time=100.0, unanswered=None, samples=1, **shared):
    effort = Effort(
        pattern={"add": "elementwise"}.get(problem, "reduction"),
        rounds=3,
        samples=samples,
        replies=[
            Judged(round=1 + n // samples, sample=1 + n % samples, verdict=verdict)
            for n, verdict in enumerate(verdicts)
        ],
        input_tokens=1000 * len(verdicts),
        output_tokens=100 * len(verdicts),
        unanswered=unanswered,
    )
    right = "correct" in verdicts
    fields = {"contender": model, "llm": effort, "checked": "correct" if right else "wrong"}
    rows = run(triton=time if right else None, problem=problem, run=model + problem, **shared)
    return [*rows[:-1], rows[-1].model_copy(update=fields)]


def records():
    return [
        *(row for name in ("add", "sum", "max") for row in run(problem=name, run=name)),
        *by("a", "add", ["correct"]),
        *by("a", "sum", ["wrong", "correct"], time=400.0),
        *by("a", "max", ["no-code", "wrong", "wrong"]),
        *by("b", "add", ["wrong", "correct"], samples=2),
        *by("b", "sum", ["wrong"], unanswered="The provider is overloaded."),
    ]


def text_of(measurements):
    console = Console(file=io.StringIO(), width=100)
    console.print(*summary_report(summarize(measurements)), sep="\n")
    return console.file.getvalue()


def test_shares_are_of_the_problems_that_were_answered():
    summary = summarize(records())
    a, b, ours = summary.models[0].scores
    assert [(s.first_try, s.first_round, s.correct, s.problems) for s in (a, b, ours)] == [
        (1, 1, 2, 3),
        (0, 1, 1, 1),
        (None, None, 3, 3),
    ]
    assert [score.against[0].fast_1 for score in (a, b, ours)] == [1 / 3, 1, 1]
    assert (b.unanswered, b.input_tokens, b.output_tokens) == (2, 3000, 300)
    standing = next(standing for standing in summary.standings if standing.contender == "b")
    assert (standing.problems, standing.failures) == (1, {})
    patterns = {p.name: [s.correct for s in p.scores] for p in summary.models[0].patterns}
    assert patterns == {"elementwise": [1, 1, 1], "reduction": [1, 0, 2]}


def test_the_terminal_and_the_page_say_what_limits_the_comparison():
    for text in (text_of(records()), render_page(records())):
        assert "b has no answer to 2 of 3" in text
        assert "differ in --rounds, --samples or --max-tokens" in text
        assert "3 wrong, 2 correct, 1 no-code" in text


def test_without_a_gpu_there_is_no_speed_and_a_name_stays_text():
    rows = by("<b>[red]\x1b", "add", ["correct"], machine=NO_GPU)
    text, page = text_of(rows), render_page(rows)
    assert "<b>[red]\ufffd" in text
    assert "&lt;b&gt;[red]\ufffd" in page
    assert "<b>[red]" not in page
    assert "fast_1" not in text + page


def test_records_from_before_models_still_open(tmp_path):
    lines = [json.dumps({"schema": 1, **m.model_dump(mode="json", exclude={"llm"})}) for m in run()]
    (tmp_path / "old.jsonl").write_text("\n".join(lines) + "\n")
    assert store.read([tmp_path / "old.jsonl"], print) == run()
    assert summarize(run()).models == []
