"""Builds a step's result from its last attempt: parses the body, and shapes it as the profile says."""

from contextlib import suppress
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from stepguard.bodies.options import ParsedBody, ParseOptions
from stepguard.errors import Code, Delivery, StepError
from stepguard.runtime.context import RequestContext
from stepguard.steps.attempts import Attempt, status_error
from stepguard.steps.files import Download
from stepguard.steps.plan import Plan
from stepguard.steps.result import ErrorKind, Failure, HttpFailure, ResponseFields, Result, parse_links
from stepguard.steps.retries import is_retryable
from stepguard.telemetry.audit import elapsed_ms
from stepguard.upstream.response import Response
from stepguard.workers.parser import plain_json

_PREVIEW_CHARACTERS = 500
_KINDS: dict[Code, ErrorKind] = {
    Code.ADDRESS_REFUSED: "configuration",
    Code.POLICY_DENIED: "configuration",
    Code.CREDENTIAL_UNAVAILABLE: "configuration",
    Code.FILE_UNAVAILABLE: "request_body",
    Code.REQUEST_TOO_LARGE: "request_body",
    Code.CONNECTION_LOST: "transport",
    Code.TIMEOUT: "transport",
}


async def make_result(
    context: RequestContext, plan: Plan, attempt: Attempt, download: Download | None
) -> Result:
    """Build the result of a step from its last attempt."""
    response = attempt.response
    result = empty_result(context, plan, len(attempt.log) or 1)
    if result.attempts > 1:
        result.attempt_log = list(attempt.log)
    error = (status_error(response) if plan.fail_on_error_status else None) or attempt.error
    if response is not None and error is None:
        try:
            if not response.is_success:
                parsed = await _parse_allowed_error(context, plan.reading, attempt, response)
            elif download is not None:
                result.file = await download.publish()
                parsed = ParsedBody("binary")
            else:
                at_once = plain_json(attempt.body, response.content_type, plan.reading, response.redactor)
                parsed = at_once or await parse_body(context, plan.reading, attempt, response)
            result.links = links_of(response)
        except StepError as failure:
            # Its frames, and those of a cancellation behind it, hold it and the body in a cycle.
            failure.__traceback__ = failure.__context__ = None
            error = failure
        else:
            result.ok = parsed.succeeded
            result.output = _output(context, plan, attempt, response, parsed)
            result.mapped = parsed.mapped
            result.redacted = parsed.redacted
            result.truncated = parsed.truncated
            if not result.ok:
                error = StepError(Code.ERROR_BODY, "The response does not meet success_when.")
    if error is not None:
        result = await _with_failure(context, plan, attempt, error, result)
    record = context.record
    if response is not None:
        result.redacted |= response.is_redacted
        record.status = response.status
        record.response_bytes = attempt.size
    record.attempts = result.attempts
    record.redacted = result.redacted
    result.duration_ms = elapsed_ms(context.started)
    return result


def failed_result(context: RequestContext, plan: Plan, error: StepError) -> Result:
    """Build the result of a step that failed before its first attempt, or met a bug."""
    hops = context.record.hops
    context.record.attempts = attempts = hops[-1].attempt if hops else 0
    return replace(empty_result(context, plan, attempts), error=_failure(context, plan, error, None))


def empty_result(context: RequestContext, plan: Plan, attempts: int) -> Result:
    """Build a result with what every step has, and no output or error yet."""
    request_id = context.record.request_id
    result = Result(False, request_id, context.delivery.state, attempts, elapsed_ms(context.started))
    result.stripped_headers = plan.stripped_headers
    result.ignored = plan.ignored
    return result


async def _with_failure(
    context: RequestContext, plan: Plan, attempt: Attempt, error: StepError, result: Result
) -> Result:
    """Add the error, and the provider's body where the profile shows it."""
    response = attempt.response
    style = plan.profile.on_error_status
    failure = _failure(context, plan, error, response)
    result = replace(result, error=failure, output=UNSET)
    is_shown = style != "status" or plan.wants_error_body
    if response is None or not is_shown or error.code not in (Code.ERROR_STATUS, Code.ERROR_BODY):
        return result
    # An error's body is seldom in the format that the step expected, and never hides the status.
    options = replace(plan.reading, format="auto", output_mapping=None, success_when=None)
    if style == "body" and not plan.wants_error_body:
        content_type = response.content_type
        more = attempt.size > len(attempt.body)
        failure.body = await context.gateway.body_parser.preview(
            attempt.body, content_type, options, response.redactor, context, _PREVIEW_CHARACTERS, more=more
        )
        result.redacted |= response.redactor is not None and "REDACTED" in failure.body
        return result
    parsed, why_missing = await _parse_or_text(context, options, attempt, response)
    if plan.wants_error_body:
        failure.body = parsed.value
        if attempt.error is not None and attempt.error is not error:
            why_missing = attempt.error.message
        if why_missing:
            failure.message += f" Its body is left out. {why_missing}"
    if failure.http is not None:
        failure.http.body = parsed.value
    elif style == "output":
        result.output = _output(context, plan, attempt, response, parsed)
    return replace(result, redacted=result.redacted or parsed.redacted, truncated=parsed.truncated)


def _failure(context: RequestContext, plan: Plan, error: StepError, response: Response | None) -> Failure:
    delivery = context.delivery
    context.record.cause = error.cause
    message = error.message
    if context.record.write and delivery.state is Delivery.UNKNOWN:
        message += f" The {plan.method} may have been carried out."
    elif context.record.write and response and response.is_success and error.code is not Code.ERROR_BODY:
        message += f" The server had accepted the {plan.method} with status {response.status}."
    status = response.status if response else None
    has_new_token = response is not None and response.has_new_token
    may_have_run = delivery.was_sent and not delivery.was_declined
    retryable = is_retryable(plan, error, may_have_run, has_new_token)
    failure = Failure(error.code, message, retryable, status, error.retry_after_seconds)
    if plan.profile.on_error_status == "http":
        failure.http = HttpFailure(
            _KINDS.get(error.code) or ("response" if response else "transport"), status
        )
    return failure


async def parse_body(
    context: RequestContext, options: ParseOptions, attempt: Attempt, response: Response
) -> ParsedBody:
    """Parse and redact an attempt's body. Raises StepError."""
    more = attempt.size > len(attempt.body)
    with context.scope.until():  # workers have their own time limit
        return await context.gateway.body_parser.read(
            attempt.body, response.content_type, options, response.redactor, context, more=more
        )


async def _parse_or_text(
    context: RequestContext, options: ParseOptions, attempt: Attempt, response: Response
) -> tuple[ParsedBody, str | None]:
    """Give a body parsed, or else as text, or else nothing and the reason."""
    with suppress(StepError):
        return await parse_body(context, options, attempt, response), None
    try:
        return await parse_body(context, replace(options, format="text"), attempt, response), None
    except StepError as error:
        return ParsedBody("text"), error.message


async def _parse_allowed_error(
    context: RequestContext, options: ParseOptions, attempt: Attempt, response: Response
) -> ParsedBody:
    """A step that branches on the status must not fail because a 404 is not the PDF that it hoped for."""
    try:
        return await parse_body(context, options, attempt, response)
    except StepError as error:
        if error.code is not Code.RESPONSE_NOT_PARSED:
            raise
    plainer = replace(options, format="json" if options.format == "json" else "auto", output_mapping=None)
    return await parse_body(context, plainer, attempt, response)


def links_of(response: Response) -> dict[str, str] | None:
    """Read `Link`. Resolving a reference makes new text, so it is searched for the secret again."""
    if "link" not in response.headers:
        return None
    links = parse_links(response.headers["link"], response.url)
    if redactor := response.redactor:
        links = {name: redactor.redact_text(url) for name, url in links.items()}
    return links or None


def _output(
    context: RequestContext, plan: Plan, attempt: Attempt, response: Response, parsed: ParsedBody
) -> Any:
    reason = response.reason.decode("utf-8", "backslashreplace")
    fields = ResponseFields(
        response.status,
        reason,
        response.headers,
        attempt.size,
        parsed,
        parsed.value,
        elapsed_ms(context.started),
    )
    return plan.profile.shape_output(fields)
