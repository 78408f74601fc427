"""What only the proxy door asks of a connection: a body sent piece by piece, and a switch of protocols."""

import asyncio
import ssl

from gateway.model.http import Request
from gateway.outbound.connection import Connection
from gateway.outbound.dial import _not_connected, connect
from gateway.outbound.framing import ResponseReader, header_map
from gateway.outbound.guard import Addresses

MAX_HEAD_BYTES = 64 * 2**10

_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # only for a key


def send(connection: Connection, request: Request) -> None:
    """As `Connection.send`, but the headers say how the body is framed, and may hold any bytes."""
    url, lines = request.url, "".join([f"{name}: {value}\r\n" for name, value in request.headers])
    head = f"{request.method} {url.target} HTTP/1.1\r\nHost: {url.origin.authority}\r\n{lines}\r\n"
    connection.response.expect(request.method, MAX_HEAD_BYTES)
    connection._transport.writelines((head.encode("utf-8", "surrogateescape"), request.body))


class Outflow(asyncio.Protocol):
    """Inside `with`, it stands between a connection and its transport, to hear when it may write."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._transport = connection._transport
        self._has_room = asyncio.Event()
        self._has_room.set()

    def __enter__(self) -> "Outflow":
        self._transport.set_protocol(self)
        return self

    def __exit__(self, *_: object) -> None:
        if not self._transport.is_closing():
            self._transport.set_protocol(self._connection)

    async def write(self, *pieces: bytes) -> bool:
        """False once the connection is lost. Its reader tells why."""
        if self._transport.is_closing():
            return False
        self._transport.write(b"".join(pieces))
        await self._has_room.wait()
        return True

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    def data_received(self, data: bytes) -> None:
        self._connection.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_room.set()
        self._connection.connection_lost(exc)


class SwitchingReader(ResponseReader):
    """Takes a 101 for a final answer, and all that follows it for a body that ends with the connection."""

    def feed(self, data: bytes) -> None:
        while data and not self.status:  # line by line, so that llhttp never sees the new protocol
            line, end, data = data.partition(b"\n")
            super().feed(line + end)
        if self.status == 101:
            self.complete = False
            self.chunks += [data] if data else []
        elif data:
            super().feed(data)

    def finish(self) -> bool:
        self.complete |= self.status == 101
        return super().finish()

    def on_headers_complete(self) -> None:
        if self._parser.get_status_code() != 101:
            super().on_headers_complete()
            return
        self.fields = b"\n".join(self._lines)
        self.headers = header_map(self.fields, "surrogateescape")
        if self.headers.get("upgrade", "").lower() != "websocket":
            raise ValueError("a protocol that was not offered")
        self.status, self.complete = 101, True


async def open_tunnel(addresses: Addresses) -> Connection:
    """A connection with no TLS of ours, already switched. It never enters the pool."""
    sock = await connect(addresses)
    try:
        connection = Connection(sock.getpeername()[0], ("", _NO_TLS))
        connection.response = response = SwitchingReader()
        response.status, response.complete = 101, False
        await asyncio.get_running_loop().create_connection(lambda: connection, sock=sock)
    except OSError as error:
        sock.close()
        raise _not_connected(error) from None
    return connection
