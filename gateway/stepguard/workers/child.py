"""A worker process. It takes jobs from the socket that is its standard input, until that closes.

The first part of what it sends is empty for a job's output, `QUESTION`, or an error's code and message.
"""

import contextlib
import gc
import os
import resource
import signal
import socket
import struct
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from stepguard.errors import StepError
from stepguard.json_values import encode

type Ask = Callable[[bytes], bytes]  # puts a question to the gateway

QUESTION = b"?"
_NUMBER = struct.Struct("!I")


def serve(module: str, seconds: float, memory_bytes: int) -> None:
    """Pass jobs to the module's `handle`, one at a time and each within these limits."""
    _confine(memory_bytes)
    handle = import_module(module).handle
    gc.disable()  # a parser makes millions of objects, and the collector would walk them again and again
    with socket.socket(fileno=0) as channel, contextlib.suppress(EOFError, OSError):
        while True:
            _run_job(handle, channel, seconds)
            gc.collect(0)


def _confine(memory_bytes: int) -> None:
    os.nice(10)  # small steps come first
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # only Linux has this
        Path("/proc/self/oom_score_adj").write_text("1000")  # if the pod runs short, the worker goes first
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))


def _run_job(
    handle: Callable[[list[bytes], Ask], list[bytes]], channel: socket.socket, seconds: float
) -> None:
    def ask(question: bytes) -> bytes:
        send_parts(channel, [QUESTION, question])
        return receive_parts(channel)[0]

    if not (parts := receive_parts(channel)):  # the gateway asks whether the last job is cleared away
        send_parts(channel, [])
        return
    # The alarm has no handler, so the kernel ends the process: inside C code too, and as an orphan.
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        output = [b"", *handle(parts, ask)]
    except StepError as error:
        output = [encode((error.code, error.message))]
    signal.setitimer(signal.ITIMER_REAL, 0)
    send_parts(channel, output)


def send_parts(channel: socket.socket, parts: list[bytes]) -> None:
    """Write the count of parts, their sizes, and then the parts."""
    channel.sendall(b"".join(map(_NUMBER.pack, [len(parts), *map(len, parts)])))
    for part in parts:
        channel.sendall(part)


def receive_parts(channel: socket.socket) -> list[bytes]:
    """Read what `send_parts` wrote. Raises EOFError if the other side has gone."""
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
