"""What is done to every reply, wherever it came from."""

from tritonize.llm.model import Prompt, Reply, estimated_tokens
from tritonize.llm.providers.secrets import Secrets
from tritonize.llm.replies import split_thinking


def tidied(reply: Reply, prompt: Prompt, secrets: Secrets) -> Reply:
    """With its thinking set aside, no secret, and token counts even where the server gave none."""
    asked = prompt.system + "".join(turn.text for turn in prompt.messages)
    written = reply.thinking + reply.text
    text, thinking = split_thinking(reply.text)
    return Reply(
        secrets.hide(text),
        reply.ending,
        reply.input_tokens or estimated_tokens(asked),
        reply.output_tokens or estimated_tokens(written),
        estimated=not reply.input_tokens or bool(written and not reply.output_tokens),
        thinking=secrets.hide(reply.thinking + thinking),
    )
