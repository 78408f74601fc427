"""Refuses a CONNECT, tunnels it, or intercepts it so that each request inside can be judged."""

from contextlib import closing

from mitmproxy.proxy.layers.tls import parse_client_hello
from mitmproxy.tls import ClientHello

from stepguard.errors import Code, StepError
from stepguard.messages import Request
from stepguard.runtime.context import RequestContext
from stepguard.runtime.deadlines import caller_gone
from stepguard.server.proxy.handler import STAGE_SECONDS, ProxyHandler
from stepguard.server.proxy.requests import (
    SELECTOR,
    Target,
    check_server_name,
    has_one_verdict,
    malformed,
    origin_of,
)
from stepguard.upstream.send import Route, authorise, limiter_for
from stepguard.url import Origin, Url
from stepguard_mitm.certificate_cache import CertificateCache
from stepguard_mitm.stream import Stream

_ACCESS_DENIED = bytes([21, 3, 3, 0, 2, 2, 49])  # a fatal TLS alert: RFC 8446, section 6
_SERVER_NAME = 0  # the extension's number
_MAX_HELLO_BYTES = 32 * 2**10
_MAX_HELLO_PIECES = 64


class ConnectHandler(ProxyHandler):
    """Handles the CONNECT that opens a client's connection."""

    stream: Stream

    def __init__(self, context: RequestContext, stream: Stream, certificates: CertificateCache) -> None:
        super().__init__(context, stream)
        self._certificates = certificates

    async def _perform(self) -> bool:
        context = self.context
        head = self.stream.head
        if head.length != 0:
            raise malformed("A CONNECT cannot have a body.")
        url = Url(origin_of(head.authority), "/")
        context.record.method = head.method
        context.record.origin = url.origin.text
        # Where the method or the path matters, not even the name is looked up until they are known.
        if has_one_verdict(context.snapshot.policy, context.caller, url.origin):
            route = await authorise(context, Request(head.method, url, []))
            if route.rule is not None and route.rule.tunnel:
                await self._tunnel(url, route)
                return True
        context.release()  # the requests inside are counted, and recorded
        await self._intercept(url.origin)
        return False

    async def _intercept(self, origin: Origin) -> None:
        stream = self.stream
        stream.switch(200, b"Connection established", [])
        hello = await self._read_hello(origin, is_tunnel=False)
        tls = await self._certificates.accept(origin)
        if stream.unread:  # the client has sent more meanwhile
            hello += await stream.read()
        if failure := await stream.connection.intercept(tls, hello, Target(origin, stream.head)):
            raise StepError(Code.TLS_FAILED, "", cause=f"the client may not trust the door's CA: {failure}")

    async def _tunnel(self, url: Url, route: Route) -> None:
        context = self.context
        if SELECTOR in self.stream.head.by_name:
            message = f"The rule {route.hop.rule} is a tunnel, which takes no credential."
            raise StepError(Code.POLICY_DENIED, message)
        context.reservation.bind(url.origin)
        with limiter_for(context, route, None) as limiter, closing(limiter):
            context.scope.extend(STAGE_SECONDS)
            await limiter.wait_for_turn(STAGE_SECONDS)
            limiter.admit()
            context.scope.extend(STAGE_SECONDS)
            server, route.hop.address = await context.gateway.transport.open_tunnel(route.addresses)
            with closing(server):
                await limiter.on_response(200, {})
                self.stream.switch(200, b"Connection established", [])
                hello = await self._read_hello(url.origin, is_tunnel=True)
                context.delivery.sending(is_write=False)
                context.delivery.answered(is_write=False, status=200)  # what is inside cannot be known
                await self._pipe(server, url, hello)

    async def _authorise_again(self, url: Url) -> Route:
        route = await super()._authorise_again(url)
        is_tunnel = route.rule is not None and route.rule.tunnel
        if not (is_tunnel and has_one_verdict(self.context.snapshot.policy, self.context.caller, url.origin)):
            raise StepError(Code.POLICY_DENIED, "", cause="the policy no longer has this tunnel")
        return route

    async def _read_hello(self, origin: Origin, is_tunnel: bool) -> bytes:
        """Give all that the client has sent, once it is known to be TLS for `origin`."""
        data = b""
        for _ in range(_MAX_HELLO_PIECES):  # each is parsed from the start
            if not (piece := await self.stream.read()):
                raise caller_gone()
            data += piece
            try:
                hello = parse_client_hello(data[:_MAX_HELLO_BYTES])
            except ValueError:
                break
            if hello is not None:
                self._check_name(hello, origin, is_tunnel)
                return data
            if len(data) > _MAX_HELLO_BYTES:
                break
        raise StepError(Code.HTTPS_REQUIRED, "", cause="what followed the CONNECT is not a TLS hello")

    def _check_name(self, hello: ClientHello, origin: Origin, is_tunnel: bool) -> None:
        name = hello.sni
        if name is None and any(kind == _SERVER_NAME for kind, _ in hello.extensions):
            name = ""  # there is one, and it is malformed
        try:
            check_server_name(name, origin, is_tunnel)
        except StepError:
            self.stream.write(_ACCESS_DENIED)
            raise
