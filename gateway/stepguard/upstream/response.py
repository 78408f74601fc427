"""A provider's response. Its head is redacted before anything else sees it, and its body passes one chain."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from sys import maxsize
from typing import Literal, Self

from stepguard.bodies.codings import Decompressor, is_coded
from stepguard.credentials.responses import MAX_SEARCHED_BYTES, evaluate, reads_body
from stepguard.errors import Code, StepError
from stepguard.http.response_parser import header_map
from stepguard.http.transport import BodyStream, RawResponse
from stepguard.messages import BufferedResponse
from stepguard.redaction.bodies import BodyRedactor
from stepguard.redaction.redactor import Redactor
from stepguard.runtime.context import RequestContext
from stepguard.telemetry.audit import Hop
from stepguard.upstream.ranges import Cut
from stepguard.url import Url

type Chunks = AsyncIterator[bytes]
type Fields = list[tuple[bytes, bytes]]
type OnEcho = Literal["mask", "fail", "ignore"]  # `ignore` is for a reader that redacts the whole body itself

DIGEST_HEADERS = (b"content-md5", b"content-digest")  # true only of the bytes that the server sent
_BYTES_BETWEEN_YIELDS = 256 * 2**10
_MIN_PIECE_BYTES = 2**10  # smaller chunks are merged, since each object takes memory of its own
_DECODER_LAG_BYTES = 256 * 2**10  # more than a decoder takes before it gives anything
_WORTH_PEEKING_SECONDS = 2  # a body with no length may be a stream that never ends
_WORTH_DRAINING_BYTES = 64 * 2**10
_WORTH_DRAINING_SECONDS = 0.1


class Response:
    """The response to one hop. Read its body once, inside `with response:`.

    `headers` has lower-case names with repeats joined, as text. `fields` has each header as it arrived.
    """

    def __init__(
        self, context: RequestContext, url: Url, raw: RawResponse, hop: Hop, redactor: Redactor | None
    ) -> None:
        self.url = url  # without the credential, so that links resolved against it are too
        self.status = hop.status = raw.status
        self.is_success = 200 <= raw.status < 300
        self.reason = raw.reason
        self.headers = raw.headers
        self.redactor = redactor
        self.is_stale = False  # the credential's `stale_when` is true of it
        self.has_new_token = False  # a 401 or a stale response evicted the token, so another try may help
        self.is_redacted = False
        self.on_close: Callable[[], None] | None = None
        self._context = context
        self._raw = raw
        self._hop = hop
        self._lines = raw.fields
        self._read_ahead = b""
        self._cut: Cut | None = None
        if not raw.fields.isascii():
            self.headers = header_map(self._lines, "backslashreplace")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hop.end(self._context.started)
        if self.on_close is not None:
            self.on_close()
        if not isinstance(self._raw.body, bytes):
            self._raw.body.close()
        self._raw.body = b""

    @property
    def content_type(self) -> str:
        return self.headers.get("content-type", "")

    @property
    def fields(self) -> Fields:
        return _split(self._lines)

    @property
    def is_coded(self) -> bool:
        """Whether the body is compressed."""
        return "content-encoding" in self._raw.headers and is_coded(self._raw.headers["content-encoding"])

    @property
    def stream(self) -> BodyStream | None:
        """The connection's bytes. None if the whole body has arrived with the head."""
        return None if isinstance(self._raw.body, bytes) else self._raw.body

    def locations(self) -> set[str]:
        """Give each value of `Location`, unredacted. They are for following, and must never be shown."""
        values = (value for name, value in _split(self._raw.fields) if name.lower() == b"location")
        return {value.decode("utf-8", "surrogateescape") for value in values if value}

    async def chunks(self, limit: int = maxsize, *, decode: bool, on_echo: OnEcho) -> Chunks:
        """Give the body as it arrives: decoded, redacted, cut to its range, and limited.

        Without `decode`, a compressed body stays as it is stored. It cannot be masked, so an echo fails it.
        """
        raw = self._raw
        is_plain = not (self.is_coded and decode)
        # float(), since int() refuses a number that is padded with thousands of zeros.
        if is_plain and self.stream and float(self.headers.get("content-length", 0)) > limit:
            raise _too_large(limit)
        chunks = _received(raw.body, self._read_ahead)
        search = self.redactor if self._cut or on_echo != "ignore" else None
        if not is_plain:
            chunks = _decoded(chunks, raw.headers["content-encoding"], limit)
        elif search and self.is_coded:
            chunks = self._searched_while_coded(chunks, search)
            on_echo = "fail"
        if search:
            chunks = self._redacted(chunks, search, on_echo)
        if self._cut:
            chunks = _cut(chunks, self._cut)
        size = 0
        async for chunk in chunks:
            size += len(chunk)
            if size > limit:
                raise _too_large(limit)
            yield chunk

    def take_whole(self, limit: int, keep: int | None) -> bytes | None:
        """Give what `collect` would, if all of it arrived with the head and needs no work and no wait."""
        body = self._raw.body
        if not isinstance(body, bytes) or self._cut or self.is_coded:
            return None
        size = len(body)
        fits = size <= limit and (keep is None or size <= keep)
        return body if fits and self._context.reservation.try_reserve(size) else None

    async def collect(self, limit: int, keep: int = maxsize) -> tuple[bytes, int]:
        """Read the decoded body into the budget. Gives its first `keep` bytes, not redacted, and its size."""
        reservation = self._context.reservation
        size = 0
        pieces = [b""]  # joined once: a growing buffer would be copied many times
        try:
            async for chunk in self.chunks(limit, decode=True, on_echo="ignore"):
                if size < keep:
                    piece = chunk[: keep - size]
                    pieces.append(pieces.pop() + piece if len(pieces[-1]) < _MIN_PIECE_BYTES else piece)
                    await reservation.reserve(len(piece))
                size += len(chunk)
            return b"".join(pieces), size
        finally:
            pieces.clear()  # an error's traceback keeps this frame, perhaps through a long wait for a retry

    async def masked(self) -> bytes:
        """Give a body that arrived with its head: not decoded, and with each echo masked."""
        body = self._raw.body
        if isinstance(body, bytes) and not (self._cut or self.is_coded):
            # Zero bytes may be UTF-16, which only the chain searches.
            may_echo = self.redactor is not None and (0 in body or self.redactor.may_contain(body))
            if not may_echo:
                return body
        return b"".join([chunk async for chunk in self.chunks(decode=False, on_echo="mask")])

    async def holds_echo(self) -> bool:
        """Whether a small body echoes the secret once it is decoded. It can still be read afterwards."""
        if (stream := self.stream) is not None:
            self._raw.body = b"".join([chunk async for chunk in _received(stream, self._read_ahead)])
            self._read_ahead = b""
            stream.close()
        async for _ in self.chunks(decode=True, on_echo="mask"):
            pass
        return self.is_redacted

    async def judge(self, stale_when: str) -> None:
        """Set `is_stale`. The body can still be read afterwards, and raises its own errors then."""
        body = b""
        if reads_body(stale_when):
            with suppress(TimeoutError, StepError):
                body = await self.peek(MAX_SEARCHED_BYTES)
        self.is_stale = bool(evaluate(stale_when, BufferedResponse(self.status, self.headers, body)))
        self.is_success &= not self.is_stale

    async def peek(self, limit: int) -> bytes:
        """Give a body of up to `limit` bytes, decoded and not redacted. For a longer one, give nothing."""
        body = self._raw.body
        if not isinstance(body, bytes):
            length = self.headers.get("content-length")
            if float(length or 0) > limit or "event-stream" in self.content_type:
                return b""
            async with asyncio.timeout(None if length else _WORTH_PEEKING_SECONDS):
                while len(self._read_ahead) <= limit and (chunk := await body.read()):
                    self._read_ahead += chunk
            body = self._read_ahead
        if len(body) > limit:
            return b""
        if self.is_coded:
            chunks = _decoded(_received(body), self._raw.headers["content-encoding"], limit)
            return b"".join([chunk async for chunk in chunks])
        return body

    async def discard(self) -> None:
        """Read a short, unwanted body, which keeps the connection. A long or slow one is not worth it."""
        if (stream := self.stream) is not None:
            size = 0
            with suppress(TimeoutError, StepError):
                async with asyncio.timeout(_WORTH_DRAINING_SECONDS):
                    while size < _WORTH_DRAINING_BYTES and (data := await stream.read()):
                        size += len(data)

    @property
    def head_needs_redacting(self) -> bool:
        """Whether the head may hold an echo or a cookie. Most do not, and need no `redact_head`."""
        if self.redactor is None:
            return False
        return self.reason != b"OK" or "set-cookie" in self.headers or self.redactor.may_contain(self._lines)

    async def redact_head(self) -> None:
        """Replace each echo in the head, and drop its cookies: a session is a credential too."""
        assert self.redactor is not None
        search = BodyRedactor(self.redactor, self._context)
        self.reason = await search.redact(self.reason)
        self._lines = await search.redact(self._lines)
        self.is_redacted = self._lines != self._raw.fields or self.reason != self._raw.reason
        if self.is_redacted or "set-cookie" in self.headers:
            self._replace_fields((b"set-cookie",), [])

    def narrow_to(self, cut: Cut | None) -> None:
        """Make this the response for one part of its body. None leaves it whole."""
        if cut is None:
            return
        self._cut = cut
        own = [(b"Content-Range", cut.content_range.encode()), (b"Content-Length", b"%d" % cut.length)]
        self._replace_fields((b"content-range", b"content-length", *DIGEST_HEADERS), own)
        if not cut.length:
            self.status = 416
            self.is_success = False
            self.reason = b"Range Not Satisfiable"

    def _replace_fields(self, lower_names: tuple[bytes, ...], added: Fields) -> None:
        kept = [field for field in self.fields if field[0].lower() not in lower_names]
        self._lines = b"\n".join(line for field in kept + added for line in field)
        self.headers = header_map(self._lines, "backslashreplace")

    async def _redacted(self, chunks: Chunks, redactor: Redactor, on_echo: OnEcho) -> Chunks:
        search = BodyRedactor(redactor, self._context)

        def checked(masked: bytes) -> bytes:
            if search.found and on_echo != "mask":
                raise _echo_error()
            self.is_redacted |= search.found
            return masked

        async for chunk in chunks:
            yield checked(await search.feed(chunk))
        yield checked(search.finish())

    async def _searched_while_coded(self, chunks: Chunks, redactor: Redactor) -> Chunks:
        """Pass compressed bytes on only once what they decode to has been searched."""
        waiting: deque[bytes] = deque()

        async def copied() -> Chunks:
            async for chunk in chunks:
                waiting.append(chunk)
                yield chunk

        decoded = _decoded(copied(), self._raw.headers["content-encoding"], maxsize)
        async for _ in self._redacted(decoded, redactor, "fail"):
            while waiting and sum(map(len, waiting)) - len(waiting[0]) > _DECODER_LAG_BYTES:
                yield waiting.popleft()
        yield b"".join(waiting)


async def _received(body: bytes | BodyStream, read_ahead: bytes = b"") -> Chunks:
    if read_ahead:
        yield read_ahead
    if isinstance(body, bytes):
        yield body
    else:
        while chunk := await body.read():
            yield chunk


async def _decoded(chunks: Chunks, coding: str, limit: int) -> Chunks:
    decompressor = None
    since_yield = 0
    async for chunk in chunks:
        if chunk and decompressor is None:  # a response with no body may name any coding
            decompressor = Decompressor(coding, limit)
        yield b""  # lets a reader see progress while the decoder gives nothing
        for piece in decompressor.feed(chunk) if decompressor else ():
            yield piece
            if (since_yield := since_yield + len(piece)) > _BYTES_BETWEEN_YIELDS:
                since_yield = 0
                await asyncio.sleep(0)  # a few compressed bytes can be a great deal of work
    if decompressor:
        decompressor.finish()


async def _cut(chunks: Chunks, cut: Cut) -> Chunks:
    position = 0
    async for chunk in chunks:
        yield cut.within(chunk, position)
        position += len(chunk)
    if position < cut.skip + cut.length:
        raise StepError(Code.BAD_RESPONSE, "The response is shorter than its Content-Range says.")


def _split(lines: bytes) -> Fields:
    parts = iter(lines.split(b"\n"))
    return list(zip(parts, parts, strict=False))


def _too_large(limit: int) -> StepError:
    message = f"The response body exceeds the limit of {limit:,} bytes (max_response_bytes)."
    message += " Only the policy can raise it: under profiles, or as files.max_bytes for save_to."
    return StepError(Code.RESPONSE_TOO_LARGE, message)


def _echo_error() -> StepError:
    return StepError(Code.SECRET_IN_RESPONSE, "The body holds the credential where it cannot be redacted.")
