"""A profile's bytes or text, however it was saved, within limits."""

import codecs
import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from tritonize.errors import InputError

Progress = Callable[[str, float], None]
"""Takes what is being done, and how much of it is done, from 0 to 1."""

MAX_STREAMED_BYTES = 8 << 30
MAX_TEXT_BYTES = 256 << 20
MAX_PACKING = 200
"""Traces pack about 25 to 1. Past the first 64 MiB, a file that unpacks further is refused."""
HEAD_BYTES = 1 << 20

_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


class Opened:
    """One file, gzipped or not. Its name says nothing about its format."""

    def __init__(
        self, path: Path, progress: Progress = lambda step, share: None, name: str | None = None
    ) -> None:
        """`name` is what the user calls it, where `path` is a copy."""
        self.path, self.progress = path, progress
        self.name = os.fsencode(name or path).decode("utf-8", "replace")

    def refusal(self, why: str) -> InputError:
        return InputError(f"{self.name}: {why}")

    @cached_property
    def head(self) -> bytes:
        with self.binary() as file:
            return file.read(HEAD_BYTES)

    @cached_property
    def encoding(self) -> str:
        return _MARKS.get(self.head[:2], "utf-8-sig")

    @cached_property
    def head_text(self) -> str:
        return io.TextIOWrapper(io.BytesIO(self.head), self.encoding, "replace").read()

    @cached_property
    def text(self) -> str:
        """All of it, with lines that end in a line feed."""
        with self.binary(MAX_TEXT_BYTES) as file:
            return io.TextIOWrapper(file, self.encoding, "replace").read()

    @contextlib.contextmanager
    def binary(self, limit: int = MAX_STREAMED_BYTES) -> Iterator[IO[bytes]]:
        """The unpacked bytes, as a stream that reports its progress."""
        try:
            with self.path.open("rb") as stored:
                packed = stored.peek(2)[:2] == b"\x1f\x8b"
                unpacked = gzip.GzipFile(fileobj=stored) if packed else stored
                yield io.BufferedReader(_Metered(self, stored, unpacked, limit), 1 << 16)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise self.refusal(f"the gzip data is cut short or damaged ({error}).") from None
        except OSError as error:
            raise self.refusal(f"{error.strerror or error}.") from None


class _Metered(io.RawIOBase):
    def __init__(self, opened: Opened, stored: IO[bytes], unpacked: Any, limit: int) -> None:
        self._opened, self._stored, self._unpacked, self._limit = opened, stored, unpacked, limit
        self._size, self._count = os.fstat(stored.fileno()).st_size, 0
        self._step = f"Reading {os.path.basename(opened.name)}"

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._unpacked.readinto(buffer)
        self._count += count
        place, advice = self._stored.tell(), "Record a shorter run."
        if max(self._count, self._size) > self._limit:
            raise self._opened.refusal(f"it holds over {self._limit >> 20:,} MiB. {advice}")
        if self._count > max(64 << 20, MAX_PACKING * place):
            raise self._opened.refusal(f"it unpacks to over {MAX_PACKING} times its size. {advice}")
        self._opened.progress(self._step, place / max(self._size, 1))
        return count
