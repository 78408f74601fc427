"""Opens connections to checked addresses. No other module connects to a provider."""

import asyncio
import socket
import ssl
from contextlib import suppress
from weakref import WeakValueDictionary

from aiohappyeyeballs import AddrInfoType, start_connection
from msgspec import Struct

from stepguard.errors import Code, StepError
from stepguard.net.guard import Addresses, CheckedAddress
from stepguard.net.onward import OnwardProxy, OnwardProxyError, TargetRefusedError
from stepguard.net.sessions import Resumable, SessionCache, session_expiry
from stepguard.net.tls import Handshaker, describe_failure
from stepguard.url import Origin

_NEXT_ADDRESS_SECONDS = 0.25  # RFC 8305, section 5
_MAX_ADDRESSES_TRIED = 16
_MAX_TUNNELS_TRIED = 4
_NEXT_TUNNEL_SECONDS = 5
# In a burst, thousands of handshakes would share the CPU and all finish last.
_MAX_HANDSHAKES_PER_ORIGIN = 256


class Dialled(Struct, frozen=True):
    """A new TLS connection, and the time until which its session may be resumed."""

    sock: ssl.SSLSocket
    address: CheckedAddress
    session_expires: float


class Dialer:
    """Opens one gateway's connections. Its methods raise StepError, and have no timeout of their own."""

    def __init__(self) -> None:
        self._handshakes: WeakValueDictionary[Origin, asyncio.Semaphore] = WeakValueDictionary()
        self._handshaker = Handshaker()
        self._sessions = SessionCache()

    async def connect(self, addresses: Addresses) -> tuple[socket.socket, CheckedAddress]:
        """Open a TCP connection to one of the addresses, through the onward proxy if there is one."""
        first = addresses[0]
        if first.proxy is not None:
            return await _connect_through(first.proxy, addresses)
        try:
            sock = await _connect_to_any([address.ip for address in addresses], first.origin.port)
        except OSError as error:
            raise _connect_failed(error) from None
        try:
            peer = socket.inet_pton(sock.family, sock.getpeername()[0])
        except OSError as error:
            sock.close()
            raise _connect_failed(error) from None
        return sock, next(each for each in addresses if each.packed == peer)

    async def connect_tls(self, addresses: Addresses, context: ssl.SSLContext) -> Dialled:
        """Connect, and verify the server's certificate for the origin's host or resume a session that did."""
        origin = addresses[0].origin
        async with self._handshakes.setdefault(origin, asyncio.Semaphore(_MAX_HANDSHAKES_PER_ORIGIN)):
            sock, address = await self.connect(addresses)
            if offered := self._sessions.take((address.endpoint, context)):
                with suppress(StepError):  # some servers fail on a session that they have forgotten
                    return await self._start_tls(sock, address, context, offered)
                sock, address = await self.connect(addresses)
            return await self._start_tls(sock, address, context, None)

    def keep_session(self, dialled: Dialled) -> None:
        """Keep a connection's session for the next one. Call it once the server has responded."""
        key = (dialled.address.endpoint, dialled.sock.context)
        self._sessions.keep(key, dialled.sock, dialled.session_expires)

    async def _start_tls(
        self, sock: socket.socket, address: CheckedAddress, context: ssl.SSLContext, offered: Resumable | None
    ) -> Dialled:
        host = address.origin.host
        try:
            secured = await self._handshaker.start_tls(
                sock, context, host, offered.session if offered else None
            )
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError) as error:
            raise _connect_failed(error) from None
        except ssl.SSLError as error:
            raise StepError(Code.TLS_FAILED, describe_failure(error, host), cause=str(error)) from None
        except OSError as error:
            raise _connect_failed(error) from None
        return Dialled(secured, address, session_expiry(secured, offered))


async def _connect_through(proxy: OnwardProxy, addresses: Addresses) -> tuple[socket.socket, CheckedAddress]:
    """Ask the proxy for each address in turn."""
    *earlier, last = addresses[:_MAX_TUNNELS_TRIED]
    for address in earlier:
        with suppress(TargetRefusedError, TimeoutError):
            async with asyncio.timeout(_NEXT_TUNNEL_SECONDS):
                return await _open_tunnel(proxy, address), address
    return await _open_tunnel(proxy, last), last


async def _open_tunnel(proxy: OnwardProxy, address: CheckedAddress) -> socket.socket:
    try:
        sock = await _connect_to_any(list(map(str, await proxy.addresses())), proxy.url.port)
        try:
            await proxy.ask_for_tunnel(sock, address.ip, address.origin.port)
        except BaseException:
            sock.close()
            raise
    except OSError as error:
        message = "Cannot connect to the onward proxy. Check network.proxy.url, or retry later."
        raise OnwardProxyError(Code.CONNECT_FAILED, message, cause=repr(error)) from None
    return sock


async def _connect_to_any(ips: list[str], port: int) -> socket.socket:
    """Connect to whichever address accepts first. Raises OSError."""
    candidates = [_address_info(ip, port) for ip in ips[:_MAX_ADDRESSES_TRIED]]
    try:
        return await start_connection(
            candidates, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS, interleave=1, socket_factory=_new_socket
        )
    except OSError as error:
        raise error.with_traceback(None) from None  # the library's frame holds it, in a cycle


def _address_info(ip: str, port: int) -> AddrInfoType:
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    return family, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (ip, port)


def _new_socket(candidate: AddrInfoType) -> socket.socket:
    sock = socket.socket(*candidate[:3])
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def _connect_failed(error: OSError) -> StepError:
    message = "Cannot connect to the server. Check the URL's host and port, or retry later."
    return StepError(Code.CONNECT_FAILED, message, cause=repr(error))
