"""Standard streams whose failure costs no work, and never reads as the answer "no"."""

import contextlib
import errno
import io
import sys
from collections.abc import Iterator
from typing import Any

from tritonize.errors import InputError


class _Sink(io.FileIO):
    """It drops everything from its first failure on."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        if self.failure is None:
            try:
                return super().write(data)
            except OSError as error:
                self.failure = error
        return len(data)


@contextlib.contextmanager
def forgiving(name: str) -> Iterator[None]:
    """A reader of "stdout" or "stderr" may leave early, as `head` does.

    Results that are lost in any other way raise InputError at the end.
    """
    stream = getattr(sys, name)
    if stream is None or stream is not getattr(sys, f"__{name}__"):
        yield
        return
    stream.flush()
    sink = _Sink(stream.fileno(), "w", closefd=False)
    # Names hold letters that a terminal may lack.
    ours = io.TextIOWrapper(io.BufferedWriter(sink), stream.encoding, "replace", None, True)
    setattr(sys, name, ours)
    try:
        yield
    finally:
        ours.flush()
        setattr(sys, name, stream)
        if name == "stdout" and sink.failure and sink.failure.errno != errno.EPIPE:
            raise InputError(f"The standard output could not be written: {sink.failure.strerror}.")
