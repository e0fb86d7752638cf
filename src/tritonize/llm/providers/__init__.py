"""The ways to reach a model. No SDK is imported until one is asked for."""

import os
import re

from tritonize.errors import InputError
from tritonize.llm.model import Model
from tritonize.llm.providers.command import CommandModel
from tritonize.llm.providers.dialects import DIALECTS
from tritonize.llm.providers.remote import RemoteModel
from tritonize.llm.providers.secrets import Secrets

REPLY_SECONDS = 900
REPLY_TOKENS = 20_000


def connect(llm: str | None, command: str | None, timeout: float | None = None) -> Model:
    """Check all that can be checked without a request. `timeout` is for a reply, with retries."""
    if (llm is None) == (command is None):
        raise InputError("Give either --llm PROVIDER:MODEL or --llm-command CMD.")
    timeout = timeout or _setting("TRITONIZE_REPLY_SECONDS", REPLY_SECONDS)
    if command is not None:
        return CommandModel(command, timeout)
    assert llm is not None
    provider, _, model = llm.strip().partition(":")  # Ollama's names hold colons of their own
    dialect, model = DIALECTS.get(provider.lower()), model.strip()
    if not (dialect and model and model.isprintable()) or "://" in llm:
        raise InputError(
            f"--llm takes anthropic:MODEL or openai:MODEL, not {Secrets.around().quote(llm)!r}. "
            "For vLLM, Ollama or llama.cpp, use openai:MODEL and set OPENAI_BASE_URL."
        )
    return RemoteModel(dialect, model, timeout, _setting("TRITONIZE_REPLY_TOKENS", REPLY_TOKENS))


def _setting(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise InputError(f"{variable} must be a whole number above 0, not {text[:40]!r}.")
    return int(text)
