"""What a protocol needs so that a coroutine can pull from it: a wake-up, and a bound on what waits unread."""

import asyncio
from typing import cast

from gateway.outbound.resets import reset_watch

_READ_AHEAD = 64 * 2**10


class PulledProtocol(asyncio.Protocol):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._unread = 0
        self._is_closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket = transport.get_extra_info("socket")
        self._fd = self._socket.fileno()
        reset_watch(self._loop).add(self._fd, self._transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed = True
        reset_watch(self._loop).remove(self._fd, self._transport)

    def _change(self) -> asyncio.Future[None]:
        """Done at the next `_wake`."""
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def _arrived(self, size: int) -> None:
        self._unread += size
        self._wake()
        if self._unread > _READ_AHEAD:
            # Paused from inside data_received, aiofastnet keeps TLS records that it has already read, and
            # does not come back to them unless the peer sends more: the end of a body would be lost.
            self._loop.call_soon(self._pause_if_behind)

    def _pause_if_behind(self) -> None:
        if self._unread > _READ_AHEAD and not self._is_closed:
            self._transport.pause_reading()

    def _read_on(self) -> None:
        """All that has arrived has been taken."""
        was_paused, self._unread = self._unread > _READ_AHEAD, 0
        if was_paused and not self._is_closed:
            self._transport.resume_reading()
