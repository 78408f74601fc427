"""The proxy door as a mitmproxy server mode: `--mode proxy@H:P`."""

import socket

import aiofastnet

from addons.listener.client import PATIENCE_SECONDS
from addons.listener.modes import Listener, ListenerMode
from addons.proxy_door.wire import Wire


class ProxyMode(ListenerMode):
    pass


class ProxyListener(Listener[ProxyMode]):
    async def _connect(self, sock: socket.socket) -> None:
        context = self._door.tls()
        try:
            await aiofastnet.connect_accepted_socket(
                self._loop,
                lambda: Wire(self._door.handle, self._clients),  # type: ignore[arg-type]
                sock,
                ssl=context,
                ssl_handshake_timeout=PATIENCE_SECONDS if context else None,
            )
        except OSError:
            sock.close()
