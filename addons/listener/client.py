"""One client's connection. Its requests are handled one at a time, in order."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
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
        self.has_hung_up = False
        self.on_hang_up: Callable[[], None] | None = None
        self._handler = handler
        self._clients = clients
        self._reader = RequestReader()
        self._task: asyncio.Task[None] | None = None
        self._is_serving = self._is_timing_request = self._is_closing = self.is_writing_paused = False

    async def body(self, request: Incoming) -> AsyncIterator[bytes]:
        if not (request.complete or request.chunks) and b"expect" in request.headers:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while request.chunks or not request.complete:
            if request.problem:
                raise request.problem
            if request.chunks:
                data = b"".join(request.chunks)
                request.chunks.clear()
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
        if self._is_timing_request and not (
            self._is_closing or self.is_writing_paused or self._reader.is_broken
        ):
            self._fail(
                ProblemError(408, "too_slow", f"The request did not arrive within {PATIENCE_SECONDS} s.")
            )
        else:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._clients.add(self)

    def data_received(self, data: bytes) -> None:
        if self._is_closing:
            return
        reader = self._reader
        reader.feed(data)
        if self._is_timing_request:
            self.deadline += len(data) / SLOWEST_BYTES_PER_SECOND
            if reader.requests and reader.requests[0].complete:
                self._is_timing_request, self.deadline = False, inf
        elif not self._is_serving and reader.is_mid_request:
            self._time_request()
        if self._is_serving:
            self._arrived(len(data))
        elif reader.requests:
            self._start()

    def eof_received(self) -> bool:
        """A client that has only closed its sending side still gets its answers."""
        self._hang_up()
        return self._is_serving and self._transport.can_write_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed = True
        self._clients.discard(self)
        self._hang_up()

    def pause_writing(self) -> None:
        self.is_writing_paused = True

    def resume_writing(self) -> None:
        self.is_writing_paused = False
        self._wake()

    def _start(self) -> None:
        self._is_serving = True
        self._task = asyncio.Task(self._serve(), loop=self._loop, eager_start=True)

    async def _serve(self) -> None:
        requests = self._reader.requests
        try:
            while requests and not (self._is_closed or self._is_closing):
                request = requests[0]
                if request.complete:
                    self._is_timing_request, self.deadline = False, inf
                else:
                    self._time_request()
                await self._handler(self, request)
                if self.is_writing_paused:
                    await self.flushed()
                requests.popleft()
                if not request.keep_alive or (self.has_hung_up and not requests):
                    self._close(gently=not request.complete)
        except Exception:
            log.exception("A connection met a bug, and was dropped.")
            self._transport.abort()
        self._is_serving, self.on_hang_up = False, None
        if not self._is_closing:
            self.deadline = monotonic() + _IDLE_SECONDS
            if self._reader.is_mid_request:
                self._time_request()
            self._read_on()

    def _time_request(self) -> None:
        if not self._is_timing_request:
            self._is_timing_request, self.deadline = True, monotonic() + PATIENCE_SECONDS

    def _close(self, gently: bool) -> None:
        """Closing on unread bytes resets the connection, and the client may then never see its answer."""
        self._is_closing, self.deadline = True, monotonic() + PATIENCE_SECONDS
        self._reader.requests.clear()
        if not gently or self.has_hung_up:
            self._transport.close()
            return
        if self._transport.can_write_eof():
            self._transport.write_eof()
        self._read_on()

    def _hang_up(self) -> None:
        self.has_hung_up = True
        if self.on_hang_up is not None:
            self.on_hang_up()
        if self._reader.is_mid_request and not self._is_closing:
            self._fail(ProblemError(400, "not_http", "The request ended before it was complete."))
        self._wake()

    def _fail(self, problem: ProblemError) -> None:
        self._reader.fail(problem)
        self.deadline = inf
        if self._is_serving:
            self._wake()
        else:
            self._start()
