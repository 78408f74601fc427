"""One HTTP/1.1 connection to a server, and the body of the response that it carries."""

import asyncio
import select
import socket
import ssl
from collections.abc import Callable

from stepguard.errors import Code, StepError
from stepguard.http.response_parser import ResponseParser
from stepguard.http.transport import Progress, TransportOptions, Upload
from stepguard.messages import METHODS_WITH_BODY, Content, Request
from stepguard.net.channel import Channel, Scheduler
from stepguard.net.tls import TlsSettings

type PoolKey = tuple[str, TlsSettings]  # the text has the name, port and address


def request_head(request: Request, length: int | None) -> bytes:
    """Write a request's head, with `Host` and the header that frames a body of `length`, if known."""
    url = request.url
    lines = [f"{request.method} {url.target} HTTP/1.1\r\nHost: {url.origin.authority}"]
    lines += map(": ".join, request.headers)
    if length is None:
        lines.append("Transfer-Encoding: chunked")
    elif length or request.method in METHODS_WITH_BODY:
        lines.append(f"Content-Length: {length}")
    return "\r\n".join(lines).encode("utf-8", "surrogateescape") + b"\r\n\r\n"


def connection_lost_error(cause: str) -> StepError:
    """The error for a connection that ended too early."""
    message = "The connection ended before the response was complete."
    return StepError(Code.CONNECTION_LOST, message, cause=cause)


class Connection:
    """One connection to a server. It carries one request and its response at a time."""

    def __init__(
        self, sock: socket.socket, address: str, pool_key: PoolKey | None, scheduler: Scheduler
    ) -> None:
        self.channel = Channel(sock, self, scheduler)
        self.parser = ResponseParser()
        self.address = address
        self.pool_key = pool_key
        self.idle_since = 0.0
        self.idle_seconds = 0.0  # before the current request
        self.on_first_data: Callable[[], None] | None = None
        self.on_closed: Callable[[Connection, OSError | None], None] | None = None
        self._error: Exception | None = None
        self.is_sending = False  # whether part of the request has not left, or never will
        self._uploader: asyncio.Task[None] | None = None
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)

    def send(self, request: Request, options: TransportOptions) -> None:
        """Start to send. From this call on, the request may have been carried out."""
        self.parser.expect(request.method, options.max_head_bytes, options.allows_upgrade)
        self.is_sending = True
        body: Content = request.body
        if options.upload is not None:
            self._start_upload(request, options.upload)
        elif isinstance(body, bytes):
            self.channel.write(request_head(request, len(body)), body)
            self.channel.after_sending(self._on_sent)
        else:
            self._start_upload(request, Upload(body.chunks(), len(body)))

    def wait_for_data(self) -> asyncio.Future[None]:
        """Wait until more of the response has arrived, or the request has left. Raises if neither will."""
        if self._error is not None:
            raise _copy_of(self._error)
        self.channel.resume_reading()
        return self.channel.wait_readable()

    def is_quiet(self) -> bool:
        """Whether an idle connection is open. A socket that the peer has closed still accepts a write."""
        return not self.channel.is_closed and not self._poll.poll(0)

    def abort(self) -> None:
        """Close at once."""
        if self._uploader is not None:
            self._uploader.cancel()
            self._uploader = None  # its traceback would hold this connection, and an open file, in a cycle
        if self.parser.status:
            if self.parser.complete and not self.is_sending:
                self.channel.end_tls()
            self.channel.abort()
        else:
            self.channel.reset()  # or the kernel would go on delivering a request that we have given up on

    def data_received(self, data: bytes) -> bool:
        if self.on_first_data is not None:
            self.on_first_data()
            self.on_first_data = None
        parser = self.parser
        if parser.complete:  # nobody asked for these bytes
            self.abort()
            return False
        try:
            parser.feed(data)
        except StepError as error:
            self._fail(error)
        self.channel.wake()
        return not parser.complete

    def eof_received(self) -> None:
        if self.parser.finish() and self.is_sending and 200 <= self.parser.status < 300:
            self.channel.wake()  # the server may have closed only its own sending side
        else:
            self.abort()

    def connection_lost(self, error: OSError | None) -> None:
        self._error = self._error or _explain(error)
        self.parser.stop()
        if self.on_closed is not None:
            self.on_closed(self, error)

    def _on_sent(self) -> None:
        self.is_sending = False
        if self.parser.status:
            self.channel.wake()

    def _start_upload(self, request: Request, upload: Upload) -> None:
        self.channel.write(request_head(request, upload.length))
        self._uploader = asyncio.create_task(self._upload(upload))

    async def _upload(self, upload: Upload) -> None:
        """A body that breaks off gets no end, so the server cannot take it for a whole one."""
        channel = self.channel
        try:
            async for chunk in upload.chunks:
                channel.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if upload.length is None else chunk)
                await channel.drain()
                if channel.is_closed:
                    return
        except Exception as error:
            self._fail(error)
        else:
            channel.write(b"0\r\n\r\n" if upload.length is None else b"")
            channel.after_sending(self._on_sent)

    def _fail(self, error: Exception) -> None:
        self._error = _copy_of(error)
        self.abort()


class ResponseBody:
    """Reads one response's body. If `progress` is given, the body ends only once the request has left."""

    def __init__(
        self, connection: Connection, finish: Callable[[Connection], None], progress: Progress | None
    ) -> None:
        self._connection = connection
        self._finish = finish
        self._progress = progress

    @property
    def was_ended_by_close(self) -> bool:
        return self._connection.parser.was_ended_by_close

    async def read(self) -> bytes:
        connection = self._connection
        parser = connection.parser
        while True:
            if self._progress is not None and not connection.is_sending:
                self._progress.on_answered(parser.status)
                self._progress = None
            if parser.chunks or (parser.complete and self._progress is None):
                data = b"".join(parser.chunks)
                parser.chunks.clear()
                connection.channel.resume_reading()
                return data
            await connection.wait_for_data()

    async def write(self, data: bytes) -> None:
        self._connection.channel.write(data)
        await self._connection.channel.drain()

    async def flush(self) -> None:
        all_sent = asyncio.Event()
        self._connection.channel.after_sending(all_sent.set)
        await all_sent.wait()

    def close(self) -> None:
        self._finish(self._connection)


def _copy_of(error: Exception) -> Exception:
    """A raised error holds the frames that hold its connection. Kept there, it would keep them all alive."""
    return StepError(error.code, error.message, cause=error.cause) if isinstance(error, StepError) else error


def _explain(error: OSError | None) -> StepError:
    cause = str(error) if error else "closed by the server"
    if isinstance(error, ssl.SSLError) and "ALERT" in (getattr(error, "reason", None) or ""):
        # In TLS 1.3 a server's verdict on the client's certificate comes after the handshake.
        message = "The server ended the TLS session. It may want a client certificate, or another one."
        return StepError(Code.TLS_FAILED, message, cause=cause)
    return connection_lost_error(cause)
