"""The TLS handshake, and the ways in which aiofastnet needs help with it."""

import asyncio
import socket
import ssl
from contextlib import suppress
from typing import Any

import aiofastnet
from aiofastnet import ssl_transport  # type: ignore[attr-defined]

from gateway.outbound.connection import Connection

_SECONDS = 86_400  # the step's own deadline ends a stalled handshake

if ssl_transport.SSLEngineDirect is not None:  # None where Python is linked statically

    class _Engine(ssl_transport.SSLEngineDirect):  # type: ignore[misc]
        __slots__ = ()

        def getpeercert(self, binary_form: bool = False) -> object:
            """After OpenSSL has verified the certificate, aiofastnet describes it through a temporary file.

            On a read-only file system that fails, and the handshake never returns. Nothing here reads it.
            """
            return super().getpeercert(True) if binary_form else {}

    ssl_transport.SSLEngineDirect = _Engine


async def shake_hands(
    sock: socket.socket, connection: Connection, context: ssl.SSLContext, host: str
) -> None:
    """Takes `sock` over, whatever happens. Raises OSError."""

    def abort_if_made(done: asyncio.Task[object]) -> None:
        if not done.cancelled() and done.exception() is None:
            connection.abort()

    loop = asyncio.get_running_loop()
    ignore_handshake_hang_ups(loop)
    handshake = loop.create_task(
        aiofastnet.create_connection(
            loop,
            lambda: connection,
            sock=sock,
            ssl=context,
            server_hostname=host,
            ssl_handshake_timeout=_SECONDS,
        )
    )
    try:
        await asyncio.wait([handshake])
    except asyncio.CancelledError:
        # A cancelled handshake leaves its timer running, which keeps half a megabyte of buffers.
        # One that fails is cleared away, so make it fail.
        handshake.add_done_callback(abort_if_made)
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        raise
    if error := handshake.exception():
        sock.close()
        raise error.with_traceback(None)  # which would keep the transport in a cycle


def ignore_handshake_hang_ups(loop: asyncio.AbstractEventLoop) -> None:
    """A peer that closes in mid-handshake is reported as a bug, with a class where the error belongs."""
    if not isinstance(loop.get_exception_handler(), _HangUpFilter):
        loop.set_exception_handler(_HangUpFilter(loop))


class _HangUpFilter:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._next = loop.get_exception_handler() or type(loop).default_exception_handler

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if context.get("exception") is not ConnectionResetError:
            self._next(loop, context)
