"""What every way of reaching a model has in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from tritonize.errors import TritonizeError

Place = tuple[int, int]
"""The round and the sample."""


@dataclass(frozen=True)
class Message:
    role: Literal["user", "assistant"]
    text: str


@dataclass(frozen=True)
class Prompt:
    system: str
    messages: Sequence[Message]
    place: Place = (1, 1)
    """The transcript fills it in. Only a command is told."""


@dataclass(frozen=True)
class Reply:
    text: str
    """Without the model's thinking."""
    ending: Literal["complete", "cut", "refused"] = "complete"
    input_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False
    """Whether the counts are ours, since the provider gave none."""
    thinking: str = ""
    """As much of it as the provider shows. It is stored, and never sent back."""


class ProviderError(TritonizeError):
    """The model could not be asked, after the SDK's own retries. The message holds no key."""


class ContextOverflowError(ProviderError):
    """The prompt is too long for the model. A shorter one may do."""


class Model(Protocol):
    @property
    def name(self) -> str:
        """As in "anthropic:MODEL", "openai:MODEL" or "command:PROGRAM". It holds no secret."""

    def ask(self, prompt: Prompt, most_tokens: int | None) -> Reply:
        """`most_tokens` caps the reply. Threads may call this. Raises ProviderError."""

    def close(self) -> None:
        """Make every `ask`, in any thread, raise at once, and end what it started."""


def estimated_tokens(text: str) -> int:
    """Code takes three or four characters a token. For a cap on the spend, too many is safer."""
    return -(-len(text) // 3)
