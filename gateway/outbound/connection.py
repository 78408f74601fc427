"""One TLS connection, carrying one exchange at a time."""

import asyncio
import select
import socket
import ssl
import struct
from contextlib import suppress

from gateway.model.errors import Code, StepError
from gateway.model.http import Request
from gateway.outbound.framing import ResponseReader, request_head
from gateway.outbound.pulled import PulledProtocol

type PoolKey = tuple[str, ssl.SSLContext]

_ONE_WRITE = 16 * 2**10  # a TLS record: up to here, copying the body is cheaper than a second write
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # SO_LINGER, for no time at all


class Connection(PulledProtocol):
    def __init__(self, ip: str, key: PoolKey) -> None:
        super().__init__()
        self.ip = ip
        self.key = key
        self.response = ResponseReader()
        self.idle_since = 0.0
        self._poll = select.poll()
        self._failure: StepError | None = None

    def send(self, request: Request, max_head_bytes: int) -> None:
        """From this call on, the request may have been carried out."""
        self.response.expect(request.method, max_head_bytes)
        if len(request.body) <= _ONE_WRITE:
            self._transport.write(request_head(request) + request.body)
        else:
            self._transport.writelines((request_head(request), request.body))

    def progress(self) -> asyncio.Future[None]:
        """Done when more of the response has arrived. Raises if no more will."""
        if self._failure:
            raise _anew(self._failure)
        self._read_on()
        return self._change()

    async def read(self) -> bytes:
        """The next part of the body; empty at its end."""
        response = self.response
        while not response.chunks and not response.complete:
            await self.progress()
        data = b"".join(response.chunks)
        response.chunks.clear()
        self._read_on()
        return data

    def check_open(self) -> None:
        """Raises if the connection has ended."""
        if self._failure:
            raise _anew(self._failure)

    def make_idle(self) -> bool:
        """Readies the connection for another exchange, if it is fit for one."""
        self.response.chunks.clear()
        # A server may answer before it has read the request; the rest must not precede the next one.
        if self._is_closed or not self.response.keep_alive or self._transport.get_write_buffer_size():
            return False
        self._read_on()
        return True

    def is_quiet(self) -> bool:
        """A socket that the peer has closed still accepts a write, so ask the kernel first."""
        return not self._transport.is_closing() and not self._poll.poll(0)

    def abort(self) -> None:
        # close() would go on delivering a request that we have given up on. So would the kernel,
        # from its own buffer, without a reset.
        if not self.response.status:
            with suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._is_closed = True
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._poll.register(self._fd, select.POLLIN)

    def data_received(self, data: bytes) -> None:
        response = self.response
        if response.complete or self._is_closed:  # nobody asked for these bytes
            self.abort()
            return
        try:
            response.feed(data)
        except StepError as error:
            self._failure = _anew(error)
            self.abort()
        self._arrived(len(data))

    def connection_lost(self, exc: Exception | None) -> None:
        # A bare FIN counts as an orderly close: many servers send no TLS closure alert.
        if exc is None and not self._is_closed:
            self.response.finish()
        super().connection_lost(exc)
        self._failure = self._failure or _lost(exc)
        self._wake()


def _anew(error: StepError) -> StepError:
    """A raised error holds the frames that hold its connection. Kept there, it would keep them all alive."""
    return StepError(error.code, error.message, cause=error.cause)


def _lost(error: Exception | None) -> StepError:
    cause = str(error) if error else "closed by the server"
    if isinstance(error, ssl.SSLError) and "ALERT" in (getattr(error, "reason", None) or ""):
        # In TLS 1.3 a server's verdict on the client's certificate comes after the handshake.
        message = "The server ended the TLS session. It may want a client certificate, or another one."
        return StepError(Code.TLS_FAILED, message, cause=cause)
    return StepError(
        Code.CONNECTION_LOST, "The connection ended before the answer was complete.", cause=cause
    )
