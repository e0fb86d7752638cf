"""A model behind an HTTP API, reached through its maker's SDK, which does the retrying."""

import importlib
import json
import os
import re
import threading
import time
from concurrent.futures import Future, wait
from typing import Any
from urllib.parse import urlsplit

from tritonize.errors import InputError
from tritonize.llm.model import ContextOverflowError, Prompt, ProviderError, Reply
from tritonize.llm.providers.dialects import Dialect, Request
from tritonize.llm.providers.objections import amended, is_overflow
from tritonize.llm.providers.secrets import Secrets
from tritonize.llm.providers.tidying import tidied

_AMENDMENTS = 6
_CONNECT_SECONDS = 10.0
_QUOTED = 400
_OPENAI_HOSTS = (".openai.com", ".openai.azure.com")
_HINTS = {
    401: "Check {key}.",
    403: "Check that {key} may use this model.",
    404: "Check the model's name, and {url}, which {path}.",
    429: "That is a rate limit or a spent quota. Try later, or with fewer --samples.",
    503: "The server is busy or still loading. Try later.",
    529: "The provider is overloaded. Try later.",
}


class RemoteModel:
    def __init__(self, dialect: Dialect, model: str, timeout: float, limit: int) -> None:
        self._dialect, self._model, self._timeout = dialect, model, timeout
        self._limit, self._closed = limit, threading.Event()
        url, self._key = _base_url(dialect.base_url), _key(dialect)
        self.secrets = Secrets.around(self._key.values(), [url])
        self.name = self.secrets.hide(f"{dialect.sdk}:{model}")
        try:
            self._sdk = importlib.import_module(dialect.sdk)
        except ImportError:
            raise InputError(
                f"--llm needs the {dialect.sdk} package: pip install 'tritonize[llm]'"
            ) from None
        # Anthropic's SDK also knows profiles on disk.
        if not self._key and dialect.sdk != "anthropic":
            raise self._no_key()
        try:
            with self._client() as client:
                address, profile = client.base_url, getattr(client, "credentials", None)
        except Exception as error:
            if not self._key:
                raise self._no_key(f" The SDK says: {self._quote(error)}.") from None
            raise InputError(f"{self.name} could not be set up: {self._quote(error)}.") from None
        if not (self._key or profile):
            raise self._no_key()
        self._host = address.netloc.decode()
        # llama.cpp answers to any name, so the address is part of which model it is.
        self.identity = f"{self.name} {self._host}{address.path}"
        # OpenAI's reasoning models refuse the older field, and Ollama ignores the newer one.
        newer = address.host.endswith(_OPENAI_HOSTS)
        self._limit_field = "max_completion_tokens" if newer else "max_tokens"

    def ask(self, prompt: Prompt, most_tokens: int | None) -> Reply:
        limit = self._limit if most_tokens is None else max(1, min(most_tokens, self._limit))
        request = Request(self._model, self.secrets.hide_in(prompt), limit, self._limit_field)
        answer: Future[Reply] = Future()
        deadline = time.monotonic() + self._timeout

        def exchange(client: Any) -> None:
            try:
                answer.set_result(self._negotiate(client, request))
            except Exception as error:
                answer.set_exception(self._explained(error))

        # The SDK's timeout is for one read, so a trickle or a long Retry-After would outlast it.
        # Once its client is closed, a thread that is left behind can send nothing more.
        with self._client() as client:
            if not self._closed.is_set():
                threading.Thread(target=exchange, args=[client], daemon=True).start()
            while not wait([answer], 0.05).done:
                if self._closed.is_set():
                    raise ProviderError(f"The request to {self.name} was cancelled.")
                if time.monotonic() > deadline:
                    raise ProviderError(
                        f"{self._where} gave no reply within {self._timeout:g} s. "
                        "TRITONIZE_REPLY_SECONDS sets the limit."
                    )
        return tidied(answer.result(), prompt, self.secrets)

    def close(self) -> None:
        self._closed.set()

    @property
    def _where(self) -> str:
        return f"{self.name} at {self._host}"

    def _client(self) -> Any:
        # A second later than our own limit, or the SDK would start a retry just as we give up.
        timeout = self._sdk.Timeout(min(self._timeout + 1, 1e6), connect=_CONNECT_SECONDS)
        return getattr(self._sdk, self._dialect.client)(**self._key, timeout=timeout)

    def _negotiate(self, client: Any, request: Request) -> Reply:
        for remaining in reversed(range(_AMENDMENTS + 1)):
            try:
                body = self._dialect.send(client, request)
                break
            except self._sdk.APIStatusError as error:
                other = amended(request, _said(error)) if error.status_code in (400, 422) else None
                if not (other and remaining):
                    raise
                if other.limit_field != request.limit_field and self._dialect.sdk != "openai":
                    raise
                request = other
        self._limit_field = request.limit_field
        try:
            return self._dialect.read(json.loads(body))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ProviderError(
                f"{self._where} answered with something other than a reply: "
                f"{self._quote(body) or 'an empty body'}. "
                f"Check {self._dialect.base_url}, which {self._dialect.path_hint}."
            ) from None

    def _explained(self, error: Exception) -> ProviderError:
        """A new error, with no link to the SDK's, whose request holds the key."""
        dialect = self._dialect
        if isinstance(error, ProviderError):
            return ProviderError(str(error))
        if isinstance(error, self._sdk.APIConnectionError):
            return ProviderError(
                f"{self._where} could not be reached: {self._quote(error.__cause__ or error)}. "
                f"Check {dialect.base_url}, any proxy, and that the server runs."
            )
        if not isinstance(error, self._sdk.APIStatusError):
            return ProviderError(f"{self._where} failed: {self._quote(error) or repr(error)}.")
        status, said = error.status_code, _said(error)
        if status == 413 or (status not in _HINTS and is_overflow(f"{said} {error.body}")):
            return ContextOverflowError(
                f"The prompt is too long for {self.name}: {self._quote(said)}."
            )
        key = dialect.keys["auth_token" in self._key]
        hint = _HINTS.get(status, "").format(key=key, url=dialect.base_url, path=dialect.path_hint)
        what = "broke off" if status == 200 else f"answered {status}"
        return ProviderError(f"{self._where} {what}: {self._quote(said)}. {hint}".strip())

    def _quote(self, text: object) -> str:
        line = self.secrets.quote(str(text)[:100_000]).rstrip(".")
        return line if len(line) <= _QUOTED else f"{line[:_QUOTED]} [cut]"

    def _no_key(self, more: str = "") -> InputError:
        key = self._dialect.keys[0]
        return InputError(
            f"--llm {self.name} needs a key: set {key}. "
            f"For a local server that asks for none, set {key}=none.{more}"
        )


def _said(error: Any) -> str:
    """The server's own sentence, which may lie a level or two down in its JSON."""
    body = error.body
    while isinstance(body, dict) and (inner := body.get("message") or body.get("error")):
        body = inner
    return str(body or error.message)


def _key(dialect: Dialect) -> dict[str, str]:
    """As an argument of the SDK's client."""
    for variable, argument in zip(dialect.keys, ("api_key", "auth_token"), strict=False):
        if key := os.environ.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"{variable} holds a character that no key has. Copy it again.")
            return {argument: key}
    return {}


def _base_url(variable: str) -> str:
    url = os.environ.get(variable)
    if url is None:
        return ""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    # Not quoted: in a malformed URL there is no telling which part is the password. An empty one
    # is refused too, or code meant for a local server would go to the provider.
    if not valid or re.search(r"\s", url) or "@" in parts.path + parts.query + parts.fragment:
        raise InputError(
            f"{variable} is not a URL of the form http://HOST:PORT/PATH. Mend it, or unset it. "
            "In a password, write / ? # and @ as %2F %3F %23 and %40."
        )
    return url
