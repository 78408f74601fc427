"""The listener as mitmproxy server modes: `--mode steps@H:P` and `--mode admin@H:P`."""

import asyncio
import ssl
from contextlib import suppress
from time import monotonic
from typing import Any, Literal, Protocol

import aiofastnet
from mitmproxy import ctx
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import Layer
from mitmproxy.proxy.mode_servers import AsyncioServerInstance
from mitmproxy.proxy.mode_specs import ProxyMode

from addons.listener.client import PATIENCE_SECONDS, Client
from addons.listener.requests import Incoming

_BACKLOG = 4096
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
        loop = asyncio.get_running_loop()
        server = await aiofastnet.create_server(loop, self._accept, host, port, backlog=_BACKLOG)
        loop.call_later(_SWEEP_SECONDS, self._sweep)
        return [server]

    def make_top_layer(self, context: Context) -> Layer:
        raise TypeError("a listener's connections never enter mitmproxy's layers")

    def _accept(self) -> asyncio.Protocol:
        client, context = Client(self._door.handle, self._clients), self._door.tls()
        return client if context is None else _Handshake(client, context)

    def _sweep(self) -> None:
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        now = monotonic()
        for client in [each for each in self._clients if each.deadline <= now]:
            client.expire()


class StepsListener(Listener[StepsMode]):
    pass


class AdminListener(Listener[AdminMode]):
    pass


class _Handshake(asyncio.Protocol):
    """TLS starts after the accept, so that each connection gets the certificate in force at that time."""

    def __init__(self, client: Client, context: ssl.SSLContext) -> None:
        self._client = client
        self._context = context

    def connection_made(self, transport: Any) -> None:
        transport.pause_reading()
        self._task = asyncio.create_task(self._secure(transport))

    async def _secure(self, transport: Any) -> None:
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            secured = await aiofastnet.start_tls(
                loop,
                transport,
                self._client,
                self._context,
                server_side=True,
                ssl_handshake_timeout=PATIENCE_SECONDS,
            )
            self._client.connection_made(secured)
