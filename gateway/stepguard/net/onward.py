"""The onward proxy of `network.proxy`: how to find it, and how to ask it for a tunnel."""

import asyncio
import logging
import os
import re
import socket
from base64 import b64encode

from stepguard.credentials.spec import UnusableError
from stepguard.errors import Code, StepError
from stepguard.net.resolver import Resolver
from stepguard.policy.network import ProxySettings
from stepguard.url import IPAddress

log = logging.getLogger(__name__)

type ProxyPassword = str | UnusableError | None  # or why it cannot be read

_MAX_HEAD_BYTES = 16 * 2**10
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] ([0-9]{3})[ \r\n]")
_END_OF_HEAD = re.compile(rb"\r?\n\r?\n")


class TargetRefusedError(StepError):
    """The proxy gave no tunnel to one address. It may give one to another."""


class OnwardProxyError(StepError):
    """The proxy itself cannot be used. That says nothing about the server behind it."""


class OnwardProxy:
    """An HTTP proxy that the operator has named. Its own address is not judged by the guard."""

    def __init__(self, settings: ProxySettings, resolver: Resolver, password: ProxyPassword) -> None:
        self.url = settings.url
        self._resolver = resolver
        self._authorization = b""
        self._password_failure = str(password) if isinstance(password, UnusableError) else None
        if isinstance(password, str):
            login = b64encode(f"{settings.username}:{password}".encode())
            self._authorization = b"Proxy-Authorization: Basic %b\r\n" % login

    async def addresses(self) -> tuple[IPAddress, ...]:
        """Resolve the proxy's host. Raises StepError."""
        if self._password_failure is not None:
            message = "The onward proxy's password is missing or unusable. Check network.proxy.password."
            raise OnwardProxyError(Code.CONNECT_FAILED, message, cause=self._password_failure)
        if self.url.literal is not None:
            return (self.url.literal,)
        resolution = self._resolver.cached(self.url.host) or await self._resolver.look_up(self.url.host)
        if not resolution.addresses:
            message = "The onward proxy's name has no address. Write its full name in network.proxy.url."
            raise OnwardProxyError(Code.CONNECT_FAILED, message)
        return resolution.addresses

    async def ask_for_tunnel(self, sock: socket.socket, ip: str, port: int) -> None:
        """Send CONNECT for an address, never for a name: the proxy might resolve that to another one."""
        target = (f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}").encode()
        request = b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (target, target, self._authorization)
        await asyncio.get_running_loop().sock_sendall(sock, request)
        status = await _read_status(sock)
        if not 200 <= status < 300:
            raise _refusal(status)


def warn_of_ignored_variables() -> None:
    """Tell an operator who has set HTTPS_PROXY that it has no effect."""
    if os.environ.get("HTTPS_PROXY") or os.environ.get("https_proxy"):
        log.warning("HTTPS_PROXY is set, and is ignored. To use an onward proxy, set network.proxy.")


async def _read_status(sock: socket.socket) -> int:
    """Read the response's head. No byte of the server can follow it, since in TLS the client speaks first."""
    loop = asyncio.get_running_loop()
    head = b""
    while not _END_OF_HEAD.search(head) and len(head) < _MAX_HEAD_BYTES:
        if not (data := await loop.sock_recv(sock, _MAX_HEAD_BYTES)):
            break
        head += data
    if (line := _STATUS_LINE.match(head)) and _END_OF_HEAD.search(head):
        return int(line[1])
    message = "The onward proxy gave no HTTP response to CONNECT. Check network.proxy.url."
    raise OnwardProxyError(Code.CONNECT_FAILED, message)


def _refusal(status: int) -> StepError:
    """Only the status is passed on. The proxy's own words may hold addresses, or the password."""
    if status in (401, 407):  # tinyproxy gives 401 for a wrong password
        message = (
            f"The onward proxy refused the login ({status}). Check network.proxy's username and password."
        )
        return OnwardProxyError(Code.CONNECT_FAILED, message)
    if status == 403:
        message = "The onward proxy denies this destination (403). It must allow CONNECT to IP addresses."
        return TargetRefusedError(Code.POLICY_DENIED, message)
    message = (
        f"The onward proxy cannot connect to the server ({status}). Check the URL's port, or retry later."
    )
    return TargetRefusedError(Code.CONNECT_FAILED, message)
