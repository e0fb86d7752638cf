"""What a server objects to in a request. Only its wording tells, and each server has its own."""

import re
from dataclasses import replace

from tritonize.llm.providers.dialects import Request

LEAST_ROOM = 512
"""No kernel fits in fewer tokens, so with less room it is the prompt that must shrink."""

# The most that a reply may take is `most`, less `used`.
_ROOM = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"max_tokens: \d+ > (?P<most>\d+)",  # Anthropic
        r"exceed context limit: (?P<used>\d+) \+ \d+ > (?P<most>\d+)",  # Anthropic
        r"at most (?P<most>\d+) completion tokens",  # OpenAI
        r"context length is (?P<most>\d+) .*?\((?P<used>\d+) in the messages",  # OpenAI, vLLM
        r"context length is (?P<most>\d+) .*?request has (?P<used>\d+) input tokens",  # vLLM
    )
]
_ABOUT_LIMIT = re.compile(r"max_(completion_|new_)?tokens|requested [1-9]\d* output tokens")
_UNKNOWN_FIELD = re.compile(r"unsupported|not supported|unrecognized|unknown|extra", re.IGNORECASE)
_OTHER_FIELD = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_OVERFLOW = re.compile(
    r"(prompt|input) is too long|context[ _](length|size|window|limit)|maximum model length"
    r"|max_model_len|request_too_large",
    re.IGNORECASE,
)


def is_overflow(objection: str) -> bool:
    return bool(_OVERFLOW.search(objection))


def amended(request: Request, objection: str) -> Request | None:
    """The same prompt in a request that may be taken, if the fault was in the reply's limit."""
    if request.limit_field in objection and _UNKNOWN_FIELD.search(objection):
        return replace(request, limit_field=_OTHER_FIELD[request.limit_field])
    if found := next(filter(None, (pattern.search(objection) for pattern in _ROOM)), None):
        room = int(found["most"]) - int(found.groupdict().get("used", 0))
    elif _ABOUT_LIMIT.search(objection):
        room = request.limit // 2
    else:
        return None
    return replace(request, limit=room) if LEAST_ROOM <= room < request.limit else None
