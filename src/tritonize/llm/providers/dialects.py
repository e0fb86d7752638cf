"""The two APIs: how each is asked, and how its answer is read."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tritonize.llm.model import Prompt, Reply

_UNSTREAMED_TOKENS = 128_000 // 6
"""Anthropic's SDK reckons 128,000 tokens an hour, and wants a stream beyond ten minutes."""

_ENDINGS: dict[object, Literal["complete", "cut", "refused"]] = {
    "max_tokens": "cut",
    "model_context_window_exceeded": "cut",
    "length": "cut",
    "refusal": "refused",
    "content_filter": "refused",
}


@dataclass(frozen=True)
class Request:
    model: str
    prompt: Prompt
    limit: int
    limit_field: str

    @property
    def turns(self) -> list[dict[str, str]]:
        # Anthropic refuses an empty turn, which is what a reply of nothing but thought leaves.
        return [
            {"role": turn.role, "content": turn.text if turn.text.strip() else "(empty)"}
            for turn in self.prompt.messages
        ]


@dataclass(frozen=True)
class Dialect:
    sdk: str
    client: str
    keys: tuple[str, ...]
    """The variables that may hold the key."""
    base_url: str
    path_hint: str
    send: Callable[[Any, Request], str]
    """Returns the body as text, since the SDKs pass on whatever a server answers with."""
    read: Callable[[Any], Reply]


def _send_message(client: Any, request: Request) -> str:
    fields = {"model": request.model, "max_tokens": request.limit, "messages": request.turns}
    if request.prompt.system:
        fields["system"] = request.prompt.system
    # Only where it must: the SDK does not retry a stream that breaks midway.
    if request.limit <= _UNSTREAMED_TOKENS:
        return client.messages.with_raw_response.create(**fields).http_response.text
    with client.messages.stream(**fields) as stream:
        message = stream.get_final_message()
    if message.stop_reason is None:
        raise ConnectionError("the stream ended before the reply did")
    return json.dumps(message.to_dict(mode="json", warnings=False))


def _read_message(body: Any) -> Reply:
    usage = body.get("usage") or {}
    inputs = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return Reply(
        _joined(body["content"], "text"),
        _ENDINGS.get(body.get("stop_reason"), "complete"),
        sum(_count(usage, name) for name in inputs),
        _count(usage, "output_tokens"),
        thinking=_joined(body["content"], "thinking"),
    )


def _send_chat(client: Any, request: Request) -> str:
    # Chat completions, since that is the endpoint which every local server has.
    system = [{"role": "system", "content": request.prompt.system}] if request.prompt.system else []
    return client.chat.completions.with_raw_response.create(
        model=request.model, messages=system + request.turns, **{request.limit_field: request.limit}
    ).http_response.text


def _read_chat(body: Any) -> Reply:
    choice, usage = body["choices"][0], body.get("usage") or {}
    message = choice["message"]
    ending = _ENDINGS.get(choice.get("finish_reason"), "complete")
    thinking = message.get("reasoning_content") or message.get("reasoning")
    return Reply(
        _joined(message.get("refusal") or message.get("content"), "text"),
        "refused" if message.get("refusal") else ending,
        _count(usage, "prompt_tokens"),
        _count(usage, "completion_tokens"),
        thinking=thinking if isinstance(thinking, str) else "",
    )


def _joined(content: Any, kind: str) -> str:
    if isinstance(content, str):
        return content if kind == "text" else ""
    return "".join(block.get(kind) or "" for block in content or () if block["type"] == kind)


def _count(usage: Any, name: str) -> int:
    value = usage.get(name)
    return value if type(value) is int and value > 0 else 0


DIALECTS = {
    "anthropic": Dialect(
        sdk="anthropic",
        client="Anthropic",
        keys=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        base_url="ANTHROPIC_BASE_URL",
        path_hint="does not end in /v1",
        send=_send_message,
        read=_read_message,
    ),
    "openai": Dialect(
        sdk="openai",
        client="OpenAI",
        keys=("OPENAI_API_KEY",),
        base_url="OPENAI_BASE_URL",
        path_hint="usually ends in /v1",
        send=_send_chat,
        read=_read_chat,
    ),
}
