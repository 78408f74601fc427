"""The proxy door as a mitmproxy server mode: `--mode proxy@H:P`."""

import socket
from typing import TYPE_CHECKING, cast

from addons.listener.modes import Listener, ListenerMode
from addons.listener.timing import PATIENCE_SECONDS
from addons.proxy_door.wire import Wire

if TYPE_CHECKING:
    from addons.proxy_door.door import ProxyDoor


class ProxyMode(ListenerMode):
    pass


class ProxyListener(Listener[ProxyMode]):
    def _welcome(self, sock: socket.socket) -> None:
        self._spawn(self._connect(sock, cast("ProxyDoor", self._door)))

    async def _connect(self, sock: socket.socket, door: "ProxyDoor") -> None:
        context = door.tls()
        try:
            await self._loop.connect_accepted_socket(
                lambda: Wire(door.handle, self._clients),
                sock,
                ssl=context,
                ssl_handshake_timeout=PATIENCE_SECONDS if context else None,
            )
        except OSError:
            sock.close()
