"""Any program as a model: the prompt on its standard input, the reply on its standard output."""

import contextlib
import os
import re
import selectors
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping

from tritonize.errors import InputError
from tritonize.llm.model import ContextOverflowError, Prompt, ProviderError, Reply
from tritonize.llm.providers.objections import is_overflow
from tritonize.llm.providers.secrets import Secrets
from tritonize.llm.providers.tidying import tidied
from tritonize.worker.process import GUARD

MOST_BYTES = 2**20

_SHELL = "/bin/sh"
_KEPT_BYTES = 2**16
_QUOTED = 600
_HEADINGS = {"user": "=== The user ===", "assistant": "=== You ==="}


class CommandModel:
    def __init__(self, command: str, timeout: float) -> None:
        self._command, self._timeout, self._closed = command, timeout, threading.Event()
        self.secrets = Secrets.around(texts=[command])
        self.name = f"command:{self.secrets.quote(_program(command, self.secrets))}"
        self.identity = self.secrets.hide(command)

    def ask(self, prompt: Prompt, most_tokens: int | None) -> Reply:
        env = os.environ | {
            "TRITONIZE_ROUND": str(prompt.place[0]),
            "TRITONIZE_SAMPLE": str(prompt.place[1]),
            "TRITONIZE_MAX_TOKENS": "" if most_tokens is None else str(most_tokens),
        }
        try:
            with _running(self._command, as_text(self.secrets.hide_in(prompt)), env) as process:
                output, errors, excess = self._collect(process)
        except OSError as error:
            raise ProviderError(f"{self.name} could not be run: {error.strerror}.") from None
        status = process.returncode
        if not excess and status == 0:
            return tidied(Reply(output), prompt, self.secrets)
        end = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
        # Some programs print their complaint where the reply would be.
        said = self.secrets.quote(errors if errors.strip() or excess else output[-_KEPT_BYTES:])
        said = said[-_QUOTED:]
        kind = ContextOverflowError if not excess and is_overflow(said) else ProviderError
        raise kind(f"{self.name} {excess or end}" + (f". It printed: {said}" if said else "."))

    def close(self) -> None:
        self._closed.set()

    def _collect(self, process: subprocess.Popen[bytes]) -> tuple[str, str, str]:
        """Its output, the end of its errors, and why it must be stopped, if it must."""
        assert process.stdout and process.stderr
        output, errors, excess = bytearray(), bytearray(), ""
        deadline = time.monotonic() + self._timeout
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ, output)
            selector.register(process.stderr, selectors.EVENT_READ, errors)
            while not excess:
                # Not the end of the pipes, which something that it started may hold open.
                ended = process.poll() is not None
                ready = selector.select(0 if ended else 0.02)
                if ended and not ready:
                    break
                for key, _ in ready:
                    if chunk := os.read(key.fd, _KEPT_BYTES):
                        key.data.extend(chunk)
                    else:
                        selector.unregister(key.fileobj)
                del errors[:-_KEPT_BYTES]
                if self._closed.is_set():
                    excess = "was cancelled"
                elif len(output) > MOST_BYTES:
                    excess = f"printed more than {MOST_BYTES // 2**20} MiB, so it was stopped"
                elif time.monotonic() > deadline:
                    excess = f"gave no reply within {self._timeout:g} s (TRITONIZE_REPLY_SECONDS)"
        return output.decode("utf-8-sig", "replace"), errors.decode(errors="replace"), excess


def as_text(prompt: Prompt) -> str:
    several = len(prompt.messages) > 1
    turns = [f"{_HEADINGS[x.role]}\n\n{x.text}" if several else x.text for x in prompt.messages]
    return "\n\n".join(filter(None, [prompt.system, *turns])) + "\n"


@contextlib.contextmanager
def _running(command: str, text: str, env: Mapping[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    null, pipe = subprocess.DEVNULL, subprocess.PIPE
    with (
        tempfile.TemporaryFile() as prompt,  # a pipe would block on a program that never reads
        subprocess.Popen(
            [_SHELL, "-c", GUARD], stdin=pipe, stdout=null, stderr=null, process_group=0
        ) as guard,
    ):
        prompt.write(text.encode())
        prompt.seek(0)
        with subprocess.Popen(
            [_SHELL, "-c", command],
            stdin=prompt,
            stdout=pipe,
            stderr=pipe,
            env=env,
            process_group=guard.pid,
        ) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(guard.pid, signal.SIGKILL)
                process.kill()  # it may have left the group


def _program(command: str, secrets: Secrets) -> str:
    """The name of the program that it starts with, once the shell is known to find that."""
    if not command.strip() or "\0" in command:
        raise InputError("--llm-command needs a command that reads a prompt and prints a reply.")
    syntax = subprocess.run([_SHELL, "-n", "-c", command], capture_output=True, input=b"")
    if syntax.returncode:
        fault = secrets.quote(syntax.stderr.decode(errors="replace"))[:_QUOTED]
        raise InputError(f"--llm-command is not a valid shell command: {fault}")
    words = shlex.shlex(command, posix=True)
    words.whitespace_split = True
    try:
        program = next((word for word in words if not re.match(r"\w+=", word)), "")
    except ValueError:
        program = ""
    # What only the shell can work out is left to it.
    if not re.fullmatch(r"[\w./~+@ -]+", program) or re.match(r"\s*\w+=.*[$`;]|.*PATH=", command):
        return "sh"
    path = os.path.expanduser(program)
    if "/" in path:
        found = os.path.isfile(path) and os.access(path, os.X_OK)
    else:
        lookup = [_SHELL, "-c", 'command -v -- "$1"', "sh", path]
        found = subprocess.run(lookup, capture_output=True, input=b"").returncode == 0
    if not found:
        hint = "Make it executable, and name it by its path." if os.path.isfile(path) else ""
        raise InputError(
            f"--llm-command: {secrets.quote(program)} is not a program that can be run. "
            f"{hint or 'Check its name and PATH.'}"
        )
    return os.path.basename(path)
