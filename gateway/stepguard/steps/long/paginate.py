"""Runs `paginate`: fetches every page, and gathers the items in memory or in a file."""

import asyncio
import re
from time import monotonic

from msgspec import Raw
from msgspec.structs import replace

from stepguard.bodies.options import ParseOptions
from stepguard.bodies.output import not_parsed
from stepguard.errors import Code, Delivery, StepError
from stepguard.json_values import NULL
from stepguard.steps.long.follow_up import Evaluation, FollowUp, LongStep, document_options, echo_error
from stepguard.steps.long.next_page import (
    Page,
    Pager,
    Position,
    as_scalar,
    is_empty,
    next_expression,
    page_plan,
)
from stepguard.steps.long.signs import reported_error
from stepguard.steps.plan import Plan
from stepguard.steps.report import empty_result, failed_result
from stepguard.steps.result import Result
from stepguard.steps.schema import Paginate
from stepguard.url import Url

_MAX_SECONDS = 600
_MAX_HELD_HOPS = 1000
_ITEMS_PATH = re.compile(r'\Abody\.([\w.:"-]+)')


class Pagination:
    """Pages through one list. `plan` asks for it, without a position, unless it has no URL of its own."""

    def __init__(self, step: LongStep, plan: Plan, settings: Paginate, *, has_url: bool = True) -> None:
        self._has_url = has_url
        self._step = step
        self._context = step.context
        self._download = step.download
        reading = replace(plan.reading, output_mapping=None)  # that is for the list of all items
        self._plan = replace(plan, reading=reading, fail_on_error_status=True)
        # In XML, a page with one item has no list unless its path is named.
        paths = tuple(path.replace('"', "") for path in _ITEMS_PATH.findall(settings.items))
        self._options = replace(document_options(reading), xml_lists=reading.xml_lists + paths)
        self._settings = settings
        self._pager = Pager(settings, plan.url)
        self._seconds = settings.max_seconds or _MAX_SECONDS
        self._deadline = monotonic() + self._seconds
        self._fetching: dict[Position, asyncio.Task[Page | Result]] = {}
        self._parsing = asyncio.Lock()  # so that a step uses one worker, and parses one page at a time
        self._kept: list[bytes] = []
        self._size = 0
        self._count = 0

    async def run(self, first: FollowUp | None = None) -> Result:
        """Give every item, or a failure. `first` has the first page's response, if that is here already."""
        pager = self._pager
        number = 1
        try:
            while not pager.is_done:
                number = pager.pages + 1
                page = await (self._read(first) if first and number == 1 else self._next_page())
                if isinstance(page, Result):
                    return self._at_page(number, page)
                pager.add(page)
                await self._keep(page.lines)
                self._report()
            return await self._result()
        except StepError as error:
            return self._at_page(number, failed_result(self._context, self._plan, error))
        finally:
            await self._drop(list(self._fetching))

    async def _next_page(self) -> Page | Result:
        pager = self._pager
        positions = pager.upcoming() if self._plan.is_repeatable else [pager.position]
        if len(positions) == 1 and not self._fetching:
            return await self._fetch(pager.position, pager.pages + 1)
        await self._drop([position for position in self._fetching if position not in positions])
        for number, position in enumerate(positions, pager.pages + 1):
            if position not in self._fetching:
                self._fetching[position] = asyncio.create_task(self._fetch(position, number))
        page = await self._fetching.pop(pager.position)
        if isinstance(page, Result) and page.error and page.error.code is Code.RATE_LIMITED:
            # The rule refused it, unsent, because the step's other pages had the turns before it.
            pager.concurrency = 1
            await self._drop(list(self._fetching))
            return await self._fetch(pager.position, pager.pages + 1)
        return page

    async def _drop(self, positions: list[Position]) -> None:
        """Stop fetching pages that are no longer wanted."""
        tasks = [self._fetching.pop(position) for position in positions]
        for task in tasks:
            task.cancel()
        for page in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(page, Page):
                self._context.unreserve(len(page.lines))

    async def _fetch(self, position: Position, number: int) -> Page | Result:
        """Give the page, or the result of a step that ends at it."""
        if not (self._has_url or isinstance(position, Url)):  # a GET where the write went is another list
            raise StepError(Code.BAD_RESPONSE, "The job's response has no URL to get pages at. Set poll.url.")
        plan = page_plan(self._plan, self._settings, position, number)
        is_first = number == 1 and self._step.loops.poll is None
        if is_first:  # later pages fail on any error status
            plan = replace(plan, fail_on_error_status=self._step.plan.fail_on_error_status)
        with FollowUp(self._context, plan, is_first=is_first) as request:
            try:
                if monotonic() >= self._deadline:
                    raise StepError(Code.TIMEOUT, "")
                response = await request.send(self._deadline)
                if not response.is_success:
                    return await request.result()
                if is_first:
                    self._follow_redirected_write(request)
                async with self._parsing:
                    return await self._read(request)
            except StepError as error:
                if error.code is Code.TIMEOUT and monotonic() >= self._deadline:
                    message = f"The pages took longer than {self._seconds:g} s (paginate.max_seconds)."
                    return await request.failure(StepError(Code.TIMEOUT, message))
                return await request.failure(error)

    def _follow_redirected_write(self, first: FollowUp) -> None:
        """After a write that redirects to its result, get further pages there, and do not write again."""
        place = self._settings.placement
        if self._plan.method != "GET" and first.get_url and not (place and place.body):
            self._plan = self._plan.get(first.get_url)

    async def _read(self, request: FollowUp) -> Page:
        """Read a successful response. The page's lines are counted in the step's budget."""
        settings = self._settings
        response = request.response
        source = next_expression(settings)
        if response.status == 204:  # an empty page, whose headers may still lead to another
            return Page(
                next=self._next(request, await request.evaluate({"next": source})) if source else None
            )
        parsed = await request.parse(self._options)
        if not parsed.succeeded:
            raise StepError(Code.ERROR_BODY, "The response does not meet success_when.")
        request.check_can_evaluate("paginate.items", settings.items)
        expressions = {"next": source, "total": settings.total, "while": settings.while_}
        found = await request.evaluate(expressions, settings.items)
        rows = int(bytes(found.values["rows"]))
        self._check_for_error(found, rows)
        if response.status == 202 and not rows:
            raise not_ready_error()
        if self._download is not None and request.is_redacted and b"REDACTED" in found.lines:
            raise echo_error()  # as for any file that `save_to` writes
        page = Page(
            lines=found.lines,
            rows=rows,
            row_lines=found.row_lines,
            size=parsed.size + 1,
            total=_total(found) if settings.total else None,
            has_more=settings.while_ is None or _has_more(found),
            outline=found.outline,
        )
        if source is not None and page.has_more:
            page.next = self._next(request, found)
        if self._pager.pages == 0 or (source is not None and page.next is None):
            page.outline |= request.head_outline()
        self._context.reservation.resize(self._context.reservation.size + len(page.lines))
        return page

    def _check_for_error(self, found: Evaluation, rows: int) -> None:
        """Refuse an error with status 200, which would look like an empty page, or like part of a page."""
        items = self._settings.items
        may_be_partial = items.startswith("body.data.") and "body.errors" in found.outline  # as in GraphQL
        is_suspect = (may_be_partial or not rows) and self._options.success_when is None
        if is_suspect and (key := reported_error(found.outline, items)):
            message = f"The response reports an error at {key}. If that is no failure, set success_when."
            raise StepError(Code.ERROR_BODY, message)

    def _next(self, request: FollowUp, found: Evaluation) -> Url | Raw | None:
        if is_empty(value := _value(found, "next")):
            return None
        return request.cursor(value) if self._settings.cursor else request.url(value, "paginate.next_url")

    async def _keep(self, lines: bytes) -> None:
        self._size += len(lines)
        self._count += lines.count(b"\n")
        limit = self._plan.max_saved_bytes if self._download else self._plan.reading.max_bytes
        if self._size > limit:
            advice = "" if self._download else " Use save_to, or pick fewer fields in paginate.items."
            message = f"The items exceed the limit of {limit:,} bytes (max_response_bytes).{advice}"
            raise StepError(Code.RESPONSE_TOO_LARGE, message)
        if self._download is None:
            self._kept.append(lines.replace(b"\n", b","))
        else:
            await self._download.append(lines)
            self._context.unreserve(len(lines))

    def _report(self) -> None:
        pager = self._pager
        self._context.gateway.long_steps.pages += 1
        self._step.audit_hops(_MAX_HELD_HOPS)
        of_total = "" if pager.total is None else f" of {pager.total:,}"
        self._step.on_progress(f"page {pager.pages:,}, {self._count:,}{of_total} items")

    async def _result(self) -> Result:
        context = self._context
        result = empty_result(context, self._plan, context.record.attempts or 1)
        result = replace(result, ok=True, pages=self._pager.pages, redacted=context.record.redacted)
        if self._download is not None:
            return replace(result, file=await self._download.publish(), item_count=self._count)
        items = b"[%b]" % b"".join(self._kept).removesuffix(b",")
        self._kept.clear()
        if (mapping := self._step.plan.reading.output_mapping) is not None:
            result.mapped = await self._map(items, mapping)
        return replace(result, items=Raw(items))

    async def _map(self, items: bytes, mapping: dict[str, str]) -> object:
        context = self._context
        plan = self._plan
        options = ParseOptions(
            rules=plan.reading.rules, max_bytes=plan.reading.max_bytes, output_mapping=mapping
        )
        redactor = context.credentials.credential(plan.credential_id).redactor if plan.credential_id else None
        with context.scope.until():
            parser = context.gateway.body_parser
            return (await parser.read(items, "application/json", options, redactor, context)).mapped

    def _at_page(self, number: int, result: Result) -> Result:
        """Make one page's failure the step's."""
        if (error := result.error) is None:
            return result  # the first page has an error status, which the step allows
        error = replace(error, message=f"Page {number:,}: {error.message}")
        if number > 1:
            error.retryable &= self._step.loops.poll is not None or self._step.plan.is_resubmittable
            is_in_doubt = self._plan.method != "GET" and result.delivery is Delivery.UNKNOWN
            result = replace(result, delivery=result.delivery if is_in_doubt else Delivery.ANSWERED)
        return replace(result, error=error)


def not_ready_error() -> StepError:
    """Make the error for status 202 in place of a page or a job's result."""
    message = "Status 202 says that the result is not ready. Submit the step again, or poll until it is."
    return StepError(Code.BAD_RESPONSE, message, is_transient=True)


def _value(found: Evaluation, name: str) -> Raw:
    if name not in found.values:
        raise not_parsed(f"paginate's expression for {name} met a value of the wrong type in the response.")
    return found.values[name]


def _total(found: Evaluation) -> int | None:
    if (value := _value(found, "total")) == NULL:
        return None
    text = as_scalar(bytes(value), "paginate.total").removesuffix(".0")
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise not_parsed("paginate.total must give the count of all items, as a whole number.")
    return int(text)


def _has_more(found: Evaluation) -> bool:
    if (value := bytes(_value(found, "while"))) not in (b"true", b"false"):
        raise not_parsed("paginate.while must give true or false. Check its names, or write a comparison.")
    return value == b"true"
