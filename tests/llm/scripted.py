"""A server on loopback that speaks both APIs from a script.

    from llm.scripted import Say, Fail, serving

    with serving(monkeypatch, Say("no code"), Fail(529, "Overloaded"), "a plain reply") as server:
        connect("anthropic:any", None)  # or "openai:any", here or in a child process
    server.requests[0].body

Each request takes the next step, a retry too, and the last step repeats.
"""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "scripted-key-5f2c9a71d3"

_SETTINGS = "ANTHROPIC_", "OPENAI_", "TRITONIZE_REPLY_"
_STOP_REASONS = {"complete": "end_turn", "cut": "max_tokens", "refused": "refusal"}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 529: "overloaded_error"}


@dataclass(frozen=True)
class Say:
    text: str
    ending: str = "complete"
    thinking: str = ""
    tokens: tuple[int, int] | None = (100, 20)


@dataclass(frozen=True)
class Fail:
    status: int
    message: str = "scripted failure"
    headers: dict[str, str] = field(default_factory=lambda: {"retry-after-ms": "1"})
    """By default the SDK is told to retry at once."""


@dataclass(frozen=True)
class Raw:
    body: str
    status: int = 200
    content_type: str = "application/json"


@dataclass(frozen=True)
class Stall:
    trickle: bool = False
    """Whether to keep the connection busy with blanks."""


@dataclass(frozen=True)
class Request:
    path: str
    headers: dict[str, str]
    body: dict

    @property
    def text(self) -> str:
        """All that the model was told."""
        turns = [turn["content"] for turn in self.body["messages"]]
        return "\n".join([self.body.get("system", ""), *turns])


Step = str | Say | Fail | Raw | Stall | Callable[[Request], "Step"]


class Server(ThreadingHTTPServer):
    def __init__(self, steps):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.steps, self.requests = list(steps), []
        self.lock, self.over = threading.Lock(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"


def point_at(monkeypatch, url: str, key: str = KEY) -> None:
    """Leave both SDKs no other address, proxy or credential."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(_SETTINGS):
            monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", os.path.join(os.path.dirname(__file__), "absent"))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
    monkeypatch.setenv("ANTHROPIC_API_KEY", key)
    monkeypatch.setenv("OPENAI_API_KEY", key)


@contextlib.contextmanager
def serving(monkeypatch, *steps: Step) -> Iterator[Server]:
    with Server(steps) as server:
        point_at(monkeypatch, server.url)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.over.set()
            server.shutdown()


def message(say: Say) -> dict:
    thought = {"type": "thinking", "thinking": say.thinking, "signature": "c2ln"}
    blocks = [thought, {"type": "redacted_thinking", "data": "eA=="}] if say.thinking else []
    body = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "scripted",
        "content": blocks + ([{"type": "text", "text": say.text}] if say.text else []),
        "stop_reason": _STOP_REASONS[say.ending],
        "stop_sequence": None,
    }
    if say.tokens:
        body["usage"] = {"input_tokens": say.tokens[0], "output_tokens": say.tokens[1]}
    return body


def completion(say: Say) -> dict:
    said = {"role": "assistant", "content": say.text, "refusal": None}
    if say.ending == "refused":
        said |= {"content": None, "refusal": say.text or "I cannot help with that."}
    if say.thinking:
        said["reasoning_content"] = say.thinking
    reason = "length" if say.ending == "cut" else "stop"
    body = {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 0,
        "model": "scripted",
        "choices": [{"index": 0, "message": said, "finish_reason": reason}],
    }
    if say.tokens:
        names = "prompt_tokens", "completion_tokens", "total_tokens"
        body["usage"] = dict(zip(names, [*say.tokens, sum(say.tokens)], strict=True))
    return body


def events(say: Say) -> list[str]:
    """Anthropic's stream."""
    whole = message(say)
    steps = [("message_start", {"message": whole | {"content": [], "stop_reason": None}})]
    for index, block in enumerate(whole["content"]):
        text = block["type"] == "text"
        opening = block | {"text": ""} if text else block
        steps.append(("content_block_start", {"index": index, "content_block": opening}))
        if text:
            delta = {"type": "text_delta", "text": block["text"]}
            steps.append(("content_block_delta", {"index": index, "delta": delta}))
        steps.append(("content_block_stop", {"index": index}))
    ending = {"delta": {"stop_reason": whole["stop_reason"]}, "usage": whole["usage"]}
    steps += [("message_delta", ending), ("message_stop", {})]
    return [
        f"event: {kind}\ndata: {json.dumps({'type': kind, **rest})}\n\n" for kind, rest in steps
    ]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        request = Request(self.path, {k.lower(): v for k, v in self.headers.items()}, body)
        with self.server.lock:
            step = self.server.steps[min(len(self.server.requests), len(self.server.steps) - 1)]
            self.server.requests.append(request)
        step = step(request) if callable(step) else step
        with contextlib.suppress(ConnectionError):
            self._answer(Say(step) if isinstance(step, str) else step, request)

    def _answer(self, step, request):
        anthropic = "/messages" in request.path
        match step:
            case Say() if request.body.get("stream"):
                self._send(200, "".join(events(step)), "text/event-stream")
            case Say():
                self._send(200, json.dumps(message(step) if anthropic else completion(step)))
            case Fail():
                kind = _ERROR_TYPES.get(step.status, "invalid_request_error")
                error = {"error": {"type": kind, "message": step.message}}
                error |= {"type": "error"} if anthropic else {}
                self._send(step.status, json.dumps(error), headers=step.headers)
            case Raw():
                self._send(step.status, step.body, step.content_type, {"retry-after-ms": "1"})
            case Stall(trickle=True):
                self.send_response(200)
                self.end_headers()
                while not self.server.over.wait(0.02):
                    self.wfile.write(b" ")
            case Stall():
                self.server.over.wait()

    def _send(self, status, text, content_type="application/json", headers=None):
        data = text.encode()
        self.send_response(status)
        standard = {"content-type": content_type, "content-length": str(len(data))}
        for name, value in (standard | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass
