"""One client's connection. Its requests are handled one at a time, in order.

The reader holds the state. The connection's task serves the first of its `requests`. `reading` is a request
that has yet to arrive in full. `deadline` bounds each wait for the client, and never a handler's work.
"""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from math import inf
from time import monotonic

from addons.listener.requests import Incoming, RequestReader
from addons.listener.timing import (
    FIRST_REQUEST_SECONDS,
    IDLE_SECONDS,
    PATIENCE_SECONDS,
    SLOWEST_BYTES_PER_SECOND,
    Timed,
)
from gateway.model.errors import ProblemError
from gateway.outbound.channel import Channel

log = logging.getLogger(__name__)

type Handler = Callable[["Client", Incoming], Awaitable[None]]

JSON, PROBLEM = b"application/json", b"application/problem+json"

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}".encode() for status in HTTPStatus}


class Client:
    def __init__(self, sock: socket.socket, handler: Handler, clients: set[Timed]) -> None:
        self.channel = Channel(sock, self)
        self.deadline = monotonic() + FIRST_REQUEST_SECONDS
        self.has_hung_up = False
        self.on_hang_up: Callable[[], None] | None = None
        self._handler = handler
        self._clients = clients
        self._reader = RequestReader()
        clients.add(self)
        self._task = asyncio.Task(self._serve(), loop=asyncio.get_running_loop(), eager_start=True)

    async def body(self, request: Incoming) -> AsyncIterator[bytes]:
        if not (request.complete or request.chunks) and b"expect" in request.headers:
            self.channel.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while request.chunks or not request.complete:
            if request.problem:
                raise request.problem
            if request.chunks:
                data = b"".join(request.chunks)
                request.chunks.clear()
                self.channel.read_on()
                yield data
            else:
                self.channel.read_on()
                await self.channel.change()

    def reply(self, request: Incoming, status: int, kind: bytes, body: bytes, extra: bytes = b"") -> None:
        if not (request.complete and request.keep_alive):
            request.keep_alive = False
            extra += b"Connection: close\r\n"
        elif b"connection" in request.headers:
            extra += b"Connection: keep-alive\r\n"  # an HTTP/1.0 client needs to be told
        head = b"%s\r\nContent-Type: %s\r\nContent-Length: %d\r\n%s\r\n"
        head %= (_STATUS_LINES[status], kind, len(body), extra)
        self.channel.write(head, b"" if request.method == b"HEAD" else body)

    async def flushed(self) -> None:
        """Waits for a slow reader to take the answer."""
        self.deadline = monotonic() + PATIENCE_SECONDS + self.channel.unsent / SLOWEST_BYTES_PER_SECOND
        await self.channel.room()

    def expire(self) -> None:
        if self._reader.reading is None or self.channel.is_full:
            self.channel.abort()
        else:
            message = f"The request did not arrive within {PATIENCE_SECONDS} s."
            self._fail(ProblemError(408, "too_slow", message))

    def data_received(self, data: bytes) -> bool:
        reader = self._reader
        requests, was_reading = reader.requests, reader.reading
        was_serving = bool(requests)
        reader.feed(data)
        if was_serving:
            if not requests[0].complete:
                self.deadline += len(data) / SLOWEST_BYTES_PER_SECOND
            elif not self.channel.is_full:
                self.deadline = inf
                if len(requests) == 1 and reader.reading is None:
                    self.channel.read_on()  # nothing is piling up, and a hang-up must be heard
            self.channel.wake()
        elif requests:
            self.channel.wake()
        else:
            self.channel.read_on()
            if reader.reading is not was_reading:
                self.deadline = monotonic() + PATIENCE_SECONDS
        return reader.reading is not None

    def eof_received(self) -> None:
        """A client that has only closed its sending side still gets its answers."""
        self._hang_up()
        if self._task.done():  # it was only waiting for the client to finish sending
            self.channel.after_sending(self.channel.abort)

    def connection_lost(self, error: OSError | None) -> None:
        self._clients.discard(self)
        self._hang_up()

    async def _serve(self) -> None:
        reader = self._reader
        requests = reader.requests
        try:
            while requests or not (self.has_hung_up or reader.is_broken):
                if not requests:
                    self.channel.read_on()
                    await self.channel.change()
                    continue
                request = requests[0]
                self.deadline = inf if request.complete else monotonic() + PATIENCE_SECONDS
                await self._handler(self, request)
                self.on_hang_up = None
                if self.channel.is_full:
                    await self.flushed()
                del requests[0]
                if self.channel.is_closed or not request.keep_alive:
                    self._close(may_send_more=bool(requests) or not request.complete)
                    return
                self.deadline = monotonic() + (IDLE_SECONDS if reader.reading is None else PATIENCE_SECONDS)
                del request  # and its body, while the connection is idle
            self._close(may_send_more=False)
        except Exception:
            log.exception("A connection met a bug, and was dropped.")
            self.channel.abort()
        finally:
            reader.stop()

    def _close(self, may_send_more: bool) -> None:
        self.deadline = monotonic() + PATIENCE_SECONDS
        # Closing on unread bytes resets the connection, and the client may then never see its answer.
        self.channel.after_sending(
            self.channel.end_writing if may_send_more and not self.has_hung_up else self.channel.abort
        )
        self.channel.read_on()

    def _hang_up(self) -> None:
        self.has_hung_up = True
        if self.on_hang_up is not None:
            self.on_hang_up()
        if self._reader.reading is not None:
            self._fail(ProblemError(400, "not_http", "The request ended before it was complete."))
        self.channel.wake()

    def _fail(self, problem: ProblemError) -> None:
        self._reader.fail(problem)
        self.channel.wake()
