"""One client's connection. Its requests are handled one at a time, in order.

The reader holds the state. While `requests` is not empty, a task is serving the first. `reading` is a request
that has yet to arrive in full. `deadline` bounds each wait for the client, and never a handler's work.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from math import inf
from time import monotonic

from addons.listener.requests import Incoming, RequestReader
from gateway.model.errors import ProblemError
from gateway.outbound.pulled import PulledProtocol

log = logging.getLogger(__name__)

type Handler = Callable[["Client", Incoming], Awaitable[None]]

JSON, PROBLEM = b"application/json", b"application/problem+json"

PATIENCE_SECONDS = 10  # to send a request or read an answer, plus the time that its size needs at this rate:
SLOWEST_BYTES_PER_SECOND = 256 * 2**10
_FIRST_REQUEST_SECONDS = 60
_IDLE_SECONDS = 900  # longer than clients keep a connection, so that they close first and lose no POST
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}".encode() for status in HTTPStatus}


class Client(PulledProtocol):
    def __init__(self, handler: Handler, clients: set["Client"]) -> None:
        super().__init__()
        self.deadline = monotonic() + _FIRST_REQUEST_SECONDS
        self.has_hung_up = self.is_writing_paused = False
        self.on_hang_up: Callable[[], None] | None = None
        self._handler = handler
        self._clients = clients
        self._reader = RequestReader()
        self._task: asyncio.Task[None] | None = None

    async def body(self, request: Incoming) -> AsyncIterator[bytes]:
        if not (request.complete or request.chunks) and b"expect" in request.headers:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while request.chunks or not request.complete:
            if request.problem:
                raise request.problem
            if request.chunks:
                data = b"".join(request.chunks)
                request.chunks.clear()
                self._read_on()
                yield data
            else:
                self._read_on()
                await self._change()

    def reply(self, request: Incoming, status: int, kind: bytes, body: bytes, extra: bytes = b"") -> None:
        if self._is_closed:
            return
        if not (request.complete and request.keep_alive):
            request.keep_alive = False
            extra += b"Connection: close\r\n"
        elif b"connection" in request.headers:
            extra += b"Connection: keep-alive\r\n"  # an HTTP/1.0 client needs to be told
        head = b"%s\r\nContent-Type: %s\r\nContent-Length: %d\r\n%s\r\n"
        head %= (_STATUS_LINES[status], kind, len(body), extra)
        if request.method == b"HEAD":
            body = b""
        self._transport.writelines((head, body))

    async def flushed(self) -> None:
        """Waits for a slow reader to take the answer."""
        size = self._transport.get_write_buffer_size()
        self.deadline = monotonic() + PATIENCE_SECONDS + size / SLOWEST_BYTES_PER_SECOND
        while self.is_writing_paused and not self._is_closed:
            await self._change()

    def expire(self) -> None:
        """The deadline has passed."""
        if self._reader.reading is None or self.is_writing_paused:
            self._transport.abort()
        else:
            message = f"The request did not arrive within {PATIENCE_SECONDS} s."
            self._fail(ProblemError(408, "too_slow", message))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._clients.add(self)

    def data_received(self, data: bytes) -> None:
        reader = self._reader
        requests, was_reading = reader.requests, reader.reading
        was_serving = bool(requests)
        reader.feed(data)
        if was_serving:
            if not requests[0].complete:
                self.deadline += len(data) / SLOWEST_BYTES_PER_SECOND
            elif not self.is_writing_paused:
                self.deadline = inf
            self._arrived(len(data))
        elif requests:
            self._start()
        elif reader.reading is not was_reading:
            self.deadline = monotonic() + PATIENCE_SECONDS

    def eof_received(self) -> bool:
        """A client that has only closed its sending side still gets its answers."""
        self._hang_up()
        return bool(self._reader.requests) and self._transport.can_write_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._clients.discard(self)
        self._hang_up()

    def pause_writing(self) -> None:
        self.is_writing_paused = True

    def resume_writing(self) -> None:
        self.is_writing_paused = False
        self._wake()

    def _start(self) -> None:
        self._task = asyncio.Task(self._serve(), loop=self._loop, eager_start=True)

    async def _serve(self) -> None:
        reader = self._reader
        requests = reader.requests
        try:
            while requests:
                request = requests[0]
                self.deadline = inf if request.complete else monotonic() + PATIENCE_SECONDS
                await self._handler(self, request)
                self.on_hang_up = None
                if self.is_writing_paused:
                    await self.flushed()
                requests.popleft()
                if self._is_closed or not request.keep_alive or (self.has_hung_up and not requests):
                    self._close(may_send_more=bool(requests) or not request.complete)
                    return
        except Exception:
            log.exception("A connection met a bug, and was dropped.")
            reader.stop()
            self._transport.abort()
        self.deadline = monotonic() + (_IDLE_SECONDS if reader.reading is None else PATIENCE_SECONDS)
        self._read_on()

    def _close(self, may_send_more: bool) -> None:
        self._reader.stop()
        self.deadline = monotonic() + PATIENCE_SECONDS
        if self._is_closed:
            return
        if self.has_hung_up or not may_send_more:
            self._transport.close()
            return
        # Closing on unread bytes resets the connection, and the client may then never see its answer.
        if self._transport.can_write_eof():
            with suppress(OSError):
                self._transport.write_eof()
        self._read_on()

    def _hang_up(self) -> None:
        self.has_hung_up = True
        if self.on_hang_up is not None:
            self.on_hang_up()
        if self._reader.reading is not None:
            self._fail(ProblemError(400, "not_http", "The request ended before it was complete."))
        self._wake()

    def _fail(self, problem: ProblemError) -> None:
        was_serving = bool(self._reader.requests)
        self._reader.fail(problem)
        if was_serving:
            self._wake()
        else:
            self._start()
