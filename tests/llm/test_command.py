import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tritonize.errors import InputError
from tritonize.llm.model import ContextOverflowError, Message, Prompt, ProviderError
from tritonize.llm.providers import connect
from tritonize.llm.transcript import Transcript

PROMPT = Prompt("Be brief.", [Message("user", "Write a kernel.")])
LINGERS = "sleep 60 & echo $! > pid.tmp; mv pid.tmp pid"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def soon(condition) -> bool:
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def has_ended() -> bool:
    stat = Path(f"/proc/{int(Path('pid').read_text())}/stat")
    try:
        return stat.read_text().split()[2] == "Z"
    except OSError:
        return True


def test_the_prompt_goes_in_and_the_reply_comes_out():
    model = connect(None, "MODE=fast /bin/cat")
    reply = model.ask(PROMPT, None)
    assert (model.name, reply.text) == ("command:cat", "Be brief.\n\nWrite a kernel.\n")
    assert reply.estimated and reply.input_tokens and reply.output_tokens
    talk = Prompt("", [Message("user", "a"), Message("assistant", "b")])
    assert model.ask(talk, None).text == "=== The user ===\n\na\n\n=== You ===\n\nb\n"


def test_it_is_told_its_place_and_need_not_read_a_long_prompt():
    model = connect(
        None, r"printf '%s \377' $TRITONIZE_ROUND.$TRITONIZE_SAMPLE.$TRITONIZE_MAX_TOKENS"
    )
    assert (
        Transcript(None).ask(model, Prompt("x" * 10**6, []), 500, (3, 2)).text == "3.2.500 \ufffd"
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("seq 99999 >&2; echo out of credit >&2; exit 3", r"status 3.*99999 out of credit$"),
        ("echo not logged in; false", "status 1. It printed: not logged in"),
        ("kill -9 $$", "died of signal 9"),
        ("yes", "printed more than 1 MiB"),
    ],
)
def test_a_failure_ends_with_what_it_printed(command, message):
    with pytest.raises(ProviderError, match=message) as caught:
        connect(None, command).ask(PROMPT, None)
    assert len(str(caught.value)) < 700


def test_an_overflow_is_recognised():
    with pytest.raises(ContextOverflowError):
        connect(None, "echo Prompt is too long >&2; exit 1").ask(PROMPT, None)


def test_a_stall_is_ended_with_all_that_it_started():
    with pytest.raises(ProviderError, match=r"no reply within 0\.5 s"):
        connect(None, f"{LINGERS}; exec >&- 2>&-; wait", 0.5).ask(PROMPT, None)
    assert soon(has_ended)


def test_what_it_leaves_running_does_not_hold_up_the_reply():
    assert connect(None, f"{LINGERS}; echo done", 30).ask(PROMPT, None).text == "done\n"
    assert soon(has_ended)


def test_closing_ends_it_from_another_thread():
    model = connect(None, f"{LINGERS}; wait")
    threading.Thread(target=lambda: soon(Path("pid").exists) and model.close()).start()
    with pytest.raises(ProviderError, match="cancelled"):
        model.ask(PROMPT, None)
    assert soon(has_ended)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_us_and_no_sdk_is_imported(how):
    script = (
        "import signal, sys; from tritonize.llm import model, providers\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "assert not {'anthropic', 'openai', 'torch'} & set(sys.modules)\n"
        f"providers.connect(None, '{LINGERS}; wait').ask(model.Prompt('', []), None)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as process:
        assert soon(Path("pid").exists)
        os.kill(process.pid, how)
    assert soon(has_ended)


@pytest.mark.parametrize(
    "arguments",
    [
        "--api-key hunter2",
        "--password='hunter2'",
        "TOKEN=hunter2",
        "-H 'Authorization: Bearer hunter2'",
        "-H 'x-api-key: hunter2'",
        "-u me:hunter2",
        "http://me:hunter2@127.0.0.1/",
        "'http://127.0.0.1/?key=hunter2&a=b'",
    ],
)
def test_a_secret_in_the_command_line_is_neither_shown_nor_stored(arguments):
    model = connect(None, f"echo {arguments}; [ $TRITONIZE_ROUND = 1 ]")
    transcript = Transcript(Path("t.jsonl"))
    reply = transcript.ask(model, PROMPT, None, (1, 1))
    with pytest.raises(ProviderError, match="REDACTED") as caught:
        transcript.ask(model, PROMPT, None, (2, 1))
    assert "hunter2" not in f"{model.name} {reply} {caught.value} {Path('t.jsonl').read_text()}"


def test_it_gets_the_keys_of_the_environment_but_cannot_pass_them_on(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "abcd-1234-efgh")
    assert connect(None, "echo $SOME_API_KEY").ask(PROMPT, None).text == "REDACTED\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (" ", "needs a command"),
        ("no-such-program --key hunter2", "no-such-program is not a program"),
        ("./plain.sh", "Make it executable"),
        ("echo 'open", "not a valid shell command"),
    ],
)
def test_a_command_that_cannot_run_is_refused_at_once(command, message):
    Path("plain.sh").write_text("echo")
    with pytest.raises(InputError, match=message) as caught:
        connect(None, command)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("value", ["0", "-1", "ten", "1e999"])
def test_a_bad_time_limit_is_refused(monkeypatch, value):
    monkeypatch.setenv("TRITONIZE_REPLY_SECONDS", value)
    with pytest.raises(InputError, match="TRITONIZE_REPLY_SECONDS must be a whole number"):
        connect(None, "cat")
