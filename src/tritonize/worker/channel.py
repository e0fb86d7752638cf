"""Messages over a socket. Tensors and arrays travel beside the pickle, without being copied."""

import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any

from tritonize.problem.pickling import dumps

_SIZE = struct.Struct("<Q")

Message = Sequence[bytes | bytearray | memoryview]


def encode(value: object) -> Message:
    buffers: list[pickle.PickleBuffer] = []
    head = dumps(value, buffers)
    return [head, *(buffer.raw() for buffer in buffers)]


def decode(message: Message) -> Any:
    return pickle.loads(message[0], buffers=message[1:])


def send(channel: socket.socket, message: Message) -> None:
    channel.sendall(b"".join(_SIZE.pack(n) for n in (len(message), *map(len, message))))
    for part in message:
        if len(part):
            channel.sendall(part)


def receive(channel: socket.socket) -> Message:
    """The next message. Raises EOFError when the other side has gone."""
    (count,) = _SIZE.unpack(_read(channel, _SIZE.size))
    sizes = _SIZE.iter_unpack(_read(channel, count * _SIZE.size))
    return [_read(channel, size) for (size,) in sizes]


def _read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        received = channel.recv_into(rest)
        if not received:
            raise EOFError
        rest = rest[received:]
    return data
