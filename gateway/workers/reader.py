"""Reads response bodies, and decides where each job runs."""

from msgspec.structs import replace

from gateway.content.json import json_value
from gateway.content.media import parse_media_type
from gateway.content.reading import Parsed, Reading, Scrubber, choose_format
from gateway.content.text import UTF_8, declared_charset
from gateway.model.errors import Code, StepError
from gateway.workers import jobs
from gateway.workers.pipeline import Pipeline
from gateway.workers.pool import Pool
from gateway.workers.scrubbing import scrub
from gateway.workers.slicing import to_utf8

_QUICK_OUTPUT = 2**20
_PREVIEW_BYTES = 16 * 1024


class BodyReader:
    """`workers`, `seconds` and `memory_bytes` bound the processes for each size of job, and each job."""

    def __init__(self, *, workers: int = 2, seconds: float = 30, memory_bytes: int = 2**30) -> None:
        # Small jobs have their own workers, so that they never wait behind a PDF or a large body.
        self._light = Pool(workers, min(seconds, 5), min(memory_bytes, 2**29))
        self._heavy = Pool(workers, seconds, memory_bytes)

    def close(self) -> None:
        self._light.close()
        self._heavy.close()

    async def read(
        self,
        body: bytes,
        content_type: str,
        reading: Reading,
        scrubber: Scrubber | None,
        *,
        more: bool = False,
    ) -> Parsed:
        """With `more`, `body` is only the start: at least `keep_bytes` and the scrubber's reach."""
        if scrubber is not None:
            # A refusal names the type in lower case, where no later search would find an echo.
            content_type = scrubber.scrub(content_type.encode(errors="replace")).decode()
        media = parse_media_type(content_type)
        return await Pipeline(self._run, media, reading, scrubber, more).read(
            body, choose_format(media, reading)
        )

    async def preview(
        self,
        body: bytes,
        content_type: str,
        reading: Reading,
        scrubber: Scrubber | None,
        characters: int,
        *,
        more: bool = False,
    ) -> str:
        """The start of an error's body; empty if it is not text. `more` is as for `read`."""
        media = parse_media_type(content_type)
        reach = scrubber.reach if scrubber else 0
        size = _PREVIEW_BYTES + 4 * (characters + reach)
        may_be_cut = reading.keep_bytes is not None and len(body) >= reading.keep_bytes + reach
        pipeline = Pipeline(self._run, media, reading, scrubber, more or may_be_cut or len(body) > size)
        try:
            text = None if media.is_binary else await pipeline.text(body[:size])
        except StepError:
            return ""
        return "" if text is None else text.decode()[:characters]

    async def stops_midway(self, body: bytes, content_type: str, scrubber: Scrubber | None) -> bool:
        """Whether the body begins the JSON or XML that its label promises, and leaves it open."""
        media = parse_media_type(content_type)
        if not (media.is_json or media.is_xml):
            return False
        text = await to_utf8(await scrub(body, scrubber), declared_charset(body, media), more=True)
        return bool(text and await self._run(jobs.FindCut(media.is_xml), await scrub(text, scrubber)))

    async def _run(self, job: jobs.Job, data: bytes) -> list[bytes]:
        if job.is_quick(len(data)):
            try:
                return replace(job, limit=min(job.limit, _QUICK_OUTPUT)).run(data)
            except StepError as error:
                if error.code != Code.RESPONSE_TOO_LARGE or job.limit <= _QUICK_OUTPUT:
                    raise
            return await self._heavy.run(job, data)
        is_light = len(data) <= jobs.QUICK_PASS and not isinstance(job, jobs.ParsePdf)
        return await (self._light if is_light else self._heavy).run(job, data)


def plain_json(body: bytes, content_type: str, reading: Reading, scrubber: Scrubber | None) -> Parsed | None:
    """The common case without a wait: small, clean JSON in UTF-8, wanted as it is. None for anything else."""
    media = parse_media_type(content_type)
    if (
        len(body) > jobs.QUICK_PASS
        or (reading.keep_bytes is not None and len(body) > reading.keep_bytes)
        or choose_format(media, reading) != "json"
        or media.charset not in (None, UTF_8)
        or reading.output_mapping is not None
        or reading.success_when is not None
        or (scrubber is not None and scrubber.suspects(body))
        or (value := json_value(body)) is None
    ):
        return None
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return None
    return Parsed("json", value, text) if reading.rules.keep_text else Parsed("json", value)
