"""Runs `poll`: finds a job's URL in the first response, asks there until the job ends, and gets its result.

Between those two parts the job is a `still_running` result with a `poll` link, which the journal can store.
"""

from time import monotonic, time

from msgspec import Raw
from msgspec.structs import replace

from stepguard.bodies.mapping import uses_key
from stepguard.bodies.output import not_parsed
from stepguard.errors import Code, StepError
from stepguard.json_values import NULL
from stepguard.messages import retry_after
from stepguard.steps.files import Download
from stepguard.steps.long.follow_up import Evaluation, FollowUp, LongStep, document_options
from stepguard.steps.long.next_page import is_empty
from stepguard.steps.long.paginate import Pagination, not_ready_error
from stepguard.steps.long.signs import with_similar_keys
from stepguard.steps.plan import Plan
from stepguard.steps.report import empty_result
from stepguard.steps.result import Failure, Result
from stepguard.steps.schema import Poll
from stepguard.upstream.response import Response
from stepguard.url import Url, parse_url

_MAX_SECONDS = 600
_INTERVAL_SECONDS = 1
_LONG_WAIT_SECONDS = 10
_MIN_WAIT_SECONDS = 0.01
_MAX_HELD_HOPS = 20
_LOCATION = "headers.location"
_NOT_FAILED = (b"0", b'"0"', b'"false"')  # XML and headers have only text


class Polling:
    """Follows one job."""

    __slots__ = ("_settings", "_step")

    def __init__(self, step: LongStep, settings: Poll) -> None:
        self._step = step
        self._settings = settings

    async def start(self) -> Result:
        """Send the step's own request. Gives the running job, or else the step's result."""
        step = self._step
        with FollowUp(step.context, step.plan, is_first=True) as request:
            try:
                result = await self._send_first(request)
            except StepError as error:
                result = await request.failure(error)
        delivery = step.context.delivery
        if result.error and not result.is_running and delivery.was_sent and not delivery.was_declined:
            result.error.retryable &= step.plan.is_resubmittable  # a GET after the write may have failed
        return replace(result, delivery=delivery.state)

    async def adopt(self, confirmation: FollowUp) -> Result:
        """Give the running job that `confirm` has found. Raises StepError."""
        return self._running(await self._job_url(confirmation), confirmation.response)

    def next_poll(self, job: Result) -> tuple[str, float]:
        """Give a running job's URL, and the seconds to wait before asking there."""
        assert job.links is not None
        assert job.error is not None
        return job.links["poll"], 0 if job.replayed else job.error.retry_after_seconds or 0

    async def wait(self, url: str, delay: float) -> Result:
        """Poll a running job. Gives the step's result, which is `still_running` if the time runs out."""
        step = self._step
        deadline = monotonic() + (self._settings.max_seconds or _MAX_SECONDS)
        counts = step.context.gateway.long_steps
        counts.running_polls += 1
        try:
            while monotonic() + delay < deadline:
                # A crash in a long wait must not lose the record of what was sent.
                step.audit_hops(1 if delay >= _LONG_WAIT_SECONDS else _MAX_HELD_HOPS)
                step.on_progress("waiting for the job")
                await step.context.scope.pause(delay)  # after a drain or a hang-up, the next request refuses
                outcome = await self._poll_once(parse_url(url), deadline)
                if isinstance(outcome, Result):
                    return outcome
                delay = outcome
            return self._still_running(url, delay)
        finally:
            counts.running_polls -= 1

    async def _send_first(self, request: FollowUp) -> Result:
        settings = self._settings
        download = self._download_for(settings.url)
        try:
            response = await request.send(download=download)
        except StepError as error:
            # A write has redirected to its job, so the job exists, although it cannot be read just now.
            is_busy = error.code is Code.ERROR_STATUS and (error.status == 429 or (error.status or 0) >= 500)
            if is_busy and settings.url is None and request.plan.method != "GET" and request.get_url:
                return self._running(request.get_url, request.response)
            raise
        if not response.is_success:
            return await request.result()
        url = await self._job_url(request)
        # The response that starts a job is not shaped like its status, so `until` could misjudge it.
        is_judged = url is None if settings.until else settings.url is None
        if is_judged and await self._has_ended(request):
            return await self._finish(request, url or request.get_url, download)
        return self._running(url if settings.url else url or request.get_url, response)

    async def _poll_once(self, url: Url, deadline: float) -> Result | float:
        """Give the step's result, or the seconds to wait."""
        download = self._download_for()
        with FollowUp(self._step.context, self._step.plan.get(url)) as request:
            try:
                response = await request.send(deadline, download)
                if await self._has_ended(request):
                    return await self._finish(request, request.get_url or url, download)
                return self._delay(response)
            except StepError as error:
                if error.code is Code.TIMEOUT and monotonic() >= deadline:
                    return self._settings.interval_seconds or _INTERVAL_SECONDS
                return await request.failure(error)

    async def _job_url(self, request: FollowUp) -> Url | None:
        value = await self._evaluate(request, self._settings.url or _LOCATION)
        return None if is_empty(value) else request.url(value, "poll.url")

    async def _evaluate(self, request: FollowUp, expression: str) -> Raw:
        await self._parse_for(request, expression)
        return (await request.evaluate({"url": expression})).values.get("url", NULL)

    async def _has_ended(self, request: FollowUp) -> bool:
        """Judge one response. Raises StepError if the job has failed."""
        until = self._settings.until
        fail_when = self._settings.fail_when
        is_accepted = request.response.status == 202
        if until is None and fail_when is None:
            return not is_accepted
        await self._parse_for(request, until, fail_when)
        if fail_when is not None and not request.can_evaluate(fail_when):
            fail_when = None  # the job's result may be a file
        found = await request.evaluate({"until": until, "fail_when": fail_when})
        if _has_failed(found):
            raise StepError(Code.ERROR_BODY, "The job has failed: its response meets poll.fail_when.")
        has_ended = not is_accepted if until is None else _meets_until(request, found, until)
        corrected = with_similar_keys(found.outline, fail_when) if has_ended and fail_when else None
        if corrected and _has_failed(await request.evaluate({"fail_when": corrected})):
            raise not_parsed(f"poll.fail_when has a name that the response lacks. Did you mean {corrected}?")
        return has_ended

    async def _finish(self, last: FollowUp, url: Url | None, written: Download | None) -> Result:
        """Make the result of a job that has ended. `written` has the last response's body, if it is given."""
        step = self._step
        if not last.response.is_success:
            return await last.result()
        if (expression := self._settings.result_url) is not None:
            url = last.url(await self._evaluate(last, expression), "poll.result_url")
            return await self._fetch_result(step.plan.get(url))
        if (paginate := step.loops.paginate) is not None:
            is_numbered = paginate.offset or paginate.page  # such a page must be asked for by its number
            pages = Pagination(step, step.plan.get(url or step.plan.url), paginate, has_url=url is not None)
            return await pages.run(None if is_numbered else last)
        if step.download is not None and written is None:
            await last.save_body(step.download)
        return await last.result(step.download)

    async def _fetch_result(self, plan: Plan) -> Result:
        step = self._step
        if step.loops.paginate is not None:
            return await Pagination(step, plan, step.loops.paginate).run()
        with FollowUp(step.context, plan) as request:
            try:
                if (await request.send(download=step.download)).status == 202:
                    raise not_ready_error()
                return await request.result(step.download)
            except StepError as error:
                return await request.failure(error)

    async def _parse_for(self, request: FollowUp, *expressions: str | None) -> None:
        if any(text is not None and uses_key(text, "body") for text in expressions):
            # `response_format` and `success_when` are about the job's result, and not about its status.
            options = replace(document_options(request.plan.reading), format="auto", success_when=None)
            await request.parse(replace(options, rules=replace(options.rules, bad_json="text")))

    def _download_for(self, *expressions: str | None) -> Download | None:
        """Give the file if a response may go straight to it: any may be the last, and none must be read."""
        settings = self._settings
        texts = filter(None, (settings.until, settings.fail_when, *expressions))
        reads_body = any(uses_key(text, "body") for text in texts)
        return None if reads_body or settings.result_url or self._step.loops.paginate else self._step.download

    def _delay(self, response: Response) -> float:
        asked = retry_after(response.headers, time())
        return max(asked or self._settings.interval_seconds or _INTERVAL_SECONDS, _MIN_WAIT_SECONDS)

    def _running(self, url: Url | None, response: Response) -> Result:
        if url is None:
            cause = "poll.url gave no URL" if self._settings.url else "There is no Location, and no poll.url"
            advice = " In join(), a number needs to_string()." if "join" in (self._settings.url or "") else ""
            raise StepError(Code.BAD_RESPONSE, f"{cause}, so the job cannot be followed.{advice}")
        return self._still_running(str(url), self._delay(response))

    def _still_running(self, url: str, delay: float) -> Result:
        seconds = self._settings.max_seconds or _MAX_SECONDS
        message = f"The job is still running (poll.max_seconds = {seconds:g}). Raise it, or check poll.until."
        error = Failure(Code.STILL_RUNNING, message, retryable=True, retry_after_seconds=delay)
        return replace(empty_result(self._step.context, self._step.plan, 1), error=error, links={"poll": url})


def _has_failed(found: Evaluation) -> bool:
    value = found.values.get("fail_when", NULL)
    return not is_empty(value) and bytes(value) not in _NOT_FAILED


def _meets_until(request: FollowUp, found: Evaluation, until: str) -> bool:
    response = request.response
    if not request.can_evaluate(until) and (response.status == 202 or not response.is_success):
        return False
    request.check_can_evaluate("poll.until", until)
    verdict = bytes(found.values.get("until", NULL))
    if verdict not in (b"true", b"false", b"null"):
        raise not_parsed("poll.until must give true or false. Write a comparison.")
    if verdict == b"true" and response.is_success:
        found.check_condition("poll.until", until)
    return verdict == b"true"
