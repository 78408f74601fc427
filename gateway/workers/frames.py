"""Messages between the gateway and a worker: lists of byte strings over a blocking socket.

A part of any size moves in one system call, during which the event loop's thread has the interpreter.
"""

import socket
import struct

_NUMBER = struct.Struct("!I")


def send_parts(channel: socket.socket, parts: list[bytes]) -> None:
    channel.sendall(b"".join(map(_NUMBER.pack, [len(parts), *map(len, parts)])))
    for part in parts:
        channel.sendall(part)


def receive_parts(channel: socket.socket) -> list[bytes]:
    """Raises EOFError if the other side has gone."""
    (count,) = _NUMBER.unpack(_receive(channel, _NUMBER.size))
    sizes = _NUMBER.iter_unpack(_receive(channel, count * _NUMBER.size))
    return [_receive(channel, size) for (size,) in sizes]


def _receive(channel: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:  # only a signal makes the wait end early
        if not (piece := channel.recv(size - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += piece
    return data
