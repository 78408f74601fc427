"""The proxy door as a mitmproxy server mode: `--mode proxy@H:P`."""

import socket

from addons.listener.client import PATIENCE_SECONDS
from addons.listener.modes import Listener, ListenerMode
from addons.proxy_door.wire import Wire


class ProxyMode(ListenerMode):
    pass


class ProxyListener(Listener[ProxyMode]):
    async def _connect(self, sock: socket.socket) -> None:
        context = self._door.tls()
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Not aiofastnet's transport: on uvloop it misses a reset that arrives together with data.
            await self._loop.connect_accepted_socket(
                lambda: Wire(self._door.handle, self._clients),  # type: ignore[arg-type]
                sock,
                ssl=context,
                ssl_handshake_timeout=PATIENCE_SECONDS if context else None,
            )
        except OSError:
            sock.close()
