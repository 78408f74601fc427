"""Makes a step's attempts. Each sends the request, follows its redirects and reads the final response."""

from collections.abc import Sequence
from functools import partial
from math import inf
from random import random
from time import monotonic, time

from msgspec import Struct

from stepguard.credentials.credential import Credential
from stepguard.errors import Code, StepError
from stepguard.http.connection import connection_lost_error
from stepguard.http.transport import TransportOptions
from stepguard.messages import SAFE_METHODS, Request, retry_after
from stepguard.runtime.context import RequestContext
from stepguard.steps.files import Download
from stepguard.steps.plan import Plan
from stepguard.steps.redirects import REDIRECTS, redirected
from stepguard.steps.result import AttemptSummary
from stepguard.steps.retries import may_repeat, next_delay
from stepguard.telemetry.audit import elapsed_ms
from stepguard.upstream.response import Response
from stepguard.upstream.send import SendOptions, authorise, send


class Attempt(Struct, gc=False):
    """How one attempt ended. It has a response, an error, or both if the response's body failed."""

    response: Response | None
    error: StepError | None = None
    body: bytes = b""  # decoded and not redacted; empty if it was not wanted
    size: int = 0
    log: Sequence[AttemptSummary] = ()  # of the step's attempts so far; empty if the first succeeded


def status_error(response: Response | None) -> StepError | None:
    """Give the error for a status outside 200-299, or for a stale response."""
    if response is None or response.is_success:
        return None
    wait = retry_after(response.headers, time())
    message = f"The server answered with status {response.status}."
    if response.is_stale:
        message += " The response matches the credential's stale_when: its token was refused."
    return StepError(Code.ERROR_STATUS, message, status=response.status, retry_after_seconds=wait)


async def send_with_retries(
    context: RequestContext, plan: Plan, download: Download | None, not_after: float = inf
) -> Attempt:
    """Make attempts until one succeeds or no further one is allowed, and give the last.

    None lasts beyond `not_after`. Raises StepError if the credential cannot be used.
    """
    credential = context.credentials.credential(plan.credential_id) if plan.credential_id else None
    request = plan.request(context.caller, context.record.request_id)
    log: list[AttemptSummary] = []
    began = first_began = monotonic()
    step_ends = began + plan.timeout if plan.profile.timeout_covers == "step" else inf
    window = plan.retry.window_seconds or inf
    ends = min(began + window, not_after)  # no attempt may last beyond this
    token_renewals = 0
    reserved_before = context.reservation.size
    while True:
        deadline = min(began + plan.timeout, ends)
        context.scope.until(deadline, plan.timeout if deadline == step_ends else deadline - began)
        attempt = await _attempt(context, plan, request, credential, download, len(log) + 1)
        response = attempt.response
        reason = status_error(response) or attempt.error  # the status is judged before the body
        if reason is None and not log:
            return attempt
        code = attempt.error.code if attempt.error else None
        log.append(AttemptSummary(elapsed_ms(began), response.status if response else None, code))
        attempt.log = log
        if reason is None:
            return attempt
        if attempt.error is not None:
            context.unreserve(context.reservation.size - reserved_before)
        delivery = context.delivery
        ends = min(step_ends, (delivery.first_sent or first_began) + window, not_after)
        if response is not None and response.has_new_token and not token_renewals:
            delay: float | None = 0
            token_renewals = 1
        else:
            delay = next_delay(plan, reason, len(log) - token_renewals, ends - monotonic(), random())
        if delay is None or not may_repeat(plan, delivery.was_sent) or not await context.scope.pause(delay):
            return attempt
        if revoked := await revocation(context, plan):
            return Attempt(None, revoked, log=log)
        del attempt
        context.unreserve(context.reservation.size - reserved_before)
        began = monotonic()


async def _attempt(
    context: RequestContext,
    plan: Plan,
    request: Request,
    credential: Credential | None,
    download: Download | None,
    number: int,
) -> Attempt:
    response = None
    try:
        with context.scope:
            response = await _follow_redirects(context, plan, request, credential, number)
            with response:
                if download is not None and response.is_success:
                    return Attempt(response, size=await download.save(response, plan))
                if not (response.is_success or plan.reads_error_body):
                    await response.discard()
                    return Attempt(response)
                if (body := response.take_whole(plan.reading.max_bytes, plan.reading.keep_bytes)) is not None:
                    return Attempt(response, None, body, len(body))
                return await _read_body(context, plan, response)
    except StepError as error:
        # The error outlives its attempt. Its frames, with their connection and buffers, must not.
        error.__traceback__ = error.__context__ = None
        context.record.note_hop_failure(error, context.started)
        return Attempt(response, error)


async def _follow_redirects(
    context: RequestContext, plan: Plan, request: Request, credential: Credential | None, number: int
) -> Response:
    """Send the request, and one more for each redirect. Gives the final response."""
    transport = TransportOptions(plan.profile.max_response_header_bytes)
    repeatable = SAFE_METHODS if plan.is_journalled else plan.profile.repeatable_methods
    sent = credential  # until a redirect leaves its origin
    frame = (
        partial(plan.placeholder.framed, spec=credential.spec) if plan.placeholder and credential else None
    )
    for _ in range(plan.max_redirects + 1):
        route = await authorise(context, request, number)
        is_write = request.method not in repeatable
        options = SendOptions(
            transport, is_write, sent, redacted_credential=credential, after_credential=frame
        )
        response = await send(context, route, request, options)
        if response.status not in REDIRECTS or response.is_stale:  # a stale one leads to a login page
            return response
        if not (plan.max_redirects and response.locations()):
            return response
        with response:
            location, *others = response.locations()
            await response.discard()
        if others:
            raise StepError(Code.REDIRECT_REFUSED, "The redirect has several Locations that differ.")
        request = redirected(request, response.status, location, credential)
        if sent is not None and request.url.origin != response.url.origin:
            if plan.profile.credential_leaving_origin == "refuse":
                raise StepError(Code.REDIRECT_REFUSED, "The redirect leaves the credential's origin.")
            sent = None  # for good, even if a later hop comes back
    message = f"There were more than {plan.max_redirects} redirects (max_redirects)."
    raise StepError(Code.TOO_MANY_REDIRECTS, message)


async def _read_body(context: RequestContext, plan: Plan, response: Response) -> Attempt:
    options = plan.reading
    keep = options.bytes_needed(response.redactor.reach if response.redactor else 0)
    body, size = await response.collect(options.max_bytes, keep or options.max_bytes)
    # A server that crashes closes its connection too. Only the document itself can show that.
    may_be_cut = response.stream is not None and response.stream.was_ended_by_close and len(body) == size
    is_document = response.is_success and response.status != 206
    parser = context.gateway.body_parser
    if may_be_cut and is_document and await parser.stops_midway(body, response.content_type, context):
        raise connection_lost_error("closed in the middle of a document")
    return Attempt(response, None, body, size)


async def revocation(context: RequestContext, plan: Plan) -> StepError | None:
    """A step keeps its snapshot, but its retries can last an hour, and a revocation cannot wait for them."""
    try:
        if plan.credential_id is not None:
            await context.credentials.check_not_revoked(plan.credential_id, plan.url.origin)
    except StepError as error:
        return error
    return None
