"""The proxy door's addon."""

import ssl

import addons.proxy_door.mode  # noqa: F401 (registers the mode)
from addons.proxy_door.exchange import Exchange
from addons.proxy_door.leaves import Leaves
from addons.proxy_door.opening import Opening
from addons.proxy_door.stream import Stream
from gateway.engine.gateway import Gateway
from gateway.engine.visit import Visit


class ProxyDoor:
    name = "proxy"

    def __init__(self, gateway: Gateway, leaves: Leaves) -> None:
        self._gateway = gateway
        self._leaves = leaves

    def tls(self) -> ssl.SSLContext | None:
        return self._gateway.snapshot.certificates.door

    async def handle(self, stream: Stream) -> None:
        visit = Visit(self._gateway, "proxy", stream.head.by_name.get("traceparent"))
        is_opening = stream.head.method == "CONNECT" and stream.wire.target is None
        errand = Opening(visit, stream, self._leaves) if is_opening else Exchange(visit, stream)
        try:
            await errand.run()
        finally:
            visit.leave()
            if errand.is_recorded:
                visit.report()
