"""Messages over a socket. Tensors and arrays travel beside the pickle, without being copied."""

import io
import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any

from tritonize.problem.pickling import Pickler
from tritonize.worker.distrust import RefusedError

_SIZE = struct.Struct("<Q")
_MOST_PARTS, _MOST_BYTES = 1 << 16, 4 << 30

Message = Sequence[bytes | bytearray | memoryview]


def encode(value: object, pickler: type[Pickler] = Pickler) -> Message:
    buffers: list[pickle.PickleBuffer] = []
    head = io.BytesIO()
    pickler(head, buffers).dump(value)
    return [head.getvalue(), *(buffer.raw() for buffer in buffers)]


def decode(message: Message) -> Any:
    return pickle.loads(message[0], buffers=message[1:])


def send(channel: socket.socket, message: Message) -> None:
    channel.sendall(b"".join(_SIZE.pack(n) for n in (len(message), *map(len, message))))
    for part in message:
        if len(part):
            channel.sendall(part)


def receive(channel: socket.socket, trusted: bool = True) -> Message:
    """The next message. Raises EOFError when the other side has gone."""
    (count,) = _SIZE.unpack(_read(channel, _SIZE.size))
    if not trusted and count > _MOST_PARTS:
        raise RefusedError("it is too long")
    sizes = [size for (size,) in _SIZE.iter_unpack(_read(channel, count * _SIZE.size))]
    if not trusted and sum(sizes) > _MOST_BYTES:
        raise RefusedError("it is too long")
    return [_read(channel, size) for size in sizes]


def _read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        received = channel.recv_into(rest)
        if not received:
            raise EOFError
        rest = rest[received:]
    return data
