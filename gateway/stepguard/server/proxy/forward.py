"""Forwards one request of a client: judges it, sends it with its credential, and passes the response back."""

from collections.abc import AsyncIterator

from stepguard.bodies.codings import Decompressor
from stepguard.credentials.credential import Credential
from stepguard.errors import Code, StepError
from stepguard.http.server import MAX_HEAD_BYTES
from stepguard.http.transport import TransportOptions, Upload
from stepguard.messages import Request
from stepguard.server.problems import Fields
from stepguard.server.proxy.handler import IDLE_SECONDS, REQUEST_ID, STAGE_SECONDS, ProxyHandler
from stepguard.server.proxy.requests import (
    SELECTOR,
    check_request,
    outgoing_headers,
    taints_connection,
    url_of,
    usable_credential,
)
from stepguard.upstream.response import DIGEST_HEADERS, Response
from stepguard.upstream.send import Route, SendOptions, authorise, send
from stepguard.url import Url

MAX_SIGNED_BYTES = 20 * 2**20
_SMALL_BODY_BYTES = 64 * 2**10  # is awaited whole, so that a client that breaks off has sent nothing
_REPEATABLE_METHODS = frozenset({"GET", "HEAD", "PUT", "DELETE"})
_HOP_BY_HOP = (b"connection", b"content-length", b"keep-alive", b"te", b"trailer", b"transfer-encoding")
_DROPPED = frozenset({*_HOP_BY_HOP, b"upgrade", b"alt-svc"})  # Alt-Svc would lead a client round the door
_OUR_PREFIXES = (b"proxy-", b"stepguard-")  # a server must not be able to say that nothing was sent
_LENGTH_DIGITS = 20  # llhttp takes 64 bits, after any number of zeros


class ForwardHandler(ProxyHandler):
    """Handles any request but a CONNECT that opens a connection."""

    async def _perform(self) -> bool:
        context = self.context
        head = self.stream.head
        url = url_of(head, self.stream.target.origin if self.stream.target else None)
        context.record.write = head.method not in _REPEATABLE_METHODS
        route, credential = await self._authorise(url)
        spec = credential.spec if credential else None
        headers = outgoing_headers(head, context.snapshot.policy, route.rule, spec, context.record.request_id)
        body = await self._whole_body(credential)
        upload = Upload(self._stream_body(), head.length) if body is None else None
        may_reuse = not taints_connection(head, route.rule)
        options = SendOptions(
            TransportOptions(MAX_HEAD_BYTES, upload, may_reuse, head.wants_websocket),
            context.record.write,
            credential,
            max_turn_seconds=STAGE_SECONDS,
            idle_seconds=IDLE_SECONDS,
        )
        context.scope.extend(STAGE_SECONDS * (2 if route.limited_by else 1))
        with await send(context, route, Request(head.method, url, headers, body or b""), options) as response:
            try:
                await self._pass_back(response)
            finally:
                context.record.redacted = response.is_redacted
        await self._wait_for_client()
        return True

    async def _authorise(self, url: Url) -> tuple[Route, Credential | None]:
        """The client selects the credential, or else the rule that allows the request does."""
        context = self.context
        head = self.stream.head
        selected = head.by_name.get(SELECTOR, self._connect_head.by_name.get(SELECTOR))
        name = None
        try:
            check_request(head, url.origin)
            if selected is not None:
                name = await usable_credential(context.credentials, selected, url.origin)
            context.reservation.bind(url.origin)
            route = await authorise(context, Request(head.method, url, head.headers))
            if name is None and route.rule is not None and route.rule.credential is not None:
                name = await usable_credential(context.credentials, route.rule.credential, url.origin)
        finally:
            context.set_target(head.method, url, name)
        return route, None if name is None else context.credentials.credential(name)

    async def _whole_body(self, credential: Credential | None) -> bytes | None:
        """Read the request's body. None if it is to be streamed."""
        stream = self.stream
        length = stream.head.length
        if length == 0:
            return b""
        is_needed = credential is not None and credential.needs_body
        if not (is_needed or stream.is_complete or (length is not None and length <= _SMALL_BODY_BYTES)):
            return None
        _check_size(length or 0)
        chunks = []
        self.context.scope.extend(IDLE_SECONDS)
        while chunk := await stream.read():
            _check_size(stream.received)
            self.context.reservation.take(len(chunk))
            chunks.append(chunk)
            self.context.scope.extend(IDLE_SECONDS)
        return b"".join(chunks)

    async def _stream_body(self) -> AsyncIterator[bytes]:
        while chunk := await self.stream.read():
            self.context.scope.extend(IDLE_SECONDS)
            with self.context.reservation.stall():  # until the server has taken it
                yield chunk

    async def _pass_back(self, response: Response) -> None:
        stream = self.stream
        declared = response.headers.get("content-length")
        length = None if declared is None else int(declared[-_LENGTH_DIGITS:])
        is_bodiless = stream.head.method == "HEAD" or response.status in (101, 204, 304)
        decode = not is_bodiless and await _must_decode(response, length)
        fields = _end_to_end(response, decode)
        fields.append((REQUEST_ID, self.context.record.request_id.encode()))
        if response.status == 101 and response.stream is not None:
            stream.switch(
                101, response.reason, [*fields, (b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
            )
            await self._pipe(response.stream, response.url)
            return
        await self._wait_for_client()
        stream.is_last |= not self.context.gateway.watchdog.keeps_connection(stream.connection_opened)
        if response.stream is None and not decode:
            body = await response.masked()
            self.context.record.response_bytes = len(body)
            stream.respond(
                response.status, response.reason, fields, length if is_bodiless else len(body), body
            )
            return
        stream.respond(response.status, response.reason, fields, None if decode else length, None)
        await self._write(b"")
        async for chunk in response.chunks(decode=decode, on_echo="mask"):
            await self._write(chunk)
        stream.end(b"")


async def _must_decode(response: Response, length: int | None) -> bool:
    """Whether a compressed body is passed on decoded, so that an echo in it can be masked.

    One with a length may be a stored object, whose checksum the client tests. It stays as it is if it can.
    """
    if response.redactor is None or not response.is_coded or length == 0:
        return False
    Decompressor(response.headers["content-encoding"], 0)  # refuses an unknown coding, before the head is out
    return length is None or (length <= _SMALL_BODY_BYTES and await response.holds_echo())


def _end_to_end(response: Response, is_decoded: bool) -> Fields:
    """Give the headers that the client gets."""
    dropped = _DROPPED.union((b"content-encoding", *DIGEST_HEADERS)) if is_decoded else _DROPPED
    connection = response.headers.get("connection", "keep-alive")
    if connection != "keep-alive":  # RFC 9110, section 7.6.1
        dropped = dropped.union(name.strip() for name in connection.lower().encode().split(b","))
    return [
        field
        for field in response.fields
        if (name := field[0].lower()) not in dropped and not name.startswith(_OUR_PREFIXES)
    ]


def _check_size(size: int) -> None:
    if size > MAX_SIGNED_BYTES:
        message = f"This credential needs the whole body, which may have {MAX_SIGNED_BYTES:,} bytes at most."
        message += " No setting raises this. Upload it in parts, or as a step's file."
        raise StepError(Code.REQUEST_TOO_LARGE, message)
