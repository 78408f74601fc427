"""A non-blocking socket, plain or TLS. Every connection of the gateway, to a client or a server, has one.

asyncio's transports copy TLS through memory buffers, keep those for each connection, and write at once.
Here OpenSSL has the socket, and what is written within a few turns of the loop goes out together.

- Reading stops when `_MAX_UNREAD_BYTES` have arrived since the last `resume_reading`.
- While `data_received` expects more, reading goes on until the socket is empty or the loop's turn has read
  enough. After a reset uvloop calls a reader only once more, so a reader that stops early is added again.
- `connection_lost` is called once, and nothing is read or written after it.
"""

import asyncio
import logging
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, Protocol, final

log = logging.getLogger(__name__)

type Parts = list[bytes | memoryview]

_MAX_UNREAD_BYTES = 256 * 2**10
_MAX_UNSENT_BYTES = 64 * 2**10
_PLAIN_READ = 120 * 2**10  # from 128 KiB up, malloc asks the kernel for each buffer
_TLS_RECORD = 16 * 2**10  # a read of this size leaves nothing inside OpenSSL, where no poll would see it
_MAX_READ_PER_TURN = 4 * 2**20  # by all channels together, beyond one read each
_GATHERING_TURNS = 3
_MAX_GATHERING_SECONDS = 0.003
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # SO_LINGER, for no time at all
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Receiver(Protocol):
    """The protocol on top of a channel."""

    def data_received(self, data: bytes) -> bool:
        """Take bytes from the peer, and say whether more are expected."""

    def eof_received(self) -> None:
        """Note that the peer will send no more."""

    def connection_lost(self, error: OSError | None) -> None:
        """Note that the channel has closed."""


@final  # the interpreter specialises each method for one class
class Channel:
    """Takes over a connected socket, and gives what arrives to `receiver`."""

    def __init__(self, sock: socket.socket, receiver: Receiver, scheduler: "Scheduler") -> None:
        self._receiver = receiver
        self._data_received = receiver.data_received
        self.is_closed = False
        self.unsent = 0
        self._socket = sock
        self._fd = sock.fileno()
        tls = sock if isinstance(sock, ssl.SSLSocket) else None
        self._read: Callable[[int], bytes] = tls.read if tls else sock.recv
        self._write: Callable[[Any], int] = tls.write if tls else sock.send
        self._read_size = _TLS_RECORD if tls else _PLAIN_READ
        self._loop = loop = asyncio.get_running_loop()
        self._scheduler = scheduler
        self._pieces: Parts = []
        self._unread = 0
        self._is_paused = False
        self._is_blocked = False  # waits until the socket is writable
        self._is_renegotiating = False  # a write waits for the peer's part of a TLS handshake
        self._when_sent: Callable[[], None] | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._drained: asyncio.Future[None] | None = None
        loop.add_reader(self._fd, self._receive)

    def write(self, data: bytes, rest: bytes = b"") -> None:
        """Queue `data`, then `rest`, to be sent in the next few turns of the loop."""
        if self.is_closed or not data:
            return
        if not self._pieces:
            if not self._scheduler.channels:
                self._loop.call_soon(self._scheduler.flush, monotonic() + _MAX_GATHERING_SECONDS)
            self._scheduler.channels.append(self)
        # Copying a short rest is cheaper than a second system call.
        self._pieces += (data + rest,) if len(rest) <= _TLS_RECORD else (data, rest)
        self.unsent += len(data) + len(rest)

    def write_parts(self, head: bytes, parts: Parts) -> None:
        """Queue `head`, then each of `parts` without copying it. None of them may be empty."""
        self.write(head)
        if not self.is_closed:
            self._pieces += parts
            self.unsent += sum(map(len, parts))

    @property
    def is_full(self) -> bool:
        """Whether a writer should wait for `drain`."""
        return self.unsent > _MAX_UNSENT_BYTES

    async def drain(self) -> None:
        """If the channel is full, wait until all is sent or it has closed. One waiter at a time."""
        if self.is_full:
            self._drained = self._loop.create_future()
            await self._drained

    def reset(self) -> None:
        """Abort, and make the kernel drop what it has not delivered."""
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.abort()

    def abort(self, error: OSError | None = None) -> None:
        """Close at once, and drop what is unsent."""
        if self.is_closed:
            return
        self.is_closed = True
        self.unsent = 0
        self._when_sent = None
        self._pieces.clear()
        self._loop.remove_reader(self._fd)
        self._set_blocked(False)
        self._socket.close()
        receiver = self._receiver
        del self._receiver, self._data_received  # it holds this channel
        receiver.connection_lost(error)
        self.wake()
        _resolve(self._drained)

    def after_sending(self, action: Callable[[], None]) -> None:
        """Call `action` once all is sent, unless the channel closes first. It replaces an earlier action."""
        if self._pieces:
            self._when_sent = action
        elif not self.is_closed:
            action()

    def end_writing(self) -> None:
        """Close only the sending side."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_WR)  # SSLSocket's own would also end TLS

    def end_tls(self) -> None:
        """Send TLS's closure alert. The peer responds by closing. Without it, OpenSSL drops the session."""
        if isinstance(self._socket, ssl.SSLSocket) and not self.is_closed:
            with suppress(OSError):
                self._socket.unwrap()
                self.abort()  # the peer's alert had arrived already

    def wait_readable(self) -> asyncio.Future[None]:
        """Return a future that the next `wake` resolves."""
        self._waiter = waiter = self._loop.create_future()
        return waiter

    def wake(self) -> None:
        """Resume the coroutine that waits in `wait_readable`."""
        waiter = self._waiter
        self._waiter = None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    @property
    def peer_address(self) -> str | None:
        """The peer's IP address, while it is connected."""
        try:
            return str(self._socket.getpeername()[0])
        except OSError:
            return None

    def resume_reading(self) -> None:
        """Resume reading. Call after consuming the buffered data."""
        self._unread = 0
        if self._is_paused and not self.is_closed:
            self._is_paused = False
            self._loop.add_reader(self._fd, self._receive)

    def _receive(self) -> None:
        if self._is_renegotiating:
            self._is_renegotiating = False
            self._loop.call_soon(self.flush)
        received = 0
        try:
            while data := self._read(self._read_size):
                size = len(data)
                self._unread += size
                if (not self._data_received(data) and self._unread <= _MAX_UNREAD_BYTES) or self.is_closed:
                    return
                received += size
                has_time = self._scheduler.may_read_more(size)
                if not has_time or received > _MAX_UNREAD_BYTES or self._unread > _MAX_UNREAD_BYTES:
                    self._pause_reading()
                    return
        except _WOULD_BLOCK as blocked:
            if isinstance(blocked, ssl.SSLWantReadError) and not self._pieces:
                # A session ticket leaves OpenSSL with a 16 KB write buffer. An empty write frees it, unsent.
                with suppress(OSError):
                    self._write(b"")
            return
        except OSError as error:
            # A bare FIN counts as an orderly close: many servers send no TLS closure alert.
            if getattr(error, "reason", None) != "UNEXPECTED_EOF_WHILE_READING":
                self.abort(error)
                return
        except Exception:
            log.exception("A connection met a bug, and was dropped.")
            self.abort()
            return
        self._loop.remove_reader(self._fd)
        self._receiver.eof_received()

    def _pause_reading(self) -> None:
        self._loop.remove_reader(self._fd)
        self._is_paused = self._unread > _MAX_UNREAD_BYTES
        if not self._is_paused:  # the receiver keeps up, but the loop needs its next turn
            self._loop.add_reader(self._fd, self._receive)

    def flush(self) -> None:
        """Send now as much as the socket takes."""
        pieces = self._pieces
        try:
            while pieces:
                piece = pieces[0]
                sent = self._write(piece)
                self.unsent -= sent
                if sent == len(piece):
                    del pieces[0]
                else:
                    pieces[0] = memoryview(piece)[sent:]
        except _WOULD_BLOCK as blocked:
            self._is_renegotiating = isinstance(blocked, ssl.SSLWantReadError)
            self._set_blocked(not self._is_renegotiating)
            return
        except OSError as error:
            self._fail_sending(error)
            return
        if self._is_blocked:
            self._set_blocked(False)
        if self._drained is not None:
            _resolve(self._drained)
        if self._when_sent is not None:
            action = self._when_sent
            self._when_sent = None
            action()

    def _set_blocked(self, is_blocked: bool) -> None:
        if is_blocked and not self._is_blocked:
            self._loop.add_writer(self._fd, self.flush)
        elif self._is_blocked and not is_blocked:
            self._loop.remove_writer(self._fd)
        self._is_blocked = is_blocked

    def _fail_sending(self, error: OSError) -> None:
        """Read what is left, and abort. A server may refuse a large request before it has read it."""
        try:
            with suppress(OSError):
                while not self.is_closed and (data := self._read(self._read_size)):
                    self._data_received(data)
        finally:
            self.abort(error)


class Scheduler:
    """Shares the loop among one gateway's channels: their writes leave together, and their reads are bounded.

    Sending together wakes each peer less often.
    """

    def __init__(self) -> None:
        self.channels: list[Channel] = []  # those that have new data to send
        self._read_this_turn = 0

    def may_read_more(self, size: int) -> bool:
        """Count bytes that were read, and say whether this turn of the loop has time for more."""
        if not self._read_this_turn:
            asyncio.get_running_loop().call_soon(self._start_turn)
        self._read_this_turn += size
        return self._read_this_turn < _MAX_READ_PER_TURN

    def _start_turn(self) -> None:
        self._read_this_turn = 0

    def flush(self, deadline: float, turns_left: int = _GATHERING_TURNS) -> None:
        """Flush every channel. Under load, first wait for the writes that are a turn or two behind."""
        channels = self.channels
        if turns_left and len(channels) > 1 and monotonic() < deadline:
            asyncio.get_running_loop().call_soon(self.flush, deadline, turns_left - 1)
            return
        self.channels = []
        for channel in channels:
            try:
                channel.flush()
            except Exception:  # must not strand the other connections
                log.exception("A connection met a bug, and was dropped.")
                channel.abort()


def _resolve(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
