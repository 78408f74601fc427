"""Sends one hop: authorise, wait for its turn, add the credential, send, and redact the head."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from stepguard.credentials.credential import CallerRefusedError, Credential
from stepguard.errors import Code, StepError
from stepguard.http.transport import TransportOptions
from stepguard.messages import USER_AGENT, BufferedResponse, ClientCertificate, Request
from stepguard.net.guard import Addresses
from stepguard.net.tls import TlsSettings
from stepguard.policy.rules import Rule
from stepguard.runtime.context import RequestContext
from stepguard.telemetry.audit import Hop, elapsed_ms
from stepguard.upstream.ranges import Range, cut_for, has_range, widen_range
from stepguard.upstream.response import Response
from stepguard.url import Url

if TYPE_CHECKING:
    from stepguard.upstream.limiter import Limiter

_TOKEN_SECONDS = 30
_MAX_TOKEN_BYTES = 2**20
_TOKEN_TRANSPORT = TransportOptions(max_head_bytes=64 * 2**10)


class Route(Struct, gc=False):
    """A hop that may be sent: the rule that allows it, its checked addresses, and its audit entry."""

    rule: Rule | None
    addresses: Addresses
    hop: Hop
    limited_by: tuple[Rule, ...] = ()  # the rules that have limits


class SendOptions(Struct, frozen=True, gc=False):
    """How to send one hop."""

    transport: TransportOptions
    is_write: bool
    credential: Credential | None = None
    redacted_credential: Credential | None = None  # redacted even if a redirect has left it behind
    certificate: ClientCertificate | None = None  # for a token request, which has no `credential`
    after_credential: Callable[[Request], Request] | None = None
    max_turn_seconds: float = inf  # the longest wait under a rule's limits
    idle_seconds: float | None = None  # replaces the deadline once sending starts


async def authorise(context: RequestContext, request: Request, attempt: int = 1) -> Route:
    """Apply the rules, and then the address guard. Raises if either refuses."""
    record = context.record
    url = request.url
    verdict = context.snapshot.policy.rules.judge(context.caller, request.method, url, request.headers)
    hop = Hop(attempt, request.method, url.origin.text, elapsed_ms(context.started), rule=verdict.name)
    record.hops.append(hop)
    record.rule = verdict.name
    if verdict.observed:
        record.observed_denial = verdict.observed
    # Rules come first: even a DNS query for a denied host could carry data out.
    if not verdict.allowed:
        by = f"The rule {verdict.name} denies" if verdict.rule else "No rule allows"
        raise StepError(Code.POLICY_DENIED, f"{by} this request.")
    addresses = await context.snapshot.guard.check(url.origin, context.caller)
    return Route(verdict.rule, addresses, hop, verdict.limited_by)


def send(
    context: RequestContext, route: Route, request: Request, options: SendOptions
) -> Awaitable[Response]:
    """Send a request on the route that `authorise` gave for it. The caller must close the response."""
    send_hop = _send_in_turn if route.limited_by else _send_now
    observer = context.gateway.recorder.observer
    if observer is None:
        return send_hop(context, route, request, options)
    return observer.send(send_hop, context, route, request, options)


async def _send_in_turn(
    context: RequestContext, route: Route, request: Request, options: SendOptions
) -> Response:
    with limiter_for(context, route, options.credential) as limiter:
        await limiter.wait_for_turn(options.max_turn_seconds)
        if options.credential is not None and (name := context.record.credential):  # the wait may be long
            await context.credentials.check_not_revoked(name, request.url.origin)
        response = await _send_now(context, route, request, options, limiter)
    response.on_close = limiter.close
    return response


def limiter_for(context: RequestContext, route: Route, credential: Credential | None) -> "Limiter":
    """Make the limiter of one hop. A gateway whose rules have no limits never imports it."""
    from stepguard.upstream.limiter import Limiter

    return Limiter(context, route.limited_by, route.hop, credential)


async def _send_now(
    context: RequestContext,
    route: Route,
    request: Request,
    options: SendOptions,
    limiter: "Limiter | None" = None,
) -> Response:
    credential = options.credential
    certificate = options.certificate
    signed = request
    asked_range = None
    if credential is not None:
        route.hop.credential = credential.id
        certificate = credential.client_certificate
        if credential.has_token:
            send_for_token = _send_if_allowed if credential.has_foreign_token_url else send_token_request
            await credential.fetch_token_if_due(partial(send_for_token, context))
        signed, asked_range = _with_credential(request, credential)
        if credential.placement.signer is not None or options.after_credential is not None:
            signed = await _sign(signed, credential, options)
    if limiter is not None:
        limiter.admit()

    tls = TlsSettings(context.snapshot.trust, certificate)
    may_repeat = not options.is_write and options.transport.upload is None
    progress = _HopProgress(context, route.hop, options)
    raw = await context.gateway.transport.request(
        signed, route.addresses, tls, may_repeat, options.transport, progress
    )

    echoed = credential or options.redacted_credential
    response = Response(context, request.url, raw, progress.hop, echoed.redactor if echoed else None)
    try:
        if credential is not None and (raw.status == 401 or credential.stale_when is not None):
            await _evict_if_refused(context, response, credential, signed)
        if response.head_needs_redacting:
            await response.redact_head()
        progress.hop.note_provider_id(response.headers)
        if raw.status == 206 and credential is not None and request.method != "HEAD":
            response.narrow_to(cut_for(request, asked_range, raw.headers))
        if limiter is not None:
            # A stale token says no more about the provider than a 401 does.
            await limiter.on_response(401 if response.is_stale else raw.status, raw.headers)
    except BaseException:
        with response:
            raise
    return response


def _with_credential(request: Request, credential: Credential) -> tuple[Request, Range | None]:
    """Give the request to sign, and the byte range that the caller asked for if that had to be widened."""
    asked = None
    if request.method == "GET" and has_range(request):  # on a write, a range says where its bytes go
        headers, asked = widen_range(request.headers, credential.redactor.reach)
        request = replace(request, headers=headers)
    return credential.placement.put_on(request, credential.spec.header_names), asked


async def _sign(placed: Request, credential: Credential, options: SendOptions) -> Request:
    signed = await credential.sign(placed)
    return signed if options.after_credential is None else options.after_credential(signed)


async def _evict_if_refused(
    context: RequestContext, response: Response, credential: Credential, sent: Request
) -> None:
    if credential.stale_when is not None:
        await response.judge(credential.stale_when)
    if response.status == 401 or response.is_stale:
        response.has_new_token = credential.rejected(sent, context.caller)


class _HopProgress(Struct, gc=False):
    """Writes the transport's progress to the delivery log and the audit entry."""

    context: RequestContext
    hop: Hop
    options: SendOptions

    def on_sending(self, address: str) -> None:
        self.hop.address = address
        self.context.delivery.sending(self.options.is_write)
        self.context.scope.must_finish |= self.options.is_write
        if self.options.idle_seconds is not None:
            self.context.scope.extend(self.options.idle_seconds)

    def on_redial(self, error: StepError) -> None:
        context = self.context
        context.record.note_hop_failure(error, context.started)
        self.hop = replace(
            self.hop, start_ms=elapsed_ms(context.started), address=None, error=None, cause=None
        )
        context.record.hops.append(self.hop)

    def on_answered(self, status: int) -> None:
        self.context.delivery.answered(self.options.is_write, status)


async def send_token_request(
    step: RequestContext, request: Request, certificate: ClientCertificate | None
) -> BufferedResponse:
    """Send a credential's own request. The operator wrote its URL, so it passes the guard but not the rules.

    It has a context of its own, because other steps wait for it too and it may outlive this one.
    """
    context = step.for_same_caller("token")
    request = replace(request, headers=[*request.headers, ("User-Agent", USER_AGENT)])
    hop = Hop(1, request.method, request.url.origin.text, 0)
    options = SendOptions(_TOKEN_TRANSPORT, is_write=True, certificate=certificate)
    try:
        # Not a cancel scope, which a shutdown ends: the response may hold the only copy of a refresh token.
        async with asyncio.timeout(_TOKEN_SECONDS):
            route = Route(None, await _check_token_address(context, request.url), hop)
            with await send(context, route, request, options) as response:
                body, _ = await response.collect(_MAX_TOKEN_BYTES)
    except TimeoutError:
        raise StepError(Code.TIMEOUT, f"No response within {_TOKEN_SECONDS} s.") from None
    return BufferedResponse(response.status, response.headers, body)


async def _send_if_allowed(
    step: RequestContext, request: Request, certificate: ClientCertificate | None
) -> BufferedResponse:
    """Send a token request whose URL the operator did not write. Without the rules, it could go anywhere."""
    if not step.snapshot.policy.rules.judge(
        step.caller, request.method, request.url, request.headers
    ).allowed:
        message = f"This credential's token requests must pass the rules. Allow one to {request.url.origin}."
        raise StepError(Code.POLICY_DENIED, message)
    return await send_token_request(step, request, certificate)


async def _check_token_address(context: RequestContext, url: Url) -> Addresses:
    try:
        return await context.snapshot.guard.check(url.origin, context.caller)
    except StepError as error:
        exceptions = context.snapshot.policy.file.network.private_exceptions
        depends_on_caller = any(each.callers and each.host.matches(url.origin.host) for each in exceptions)
        if error.code is Code.ADDRESS_REFUSED and depends_on_caller:
            raise CallerRefusedError(error.code, error.message, cause=error.cause) from None
        raise
