import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tritonize.errors import InputError
from tritonize.llm.model import Message, Prompt, ProviderError, Reply
from tritonize.llm.providers import connect
from tritonize.llm.transcript import Transcript
from tritonize.records.transcript import read

PROMPT = Prompt("Be brief.", [Message("user", "It took 5.1 us.")])


@dataclass
class Counting:
    name: str = "openai:small"
    asked: list = field(default_factory=list)

    def ask(self, prompt, most_tokens):
        self.asked.append(prompt.place)
        ending = "cut" if most_tokens == 20 else "complete"
        return Reply(f"reply {len(self.asked)} \u2028é", ending, 100, 20, thinking="hm")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "t.jsonl"


def test_a_resumed_run_asks_only_for_what_is_missing_though_the_times_differ(path):
    model = Counting()
    first = Transcript(path, "p").ask(model, PROMPT, None, (1, 1))
    again, later = Transcript(path, "p"), Prompt("", [Message("user", "It took 5.2 us.")])
    assert again.ask(model, later, None, (1, 1)) == first
    again.ask(model, later, None, (1, 2))
    assert (model.asked, again.resumed) == ([(1, 1), (1, 2)], {(1, 1)})


def test_another_problem_or_model_gets_no_stale_reply_and_loses_none(path):
    model, other = Counting(), Counting("openai:large")
    for _ in range(2):
        for problem, who in ("p", model), ("q", model), ("p", other):
            Transcript(path, problem).ask(who, PROMPT, None, (1, 1))
    assert (len(model.asked), len(other.asked)) == (2, 1)


def test_two_commands_of_one_program_are_two_models(path):
    replies = [Transcript(path).ask(connect(None, f"echo {x}"), PROMPT, None, (1, 1)) for x in "ab"]
    assert [reply.text for reply in replies] == ["a\n", "b\n"]


def test_a_reply_cut_by_the_cap_is_asked_for_again_once_the_cap_is_raised(path):
    model = Counting()
    for cap, asked in (20, 2), (23, 2), (900, 4), (900, 4):
        transcript = Transcript(path)
        transcript.ask(model, PROMPT, cap, (1, 1))
        transcript.ask(model, PROMPT, None, (2, 1))
        assert len(model.asked) == len(read(path)) == asked


def test_verdicts_and_errors_are_stored(path):
    transcript = Transcript(path)
    transcript.ask(Counting(), PROMPT, None, (1, 1))
    transcript.note((1, 1), {"verdict": "wrong", "us": float("nan"), "file": Path("a.py")})
    with pytest.raises(ProviderError):
        transcript.ask(connect(None, "false"), PROMPT, None, (2, 1))
    reply, note, error = map(json.loads, path.read_text().splitlines())
    assert reply["messages"] == [{"role": "user", "text": "It took 5.1 us."}]
    assert (reply["input_tokens"], reply["output_tokens"]) == (100, 20)
    assert note["reply"] == reply["id"]
    assert note["outcome"] == {"verdict": "wrong", "us": None, "file": "a.py"}
    assert (error["kind"], error["error"]) == ("error", "command:false exited with status 1.")


@pytest.mark.parametrize("kept", [1, 12, 200, -2])
def test_a_cut_line_loses_that_line_only(path, kept):
    model = Counting()
    for sample in 1, 2:
        Transcript(path).ask(model, PROMPT, None, (1, sample))
    first, second = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(first + second[:kept])
    for sample in 1, 2, 1, 2:
        Transcript(path).ask(model, PROMPT, None, (1, sample))
    assert model.asked == [(1, 1), (1, 2), (1, 2)]


def test_runs_at_once_do_not_mix_their_lines(path):
    def run(sample):
        transcript = Transcript(path, str(sample))
        for number in range(1, 6):
            transcript.ask(Counting(), Prompt("x" * 100_000, []), None, (number, sample))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(4)))
    assert len(read(path)) == len(path.read_text().splitlines()) == 20


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"schema":2,"kind":"reply"}\n', "has schema 2, and this tritonize reads schema 1"),
        ('{"schema":1,"run":"a results file"}\n', "not from a transcript"),
        ("import torch\n", "line 1 is not from a transcript"),
        ('\n{"schema":1,"kind":"reply"}\n', "line 2 is damaged: date"),
    ],
)
def test_another_file_is_refused_and_left_alone(tmp_path, text, message):
    (path := tmp_path / "t.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        Transcript(path)
    assert path.read_text() == text


def test_a_place_that_cannot_be_written_is_refused_before_asking(tmp_path):
    (tmp_path / "file").touch()
    for path in tmp_path, tmp_path / "file" / "t.jsonl":
        with pytest.raises(InputError, match="Name another"):
            Transcript(path)
