"""How a call in a worker fails."""

import traceback
from typing import Literal

from tritonize.errors import TritonizeError

Kind = Literal["exception", "crash", "exit", "timeout", "limit"]


class WorkerError(TritonizeError):
    """A call that gave no result. The message is the cause; `details` has the evidence."""

    def __init__(self, kind: Kind, cause: str, traceback: str = "", output: str = "") -> None:
        super().__init__(cause)
        self.kind = kind
        self.cause = cause
        self.traceback = traceback
        self.output = output
        """The end of what the child printed."""

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return WorkerError, (self.kind, self.cause, self.traceback, self.output)

    @property
    def details(self) -> str:
        return "\n".join(part.rstrip() for part in (self.output, self.traceback) if part)


def as_failure(error: BaseException) -> TritonizeError:
    """What the caller sees of an exception that a call raised."""
    if isinstance(error, TritonizeError):
        return error
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, SystemExit):
        return WorkerError("exit", f"the code called sys.exit({error.code!r})", trace)
    return WorkerError("exception", f"{type(error).__name__}: {error}".removesuffix(": "), trace)
