"""The listener as mitmproxy server modes: `--mode steps@H:P` and `--mode admin@H:P`."""

import asyncio
import socket
import ssl
from time import monotonic
from typing import Any, Literal, Protocol

import aiofastnet
from mitmproxy import ctx
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import Layer
from mitmproxy.proxy.mode_servers import AsyncioServerInstance
from mitmproxy.proxy.mode_specs import ProxyMode

from addons.listener.acceptor import Acceptor
from addons.listener.client import PATIENCE_SECONDS, Client
from addons.listener.requests import Incoming
from gateway.outbound.handshake import ignore_handshake_hang_ups

_SWEEP_SECONDS = 1


class Door(Protocol):
    """The addon that answers a mode's requests. Its name is the mode's."""

    def tls(self) -> ssl.SSLContext | None: ...

    async def handle(self, client: Client, request: Incoming) -> None: ...


class ListenerMode(ProxyMode):
    @property
    def description(self) -> str:
        return f"Stepguard {self.type_name}"

    @property
    def transport_protocol(self) -> Literal["tcp"]:
        return "tcp"

    def __post_init__(self) -> None:
        if self.data:
            raise ValueError("this mode takes only an address")


class StepsMode(ListenerMode):
    pass


class AdminMode(ListenerMode):
    pass


class Listener[M: ListenerMode](AsyncioServerInstance[M]):
    async def listen(self, host: str, port: int) -> list[Any]:
        self._door: Door = ctx.master.addons.get(self.mode.type_name)
        self._clients: set[Client] = set()
        self._loop = asyncio.get_running_loop()
        ignore_handshake_hang_ups(self._loop)
        acceptor = Acceptor(host, port, self._welcome)
        self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        return [acceptor]

    def make_top_layer(self, context: Context) -> Layer:
        raise TypeError("a listener's connections never enter mitmproxy's layers")

    def _welcome(self, sock: socket.socket) -> None:
        # The loop holds the transport, and the transport this task.
        asyncio.Task(self._connect(sock), loop=self._loop, eager_start=True)

    async def _connect(self, sock: socket.socket) -> None:
        context = self._door.tls()  # each connection gets the certificate in force at the time
        try:
            await aiofastnet.connect_accepted_socket(
                self._loop,
                lambda: Client(self._door.handle, self._clients),
                sock,
                ssl=context,
                ssl_handshake_timeout=PATIENCE_SECONDS if context else None,
            )
        except OSError:
            sock.close()

    def _sweep(self) -> None:
        self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        now = monotonic()
        for client in [each for each in self._clients if each.deadline <= now]:
            client.expire()


class StepsListener(Listener[StepsMode]):
    pass


class AdminListener(Listener[AdminMode]):
    pass
