"""One response body's whole story: decode, scrub, parse, scrub again, map, cut.

An expression sees only what is already scrubbed, so it cannot disguise a secret and hand it back.
"""

from collections.abc import Awaitable, Callable

from msgspec import UNSET, Raw

from gateway.content.limits import expansion_limit
from gateway.content.media import MediaType
from gateway.content.reading import Parsed, Reading, ResponseFormat, Scrubber, falls_back_to_text
from gateway.content.text import UTF_8, cut, declared_charset
from gateway.model.errors import Code, StepError
from gateway.workers import jobs
from gateway.workers.pool import WorkerLostError
from gateway.workers.scrubbing import scrub, without_open_end
from gateway.workers.slicing import quoted_bytes, quoted_text, to_utf8

type Run = Callable[[jobs.Job, bytes], Awaitable[list[bytes]]]


class Pipeline:
    def __init__(
        self, run: Run, media: MediaType, reading: Reading, scrubber: Scrubber | None, more: bool
    ) -> None:
        self._run = run
        self._media = media
        self._reading = reading
        self._scrubber = scrubber
        self._more = more
        self._limit = expansion_limit(reading.max_bytes)
        self._charset = UTF_8
        self._redacted = False
        self._document = b"null"  # the value's JSON, for mapping

    async def read(self, body: bytes, chosen: ResponseFormat) -> Parsed:
        keep = self._reading.keep_bytes
        text = await self.text(body) if body and chosen not in ("pdf", "binary") else None
        if not body or (text is not None and not self._more and _is_blank(text, chosen)):
            parsed = self._nothing(chosen)
        elif text is None:
            parsed = await self._not_text(body, chosen)
        elif self._more:
            self._refuse_mapping()
            parsed = Parsed("text")
        else:
            parsed = await self._parse(text, chosen)
        await self._map(parsed)
        if text is not None and keep is not None and (self._more or len(text) > keep):
            await self._truncate(parsed, cut(text, keep))
        parsed.redacted = self._redacted
        return parsed

    async def text(self, body: bytes) -> bytes | None:
        """The body as scrubbed UTF-8; None if it is not text."""
        self._charset = declared_charset(body, self._media)
        if self._charset != UTF_8:
            if self._reading.rules.charsets == "utf-8":
                return None
            body = await self._scrub(body)  # decoding under a false label would disguise an echo
        if self._charset != UTF_8 or not body.isascii() or b"\0" in body:
            if (decoded := await to_utf8(body, self._charset, self._more)) is None:
                return None
            body = decoded
        text = await self._scrub(body)
        return without_open_end(text, self._scrubber) if self._more else text

    def _nothing(self, chosen: ResponseFormat) -> Parsed:
        parsed = Parsed(chosen)
        if self._reading.rules.keep_text and chosen != "binary":
            parsed.text = ""
        if chosen == "csv":
            parsed.columns, parsed.row_count = [], 0
        return parsed

    async def _parse(self, text: bytes, chosen: ResponseFormat) -> Parsed:
        try:
            parsed = await self._structure(text, chosen)
        except StepError as error:
            is_malformed = error.code == Code.RESPONSE_NOT_PARSED and not isinstance(error, WorkerLostError)
            if not (is_malformed and falls_back_to_text(chosen, self._reading)):
                raise
            parsed = await self._structure(text, "text")
        if self._reading.rules.keep_text:
            is_text = parsed.format == "text"
            parsed.text = parsed.value if is_text else Raw(await quoted_text(text))
        return parsed

    async def _structure(self, text: bytes, chosen: ResponseFormat) -> Parsed:
        parsed = Parsed(chosen)
        if chosen == "json":
            await self._run(jobs.CheckJson(), text)
            value = text
        elif chosen == "text":
            value = await quoted_text(text)
        elif chosen == "csv":
            job = jobs.ParseCsv(self._reading.csv_delimiter, limit=self._limit)
            rows, columns, count = await self._run(job, text)
            value = await self._scrub_parsed(rows)
            parsed.columns, parsed.row_count = Raw(await self._scrub_parsed(columns)), int(count)
        elif chosen == "xml":
            [keys] = await self._run(jobs.ParseXml(self._reading.xml_lists, limit=self._limit), text)
            value = await self._scrub_parsed(keys)
        else:
            [keys] = await self._run(jobs.ParseForm(self._charset, limit=self._limit), text)
            value = await self._scrub_parsed(keys)
        self._document, parsed.value = value, Raw(value)
        return parsed

    async def _not_text(self, body: bytes, chosen: ResponseFormat) -> Parsed:
        named, rule = self._reading.format, self._reading.rules.not_text
        if named in ("pdf", "binary") or (named == "auto" and rule == "bytes"):
            return await self._bytes(body, "pdf" if chosen == "pdf" else "binary")
        if named == "auto" and rule == "null":
            return Parsed("binary")
        label = self._media.essence or "no content type"
        if self._charset != UTF_8:
            label += f", charset {self._charset}"
        is_unread = self._charset != UTF_8 and self._reading.rules.charsets == "utf-8"
        raise StepError(
            Code.RESPONSE_NOT_TEXT,
            f"The response ({label}, {'over ' if self._more else ''}{len(body)} bytes) is not "
            f"{'UTF-8, the one charset that this profile reads' if is_unread else 'text'}. "
            "Set response_format to binary to get its bytes.",
        )

    async def _bytes(self, body: bytes, chosen: ResponseFormat) -> Parsed:
        if self._more or len(body) > (self._reading.keep_bytes or len(body)):
            raise self._needs_whole_body()
        await self._refuse_echo(body)
        parsed = Parsed(chosen)
        keep_text = self._reading.rules.keep_text
        if chosen == "binary" or keep_text:
            self._document = await quoted_bytes(body)
            parsed.content = Raw(self._document) if keep_text else UNSET
        if chosen == "pdf":
            self._document, count, unwrapped = await self._run(jobs.ParsePdf(limit=self._limit), body)
            await self._refuse_echo(self._document)
            await self._refuse_echo(unwrapped)
            parsed.text, parsed.page_count = Raw(self._document) if keep_text else UNSET, int(count)
        parsed.value = Raw(self._document)
        return parsed

    async def _map(self, parsed: Parsed) -> None:
        mapping, success_when = self._reading.output_mapping, self._reading.success_when
        if mapping is None and success_when is None:
            return
        job = jobs.Map(mapping or {}, success_when, limit=self._limit)
        mapped, verdict = await self._run(job, self._document)
        parsed.succeeded = verdict == b"true"
        if mapping is not None:
            parsed.mapped = Raw(await self._scrub_json(mapped))

    def _refuse_mapping(self) -> None:
        if self._reading.output_mapping is not None or self._reading.success_when is not None:
            raise self._needs_whole_body()

    async def _truncate(self, parsed: Parsed, kept: bytes) -> None:
        """Part of a document is no document, so what is kept is text."""
        if self._reading.format not in ("auto", "text"):
            raise self._needs_whole_body()
        parsed.format, parsed.truncated = "text", True
        parsed.value = Raw(await quoted_text(kept))
        parsed.text = parsed.value if self._reading.rules.keep_text else UNSET
        parsed.columns = parsed.row_count = UNSET

    def _needs_whole_body(self) -> StepError:
        return StepError(
            Code.RESPONSE_TOO_LARGE,
            f"The response is larger than the {self._reading.keep_bytes:,} bytes that this profile keeps. "
            "response_format, output_mapping and success_when need all of it.",
        )

    async def _scrub(self, data: bytes) -> bytes:
        clean = await scrub(data, self._scrubber)
        self._redacted |= clean is not data
        return clean

    async def _scrub_json(self, document: bytes) -> bytes:
        clean = await self._scrub(document)
        if clean is not document:
            try:
                await self._run(jobs.CheckJson(), clean)
            except StepError:
                raise _cannot_redact() from None
        return clean

    async def _scrub_parsed(self, document: bytes) -> bytes:
        """Parsing joins and unescapes text, so it can bring out an echo that the body's text hid."""
        clean = await self._scrub_json(document)
        if clean is not document and (self._reading.rules.keep_text or self._reading.keep_bytes):
            raise _cannot_redact()  # the text, which may be handed back too, still holds it
        return clean

    async def _refuse_echo(self, data: bytes) -> None:
        if await scrub(data, self._scrubber) is not data:
            raise _cannot_redact()


def _is_blank(text: bytes, chosen: ResponseFormat) -> bool:
    return not text or (chosen != "text" and len(text) <= jobs.QUICK_PASS and text.isspace())


def _cannot_redact() -> StepError:
    message = "The response holds the credential's secret in a place where it cannot be redacted."
    return StepError(Code.SECRET_IN_RESPONSE, message)
