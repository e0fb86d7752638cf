"""Both SDKs against a real llama-server. It downloads a model, so it runs only when asked to."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from llm.scripted import point_at

from tritonize.llm.model import ContextOverflowError, Message, Prompt
from tritonize.llm.providers import connect
from tritonize.records.transcript import Exchange, read

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not os.environ.get("TRITONIZE_LOCAL_LLM"), reason="set TRITONIZE_LOCAL_LLM=1 to run it"
    ),
    pytest.mark.parametrize("llm", ["openai:local", "anthropic:local"]),
]


@pytest.fixture(scope="module")
def url():
    command = [sys.executable, EXAMPLES / "local_llm.py", "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        try:
            lines = (shlex.split(line)[1].partition("=") for line in script.stdout)
            yield next(value for name, _, value in lines if name == "ANTHROPIC_BASE_URL")
        finally:
            script.terminate()


@pytest.fixture(autouse=True)
def pointed(monkeypatch, url):
    point_at(monkeypatch, url, key="none")
    monkeypatch.setenv("TRITONIZE_REPLY_TOKENS", "150")


def asking(text):
    return Prompt("", [Message("user", text)])


def test_a_cut_reply_and_an_overflow(llm):
    model = connect(llm, None)
    reply = model.ask(asking("Tell a long story about a fox."), 3)
    assert (reply.ending, reply.output_tokens, reply.estimated) == ("cut", 3, False)
    assert reply.text
    with pytest.raises(ContextOverflowError):
        model.ask(asking("word " * 9000), 50)


def test_a_model_that_cannot_write_triton_ends_the_run_cleanly(llm, tmp_path):
    command = [sys.executable, "-m", "tritonize", "optimize", EXAMPLES / "softmax.py", "--json"]
    flags = ["--llm", llm, "--generator", "llm", "--rounds", "2", "--max-tokens", "3500"]
    done = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    record = json.loads(done.stdout)
    assert record["verdict"] != "correct" and not list(tmp_path.glob("*.py"))
    assert record["llm"]["stopped"] in ("rounds", "tokens")
    replies = [x for x in read(tmp_path / "softmax_triton.llm.jsonl") if isinstance(x, Exchange)]
    assert len(replies) == len(record["attempts"]) > 0
    assert 0 < sum(x.input_tokens + x.output_tokens for x in replies) <= 3500
