"""The HTTP/1.1 client: sends each request on a pooled or a new connection.

The pool learns how long each server lets a connection idle. A *probe* is a connection that was too old for
a write. It idles on, and then gets TLS's closure alert. If the server responds, neither it nor a NAT on the
way had dropped the connection. No request is risked for that.
"""

import asyncio
import ssl
from functools import partial
from time import monotonic

from stepguard.errors import Code, StepError
from stepguard.http.connection import Connection, PoolKey, ResponseBody
from stepguard.http.idle import FRESH_SECONDS, IdleHistory
from stepguard.http.transport import BodyStream, Progress, RawResponse, TransportOptions
from stepguard.messages import Request
from stepguard.net.channel import Scheduler
from stepguard.net.dial import Dialer
from stepguard.net.guard import Addresses
from stepguard.net.tls import TlsSettings

MAX_IDLE_SECONDS = 30
_MAX_IDLE_CONNECTIONS = 2048
_MAX_PROBES = 256
_PROBE_TIMEOUT_SECONDS = 2
_MAX_HISTORIES = 4096
_HISTORY_SECONDS = 900  # servers and networks change


class Http1Transport:
    """A transport with a pool of HTTP/1.1 connections."""

    def __init__(self) -> None:
        self._dialer = Dialer()
        self.scheduler = Scheduler()
        self.pool = ConnectionPool()

    async def request(
        self,
        request: Request,
        addresses: Addresses,
        tls: TlsSettings,
        may_repeat: bool,
        options: TransportOptions,
        progress: Progress,
        is_redial: bool = False,
    ) -> RawResponse:
        kept = connection = None if is_redial else self.pool.take(addresses, tls, may_repeat)
        if connection is None:
            dialled = await self._dialer.connect_tls(addresses, await tls.trust.load_context(tls.certificate))
            address = dialled.address
            connection = Connection(dialled.sock, address.ip, (address.endpoint, tls), self.scheduler)
            connection.on_first_data = partial(self._dialer.keep_session, dialled)
        parser = connection.parser
        try:
            progress.on_sending(connection.address)
            connection.send(request, options)
            while not parser.status:
                await connection.wait_for_data()
        except BaseException as error:
            connection.abort()
            if kept:
                self.pool.note_failure(connection)
            # The server may have closed it just as the request left (RFC 9112, section 9.3.1).
            if kept and may_repeat and isinstance(error, StepError) and error.code is Code.CONNECTION_LOST:
                progress.on_redial(error)
                return await self.request(
                    request, addresses, tls, may_repeat, options, progress, is_redial=True
                )
            raise
        finish = self.pool.release if options.may_reuse_after else Connection.abort
        # A server that refuses a request does not want the rest of it.
        if connection.is_sending and 200 <= parser.status < 300:
            body: bytes | BodyStream = ResponseBody(connection, finish, progress)
        else:
            progress.on_answered(parser.status)
            if parser.complete and not parser.was_ended_by_close:
                body = b"".join(parser.chunks)
                finish(connection)
            else:
                body = ResponseBody(connection, finish, None)
        return RawResponse(parser.status, parser.reason, parser.fields, parser.headers, body)

    async def open_tunnel(self, addresses: Addresses) -> tuple[BodyStream, str]:
        """Connect without TLS. Gives a stream of bare bytes, and the address that answered."""
        sock, address = await self._dialer.connect(addresses)
        connection = Connection(sock, address.ip, None, self.scheduler)
        connection.parser.expect_tunnel()
        return ResponseBody(connection, Connection.abort, None), address.ip


class ConnectionPool:
    """Keeps idle connections for the next request to the same name, address and TLS settings."""

    def __init__(self) -> None:
        self.idle_count = 0
        self._idle: dict[PoolKey, list[Connection]] = {}  # the most recently used is last
        self._histories: dict[str, IdleHistory] = {}
        self._probes: dict[Connection, asyncio.TimerHandle] = {}
        self._sweeper: asyncio.TimerHandle | None = None

    def take(self, addresses: Addresses, tls: TlsSettings, may_repeat: bool) -> Connection | None:
        """Give a live connection, fit for a write unless `may_repeat`. Use it before the next `await`."""
        now = monotonic()
        for address in addresses:
            idle = self._idle.get((address.endpoint, tls))
            while idle:
                connection = idle.pop()
                self.idle_count -= 1
                if not connection.is_quiet():
                    connection.abort()
                    continue
                connection.on_closed = None
                connection.idle_seconds = seconds = now - connection.idle_since
                if not may_repeat:
                    if seconds < FRESH_SECONDS or seconds < self._safe_seconds(connection):
                        return connection
                    self._probe_or_close(connection)
                elif seconds < MAX_IDLE_SECONDS:
                    return connection
                else:
                    connection.abort()
                break  # the rest are older still, but may yet serve requests that can be repeated
        return None

    def release(self, connection: Connection) -> None:
        """Keep the connection if its exchange ended cleanly, and otherwise close it."""
        key = connection.pool_key
        is_spent = connection.is_sending or connection.channel.is_closed or not connection.parser.keep_alive
        if key is None or is_spent or self.idle_count >= _MAX_IDLE_CONNECTIONS:
            connection.abort()
            return
        connection.parser.chunks.clear()
        connection.channel.resume_reading()
        connection.idle_since = monotonic()
        connection.on_closed = self._on_closed_by_server
        self._idle.setdefault(key, []).append(connection)
        self.idle_count += 1
        if self._sweeper is None:
            self._sweep()

    def note_failure(self, connection: Connection) -> None:
        """Note that a connection from this pool gave no response. Its idle time may be the cause."""
        if connection.idle_seconds > FRESH_SECONDS:
            self._history(connection).note_lost()

    def close(self) -> None:
        """Close every idle connection."""
        self._close_idle_before(monotonic())
        for connection in list(self._probes):
            connection.abort()

    def _history(self, connection: Connection) -> IdleHistory:
        assert connection.pool_key is not None
        endpoint = connection.pool_key[0]
        history = self._histories.get(endpoint)
        if history is None or history.expires < monotonic():
            if len(self._histories) >= _MAX_HISTORIES:
                self._histories.clear()
            history = self._histories[endpoint] = IdleHistory(monotonic() + _HISTORY_SECONDS)
        return history

    def _safe_seconds(self, connection: Connection) -> float:
        keep_alive = connection.parser.headers.get("keep-alive", "")
        return min(self._history(connection).safe_seconds(keep_alive), MAX_IDLE_SECONDS)

    def _on_closed_by_server(self, connection: Connection, _error: OSError | None) -> None:
        self._history(connection).note_closed(monotonic() - connection.idle_since)

    def _probe_or_close(self, connection: Connection) -> None:
        history = self._history(connection)
        seconds = history.probe_seconds(connection.idle_seconds)
        if seconds is None or len(self._probes) >= _MAX_PROBES:
            connection.abort()
            return
        history.is_probing = True
        connection.on_closed = partial(self._on_probe_closed, history, None)
        wait = seconds - connection.idle_seconds
        self._probes[connection] = asyncio.get_running_loop().call_later(
            wait, self._send_alert, connection, history
        )

    def _send_alert(self, connection: Connection, history: IdleHistory) -> None:
        connection.on_closed = partial(self._on_probe_closed, history, monotonic() - connection.idle_since)
        self._probes[connection] = asyncio.get_running_loop().call_later(
            _PROBE_TIMEOUT_SECONDS, connection.channel.abort, TimeoutError()
        )
        connection.channel.end_tls()

    def _on_probe_closed(
        self, history: IdleHistory, alerted_after: float | None, connection: Connection, error: OSError | None
    ) -> None:
        self._probes.pop(connection).cancel()
        history.is_probing = False
        if alerted_after is None:
            self._on_closed_by_server(connection, error)
        elif error is None or isinstance(error, ssl.SSLZeroReturnError):
            history.note_tolerated(alerted_after)
        else:  # silence or a reset, as from a NAT that has forgotten the connection
            history.note_lost()

    def _sweep(self) -> None:
        self._close_idle_before(monotonic() - MAX_IDLE_SECONDS)
        loop = asyncio.get_running_loop()
        self._sweeper = loop.call_later(MAX_IDLE_SECONDS / 6, self._sweep) if self._idle else None

    def _close_idle_before(self, moment: float) -> None:
        for key, idle in list(self._idle.items()):
            while idle and idle[0].idle_since <= moment:
                connection = idle.pop(0)
                connection.on_closed = None
                connection.abort()
                self.idle_count -= 1
            if not idle:
                del self._idle[key]
