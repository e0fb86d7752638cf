import base64
import json
import sys
import threading
import time
import traceback

import pytest
from llm.scripted import KEY, Fail, Raw, Say, Stall, events, serving

from tritonize.errors import InputError
from tritonize.llm.model import ContextOverflowError, Message, Prompt, ProviderError, Reply
from tritonize.llm.providers import connect
from tritonize.llm.transcript import Transcript

PROMPT = Prompt("Be brief.", [Message("user", "Write a kernel.")])
OPENAI, ANTHROPIC = "openai:qwen3:8b", "anthropic:some-model"
both = pytest.mark.parametrize("llm", [OPENAI, ANTHROPIC])


@pytest.fixture
def ask(monkeypatch):
    """Returns the reply or the error, and the requests that the server got."""

    def run(llm, *steps, most_tokens=None, timeout=30, prompt=PROMPT, **env):
        with serving(monkeypatch, *steps) as server:
            for name, value in env.items():
                monkeypatch.setenv(name, value)
            try:
                return connect(llm, None, timeout).ask(prompt, most_tokens), server.requests
            except ProviderError as error:
                return error, server.requests

    return run


def test_a_chat_completion_is_asked_for_as_local_servers_take_it(ask):
    reply, [request] = ask(OPENAI, "hello", most_tokens=300)
    assert reply == Reply("hello", "complete", 100, 20)
    assert request.path == "/v1/chat/completions"
    assert request.headers["authorization"] == f"Bearer {KEY}"
    assert request.body == {
        "model": "qwen3:8b",
        "max_tokens": 300,
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Write a kernel."},
        ],
    }


def test_a_message_has_its_system_prompt_apart_and_no_empty_turn(ask):
    turns = [Message("user", "a"), Message("assistant", ""), Message("user", "b")]
    reply, [request] = ask(ANTHROPIC, "hello", most_tokens=10**6, prompt=Prompt("Hi.", turns))
    assert reply == Reply("hello", "complete", 100, 20)
    assert request.path == "/v1/messages"
    assert (request.body["system"], request.body["max_tokens"]) == ("Hi.", 20_000)
    assert all(turn["content"] for turn in request.body["messages"])


@both
@pytest.mark.parametrize(
    ("said", "reply"),
    [
        (Say("code", thinking="hm"), Reply("code", "complete", 100, 20, thinking="hm")),
        (Say("<think>hm</think>\ncode"), Reply("code", "complete", 100, 20, thinking="hm")),
        (Say("", "cut", thinking="hm"), Reply("", "cut", 100, 20, thinking="hm")),
        (Say("def f(", "cut"), Reply("def f(", "cut", 100, 20)),
        (Say("No.", "refused"), Reply("No.", "refused", 100, 20)),
        (Say("a\ud800b", tokens=None), Reply("a?b", "complete", 8, 1, estimated=True)),
    ],
)
def test_kinds_of_reply(ask, llm, said, reply):
    assert ask(llm, said)[0] == reply


def test_a_long_message_is_streamed_and_a_broken_stream_is_no_reply(ask):
    said, long = Say("code", thinking="hm"), {"TRITONIZE_REPLY_TOKENS": "64000"}
    reply, [request] = ask(ANTHROPIC, said, **long)
    assert reply == Reply("code", "complete", 100, 20, thinking="hm")
    assert (request.body["stream"], request.body["max_tokens"]) == (True, 64_000)
    half = "".join(events(said)[:-3])
    overloaded = 'event: error\ndata: {"type": "error", "error": {"message": "Overloaded"}}\n\n'
    for body, cause in (half, "stream ended"), (half + overloaded, "broke off: Overloaded"):
        error, _ = ask(ANTHROPIC, Raw(body, content_type="text/event-stream"), **long)
        assert cause in str(error)


@both
def test_a_wrong_key_is_not_tried_again_or_repeated(ask, llm):
    error, requests = ask(llm, Fail(401, f"Incorrect API key: {KEY}\x1b[2J"))
    assert len(requests) == 1
    assert "401: Incorrect API key: REDACTED. Check " in str(error)
    assert f"{llm.partition(':')[0].upper()}_API_KEY" in str(error)
    assert KEY not in "".join(traceback.format_exception(error))


@both
def test_the_sdk_waits_as_retry_after_says(ask, llm):
    times = []

    def timed(step):
        return lambda _: times.append(time.monotonic()) or step

    reply, _ = ask(llm, timed(Fail(429, headers={"retry-after": "0.6"})), timed("hello"))
    assert reply.text == "hello"
    assert times[1] - times[0] >= 0.6  # its own first delay is at most 0.5


@both
@pytest.mark.parametrize("status", [429, 529])
def test_only_the_sdk_retries(ask, llm, status):
    error, requests = ask(llm, Fail(status, "Too many tokens for this context window today"))
    assert type(error) is ProviderError and f"answered {status}" in str(error)
    assert len(requests) == 1 + sys.modules[llm.partition(":")[0]].DEFAULT_MAX_RETRIES


@both
@pytest.mark.parametrize(
    "step", [Stall(), Stall(trickle=True), Fail(429, headers={"retry-after": "100"})]
)
def test_a_stall_ends_at_the_timeout(ask, llm, step):
    error, requests = ask(llm, step, timeout=0.3)
    assert "no reply within 0.3 s" in str(error)
    assert len(requests) <= 1


def test_closing_ends_a_request_in_another_thread(monkeypatch):
    with serving(monkeypatch, Stall()):
        model = connect(OPENAI, None, 60)
        threading.Timer(0.1, model.close).start()
        with pytest.raises(ProviderError, match="cancelled"):
            model.ask(PROMPT, None)


VLLM = "This model's maximum context length is 8192 tokens"


@both
@pytest.mark.parametrize(
    "step",
    [
        Fail(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        Fail(400, f"{VLLM}. However, your messages resulted in 9000 tokens."),
        Raw('{"error": {"message": "Too much.", "code": "context_length_exceeded"}}', 400),
        Fail(400, "request (9020 tokens) exceeds the available context size (8192 tokens)"),
        Raw(json.dumps({"message": f"{VLLM}. However, your request has 9000 input tokens."}), 400),
        Fail(400, f"{VLLM}. However, you requested 28000 tokens (8000 in the messages, 20000 in"),
        Raw("<h1>413 Request Entity Too Large</h1>", 413, "text/html"),
    ],
)
def test_a_context_overflow(ask, llm, step):
    error, requests = ask(llm, step)
    assert isinstance(error, ContextOverflowError)
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("llm", "objection", "limit"),
    [
        (ANTHROPIC, "max_tokens: 20000 > 8192, which is the maximum allowed number", 8192),
        (ANTHROPIC, "input length and `max_tokens` exceed context limit: 900 + 20000 > 9000", 8100),
        (
            OPENAI,
            "max_tokens is too large. This model supports at most 4096 completion tokens",
            4096,
        ),
        (OPENAI, f"{VLLM}. However, you requested 20192 tokens (192 in the messages, 20000", 8000),
        (
            OPENAI,
            f"'max_tokens' or 'max_completion_tokens' is too large: 20000. {VLLM} "
            "and your request has 1192 input tokens (20000 > 8192 - 1192).",
            7000,
        ),
        (OPENAI, f"{VLLM}. However, you requested 20000 output tokens and your prompt", 10_000),
    ],
)
def test_a_lower_output_limit_is_met(ask, llm, objection, limit):
    reply, requests = ask(llm, Fail(400, objection), "hello")
    assert reply.text == "hello"
    assert [request.body["max_tokens"] for request in requests] == [20_000, limit]


def test_lowering_the_limit_ends_where_no_kernel_would_fit(ask):
    error, requests = ask(OPENAI, Fail(400, f"{VLLM}. However, you requested 99 output tokens"))
    assert isinstance(error, ContextOverflowError)
    assert requests[-1].body["max_tokens"] == 625


def test_the_newer_field_is_used_from_when_the_older_is_refused(monkeypatch):
    objection = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    with serving(monkeypatch, Fail(400, objection), "hello") as server:
        model = connect(OPENAI, None)
        assert [model.ask(PROMPT, 700).text for _ in range(2)] == ["hello", "hello"]
    limits = [
        (x.body.get("max_tokens"), x.body.get("max_completion_tokens")) for x in server.requests
    ]
    assert limits == [(700, None), (None, 700), (None, 700)]


@both
@pytest.mark.parametrize(
    "step",
    [
        Raw("<html>Sign in</html>", content_type="text/html"),
        Raw('{"choices": ['),
        Raw(""),
        Raw("[]"),
        Raw('{"choices": [], "content": 5}'),
    ],
)
def test_a_body_that_is_no_reply(ask, llm, step):
    error, _ = ask(llm, step)
    assert "something other than a reply" in str(error) and "_BASE_URL" in str(error)


def test_a_page_of_error_is_one_short_line(ask):
    error, _ = ask(OPENAI, Raw("<p>Bad gateway</p>\n" * 1000, 502, "text/html"))
    assert "502: <p>Bad gateway" in str(error)
    assert len(str(error)) < 600 and "\n" not in str(error)


@both
def test_no_password_or_key_is_shown_or_stored_when_a_server_echoes_it(monkeypatch, tmp_path, llm):
    def echo(request):
        return f"{request.headers} me:p@ss/w0rd p%40ss%2Fw0rd {KEY}"

    steps = lambda x: Say(echo(x), thinking=KEY), lambda x: Fail(403, echo(x))
    with serving(monkeypatch, *steps) as server:
        url = server.url.replace("://", "://me:p%40ss%2Fw0rd@")
        monkeypatch.setenv(f"{llm.partition(':')[0].upper()}_BASE_URL", url)
        model, transcript = connect(llm, None), Transcript(tmp_path / "t.jsonl")
        reply = transcript.ask(model, Prompt(KEY, PROMPT.messages), None, (1, 1))
        transcript.note((1, 1), {"detail": [f"printed {KEY}"]})
        with pytest.raises(ProviderError) as caught:
            transcript.ask(model, PROMPT, None, (2, 1))
    seen = f"{reply} {caught.value} {model.name} {transcript.path.read_text()}"
    assert "REDACTED" in reply.text and KEY not in server.requests[0].text
    for secret in KEY, "w0rd", base64.b64encode(b"me:p@ss/w0rd").decode():
        assert secret not in seen


def test_a_stand_in_key_does_not_spoil_code(ask):
    reply, _ = ask(OPENAI, "x = tl.load(x_ptr)", OPENAI_API_KEY="x")
    assert reply.text == "x = tl.load(x_ptr)"


def test_an_auth_token_does_for_a_key(ask):
    _, [request] = ask(ANTHROPIC, "hello", ANTHROPIC_API_KEY="", ANTHROPIC_AUTH_TOKEN="abc\n")
    assert request.headers["authorization"] == "Bearer abc"


@both
@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("API_KEY", None, "needs a key: set .*_API_KEY.*=none"),
        ("API_KEY", " ", "needs a key"),
        ("API_KEY", "hunter2\u201d", "_API_KEY holds a character"),
        ("BASE_URL", "", "_BASE_URL is not a URL"),
        ("BASE_URL", "127.0.0.1:1/v1", "_BASE_URL is not a URL"),
        ("BASE_URL", "http://127.0.0.1:1/hunter2@127.0.0.1:1", "_BASE_URL is not a URL"),
    ],
)
def test_bad_settings_are_refused_before_any_request(monkeypatch, llm, variable, value, message):
    name = f"{llm.partition(':')[0].upper()}_{variable}"
    with serving(monkeypatch, "hello") as server:
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
        with pytest.raises(InputError, match=message) as caught:
            connect(llm, None)
    assert not server.requests and "hunter2" not in str(caught.value)


@both
def test_a_missing_extra_is_named(monkeypatch, llm):
    monkeypatch.setitem(sys.modules, llm.partition(":")[0], None)
    with serving(monkeypatch), pytest.raises(InputError, match=r"tritonize\[llm\]"):
        connect(llm, None)


@pytest.mark.parametrize(
    "llm", ["", "gpt", "openai:", "ollama:qwen3", "http://a:hunter2@127.0.0.1"]
)
def test_a_bad_name(monkeypatch, llm):
    with serving(monkeypatch), pytest.raises(InputError, match="openai:MODEL") as caught:
        connect(llm, None)
    assert "hunter2" not in str(caught.value)


def test_a_server_that_has_stopped(monkeypatch):
    with serving(monkeypatch):
        model = connect(OPENAI, None)
    with pytest.raises(ProviderError, match=r"127\.0\.0\.1:\d+ could not be reached.*refused"):
        model.ask(PROMPT, None)


def test_a_key_in_a_custom_header_is_hidden_but_a_model_in_a_variable_is_not(ask):
    env = {"ANTHROPIC_MODEL": "some-model", "ANTHROPIC_CUSTOM_HEADERS": "x-proxy-key: hunter22"}
    error, _ = ask(ANTHROPIC, Fail(403, "hunter22 may not use some-model"), **env)
    assert "REDACTED may not use some-model" in str(error)
