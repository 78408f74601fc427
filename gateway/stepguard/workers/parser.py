"""The entry point for parsing response bodies. It runs each job on the event loop or in a worker."""

from msgspec.structs import replace

from stepguard.bodies.charsets import UTF_8, choose_charset
from stepguard.bodies.options import ParsedBody, ParseOptions, parse_media_type
from stepguard.bodies.output import expansion_limit
from stepguard.errors import Code, StepError
from stepguard.executors import Resources
from stepguard.json_values import json_value
from stepguard.redaction.redactor import Redactor
from stepguard.workers import jobs
from stepguard.workers.processes import WorkerCrashError, WorkerPool
from stepguard.workers.reader import BodyReader
from stepguard.workers.slicing import to_utf8

_PREVIEW_BYTES = 16 * 2**10
_LIGHT_SECONDS = 5
_LIGHT_MEMORY = 56 * 2**20
_MIN_HEAVY_MEMORY = 256 * 2**20


def plain_json(
    body: bytes, content_type: str, options: ParseOptions, redactor: Redactor | None
) -> ParsedBody | None:
    """Parse the common case at once: small JSON in UTF-8, with no echo and no expression. Else give None."""
    if options.output_mapping is not None or options.success_when is not None:
        return None
    media = parse_media_type(content_type)
    if (
        len(body) > jobs.MAX_LOOP_SCAN
        or (options.keep_bytes is not None and len(body) > options.keep_bytes)
        or options.choose_format(media) != "json"
        or (options.charset or media.charset) not in (None, UTF_8)
        or (redactor is not None and redactor.may_contain(body))
        or (value := json_value(body)) is None
    ):
        return None
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return None
    return ParsedBody("json", value, text) if options.rules.keep_text else ParsedBody("json", value)


class BodyParser:
    """Parses bodies for all requests.

    Small jobs have their own *light* workers, so they never wait behind a PDF or a large body in a *heavy*
    one. One caller can use `workers` of each kind, and one more is kept for other callers if memory allows.
    `seconds` bounds one job, and `memory_bytes` all workers together.
    """

    def __init__(self, *, workers: int = 2, seconds: float = 30, memory_bytes: int = 3 * 2**30) -> None:
        size = workers + 1
        heavy_memory = max(memory_bytes - size * _LIGHT_MEMORY, _LIGHT_MEMORY)
        heavy_size = max(1, min(size, heavy_memory // _MIN_HEAVY_MEMORY))
        self._light = WorkerPool(size, min(seconds, _LIGHT_SECONDS), _LIGHT_MEMORY)
        self.heavy = WorkerPool(heavy_size, seconds, heavy_memory // heavy_size)

    def close(self) -> None:
        self._light.close()
        self.heavy.close()

    async def read(
        self,
        body: bytes,
        content_type: str,
        options: ParseOptions,
        redactor: Redactor | None,
        resources: Resources,
        *,
        more: bool = False,
    ) -> ParsedBody:
        """Parse a body. The output stays reserved in `resources`.

        With `more`, `body` is only the start of the response: `options.bytes_needed` of it.
        """
        if redactor is not None:
            # A refusal names the type in lower case, where no later search would find an echo.
            content_type = redactor.redact(content_type.encode(errors="replace")).decode()
        reader = BodyReader(
            self.run, body, parse_media_type(content_type), options, redactor, resources, more
        )
        kept = 0
        try:
            parsed = await reader.read()
            kept = parsed.size
            return parsed
        finally:
            reader.release(kept)

    async def preview(
        self,
        body: bytes,
        content_type: str,
        options: ParseOptions,
        redactor: Redactor | None,
        resources: Resources,
        characters: int,
        *,
        more: bool = False,
    ) -> str:
        """Give the redacted start of an error's body, or "" if it is not text. `more` is as for `read`."""
        media = parse_media_type(content_type)
        reach = redactor.reach if redactor else 0
        size = _PREVIEW_BYTES + 4 * (characters + reach)
        may_be_cut = options.keep_bytes is not None and len(body) >= options.keep_bytes + reach
        more = more or may_be_cut or len(body) > size
        reader = BodyReader(self.run, body[:size], media, options, redactor, resources, more)
        try:
            _, text = await reader.decode()
        except StepError:
            return ""
        finally:
            reader.release(0)
        return "" if text is None or media.is_binary else text.decode()[:characters]

    async def stops_midway(self, body: bytes, content_type: str, resources: Resources) -> bool:
        """Whether the body begins the JSON or XML that its media type promises, and does not finish it."""
        media = parse_media_type(content_type)
        if not (media.is_json or media.is_xml):
            return False
        reserved = []

        async def reserve(size: int) -> None:
            await resources.reserve(size)
            reserved.append(size)

        try:
            charset = choose_charset(body, media.charset, is_xml=media.is_xml)
            text = await to_utf8(body, charset, reserve, more=True)
            return bool(text and await self.run(jobs.FindCut(media.is_xml), text, resources))
        finally:
            resources.unreserve(sum(reserved))

    async def run(self, job: jobs.Job, data: bytes, resources: Resources) -> list[bytes]:
        """Run a job in the cheapest place that can hold it. The output stays reserved in `resources`.

        Most output is small, so the job's whole limit is reserved only after a lower one was not enough.
        """
        fits_loop = job.fits_loop(data)
        first_limit = jobs.MAX_LOOP_OUTPUT if fits_loop else expansion_limit(len(data))
        first = replace(job, limit=first_limit) if first_limit < job.limit else job
        try:
            if not fits_loop:
                return await self._run_in_worker(first, data, resources)
            parts = first.run(data)
        except StepError as error:
            if error.code != Code.RESPONSE_TOO_LARGE or first_limit >= job.limit:
                raise
            return await self._run_in_worker(job, data, resources)
        if parts:
            await resources.reserve(sum(map(len, parts)))
        return parts

    async def _run_in_worker(self, job: jobs.Job, data: bytes, resources: Resources) -> list[bytes]:
        await resources.reserve(job.limit)
        parts: list[bytes] = []
        try:
            pool = self._light if job.fits_light_worker(len(data)) else self.heavy
            try:
                parts = await pool.run(job, data, resources.caller)
            except WorkerCrashError:
                if pool is self.heavy:
                    raise
                parts = await self.heavy.run(job, data, resources.caller)  # it has more memory
            return parts
        finally:
            resources.unreserve(job.limit - sum(map(len, parts)))
