"""Sends one request of a long step: a page, a poll or a confirmation."""

import json
import re
from collections.abc import Callable
from copy import copy
from math import inf
from typing import Any, Self

from msgspec import Raw, Struct
from msgspec.structs import replace

from stepguard.bodies.mapping import looks_inside_key
from stepguard.bodies.options import ParsedBody, ParseOptions
from stepguard.bodies.outline import Outline, outline
from stepguard.bodies.output import expansion_limit, not_parsed
from stepguard.errors import Code, StepError
from stepguard.json_values import decode_members, encode
from stepguard.redaction.bodies import BodyRedactor
from stepguard.redaction.redactor import REDACTED
from stepguard.runtime.context import DeliveryLog, RequestContext
from stepguard.steps.attempts import Attempt, revocation, send_with_retries, status_error
from stepguard.steps.files import Download
from stepguard.steps.long.next_page import as_scalar
from stepguard.steps.long.signs import is_true_by_absence, overlooked_state
from stepguard.steps.plan import Loops, Plan
from stepguard.steps.report import links_of, make_result, parse_body
from stepguard.steps.result import Result
from stepguard.upstream.response import Response
from stepguard.url import Url, UrlError, resolve_reference
from stepguard.workers.jobs import Evaluate
from stepguard.workers.parser import plain_json

_NOT_DOCUMENTS = ("text", "binary", "pdf")
_HEADER_NAMES = re.compile(r'\b(headers|links)\s*\.\s*"?([\w-]+)').findall


class LongStep(Struct, gc=False):
    """What the stages of one long step share."""

    context: RequestContext
    plan: Plan
    download: Download | None
    on_progress: Callable[[str], None]

    @property
    def loops(self) -> Loops:
        assert self.plan.loops is not None
        return self.plan.loops

    def audit_hops(self, max_hops: int) -> None:
        """Write the hops so far to the audit log once there are `max_hops`, so that the step stays small."""
        record = self.context.record
        if len(record.hops) >= max_hops:
            so_far = copy(self.context)
            so_far.record = replace(record, outcome="running")
            so_far.audit()
            record.hops = []


class Evaluation(Struct, gc=False):
    """What expressions gave for one response. All of it is redacted."""

    values: dict[str, Raw]  # by name, without those that met a value of the wrong type
    lines: bytes  # the items, as JSON Lines
    row_lines: bytes  # the rows that the items were picked from, or else the items
    outline: Outline  # of the body

    def check_condition(self, name: str, condition: str) -> None:
        """Raise StepError if a condition was true only because the response lacks what it reads."""
        if key := overlooked_state(self.outline, condition):
            raise not_parsed(f"The response has {key}, and none of the names in {name}. Check those names.")
        if is_true_by_absence(self.outline, condition):
            raise not_parsed(
                f"{name} is true only because the response has none of its names. "
                "Check those names, or compare one with `null` if its absence is the sign."
            )


class FollowUp:
    """Sends one request with its retries, and evaluates expressions over the response. Use it in `with`.

    It has a context of its own, so that requests can run at once, and so that a GET cannot change the
    delivery of the write before it. At the end its hops go to the step's record and its memory is returned.
    Only the step's own request, `is_first`, counts towards the step's delivery.
    """

    def __init__(self, step: RequestContext, plan: Plan, *, is_first: bool = False) -> None:
        self.plan = plan
        self.is_redacted = False
        self._step = step
        self._is_first = is_first
        self._attempt = Attempt(None)
        self._parsed: ParsedBody | None = None
        self._is_kept = False
        self._context = context = copy(step)
        context.scope = step.scope.open_child()
        context.record = replace(step.record, hops=[], write=step.record.write and plan.method != "GET")
        context.reservation = step.reservation.part()
        if not is_first:
            context.delivery = DeliveryLog()
            context.snapshot = step.gateway.snapshot.for_caller(step.caller)  # the rules that hold now

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        own = self._context
        self._step.scope.close_child(own.scope)
        if not self._is_kept:
            own.unreserve(own.reservation.size)
        last = self._attempt
        record = self._step.record
        record.hops += own.record.hops
        record.rule = own.record.rule
        record.cause = own.record.cause or record.cause
        record.observed_denial = own.record.observed_denial or record.observed_denial
        record.status = last.response.status if last.response else None
        record.response_bytes = (record.response_bytes or 0) + last.size
        record.attempts = (record.attempts or 1) + max(len(self._attempt.log) - 1, 0)
        record.redacted |= self.is_redacted or own.record.redacted

    @property
    def response(self) -> Response:
        """The final response, after `send` has returned."""
        assert self._attempt.response is not None
        return self._attempt.response

    @property
    def get_url(self) -> Url | None:
        """Where on the step's origin a GET gives this response again, after any redirects."""
        url = self.response.url
        if self._context.record.hops[-1].method == "GET" and url.origin == self.plan.url.origin:
            return url
        return self.plan.url if self.plan.method == "GET" else None

    async def send(self, deadline: float = inf, download: Download | None = None) -> Response:
        """Send the request. Raises StepError, also for an error status unless the plan allows it."""
        context = self._context
        plan = self.plan
        if not self._is_first:
            context.scope.check_may_continue()
            if revoked := await revocation(context, plan):
                raise revoked
        if plan.reading.keep_bytes is not None:  # expressions need all of a body that the profile cuts
            plan = replace(plan, reading=replace(plan.reading, keep_bytes=None))
        self._attempt = last = await send_with_retries(context, plan, download, deadline)
        if error := (status_error(last.response) if plan.fail_on_error_status else None) or last.error:
            raise error
        self.is_redacted = self.response.is_redacted
        return self.response

    async def parse(self, options: ParseOptions) -> ParsedBody:
        """Parse and redact the body for `evaluate`. Text whose format is not named is tried as JSON."""
        parsed = await self._parse(options)
        if parsed.format == "text" and options.format == "auto":
            try:
                parsed = await self._parse(replace(options, format="json"))
            except StepError as error:
                if error.code is not Code.RESPONSE_NOT_PARSED:
                    raise
        self._parsed = parsed
        self.is_redacted |= parsed.redacted
        return parsed

    def can_evaluate(self, expression: str) -> bool:
        """Whether the body has the structure that `expression` needs. In text it would find only nulls."""
        parsed = self._parsed
        is_document = parsed is not None and parsed.format not in _NOT_DOCUMENTS and parsed.value is not None
        return is_document or not looks_inside_key(expression, "body")

    def check_can_evaluate(self, name: str, expression: str) -> None:
        """Raise StepError unless `can_evaluate`."""
        if not self.can_evaluate(expression):
            raise not_parsed(f"The body is empty, or is not JSON or XML, so {name} cannot read it.")

    async def evaluate(self, expressions: dict[str, str | None], items: str | None = None) -> Evaluation:
        """Evaluate expressions over the status, headers, links and parsed body. None is left out."""
        context = self._context
        response = self.response
        parsed = self._parsed or ParsedBody("binary")
        document: dict[str, Any] = {
            "status": response.status,
            "headers": dict(response.headers),
            "links": links_of(self.response),
            "body": [] if parsed.row_count == 0 else parsed.value,
        }
        given = {name: text for name, text in expressions.items() if text is not None}
        for key, name in _HEADER_NAMES(" ".join(given.values())):  # these names have no letter case
            if name.lower() in (document[key] or ()):
                document[key][name] = document[key][name.lower()]
        xml_lists = self.plan.reading.xml_lists if parsed.format == "xml" else None
        data = encode(document)
        job = Evaluate(
            given, items, xml_lists, data.count(b","), limit=expansion_limit(self.plan.reading.max_bytes)
        )
        with context.scope.until():  # workers have their own time limit
            values, lines, row_lines = await context.gateway.body_parser.run(job, data, context)
            await self._refuse_echo(values)  # an expression may have joined one from its parts
            await self._refuse_echo(lines)
        by_name = decode_members(values)
        return Evaluation(by_name, lines, row_lines or lines, json.loads(bytes(by_name.pop("outline"))))

    def head_outline(self) -> Outline:
        """Outline the response's headers and links."""
        return outline(links_of(self.response), "links") | outline(self.response.headers, "headers")

    def cursor(self, value: Raw) -> Raw:
        """Check a value that will be sent back to the server. Raises StepError."""
        if self.is_redacted and REDACTED in bytes(value):
            raise echo_error()
        return Raw(bytes(value))

    def url(self, value: Raw, name: str) -> Url:
        """Resolve a URL that the expression `name` gave. Raises StepError unless it may be followed."""
        if not bytes(value).startswith(b'"'):
            raise not_parsed(f"{name} gave no URL. Check it against the response.")
        try:
            url = resolve_reference(self.response.url, as_scalar(bytes(value), name))
        except UrlError as error:
            code = Code.HTTPS_REQUIRED if error.code == "https_required" else Code.REDIRECT_REFUSED
            raise StepError(code, f"{name} gave a URL that cannot be followed. {error}") from None
        if url.origin != self.plan.url.origin:
            raise StepError(Code.REDIRECT_REFUSED, f"{name} gave a URL that leaves the step's origin.")
        if self.plan.credential_id is None:
            return url
        credential = self._context.credentials.credential(self.plan.credential_id)
        for pair in credential.spec.redacted_query.items():  # the real pairs are added again
            url = url.without_pair(*pair)
        target = url.target.encode()
        if (self.is_redacted and REDACTED in target) or credential.redactor.contains(target):
            raise echo_error()
        return url

    async def save_body(self, download: Download) -> None:
        """Write a body that was read into memory to the file."""
        body = self._attempt.body
        redactor = self.response.redactor
        if redactor and await BodyRedactor(redactor, self._context).contains(body):
            raise echo_error()
        await download.append(body)

    async def result(self, download: Download | None = None) -> Result:
        """Make this response the step's result. Its memory stays counted."""
        self._is_kept = True
        return await make_result(self._context, self.plan, self._attempt, download)

    async def failure(self, error: StepError) -> Result:
        """Make the result of a step that fails at this request."""
        # The error's frames would hold this object, and the body, in a cycle.
        self._attempt = replace(self._attempt, error=error.with_traceback(None))
        return await self.result()

    async def _parse(self, options: ParseOptions) -> ParsedBody:
        response = self.response
        at_once = plain_json(self._attempt.body, response.content_type, options, response.redactor)
        return at_once or await parse_body(self._context, options, self._attempt, response)

    async def _refuse_echo(self, data: bytes) -> None:
        redactor = self.response.redactor
        if redactor and await BodyRedactor(redactor, self._context).redact(data) != data:
            raise echo_error()


def document_options(options: ParseOptions) -> ParseOptions:
    """Give the options that parse all of a body for expressions, in the same way in every profile."""
    rules = replace(options.rules, form_and_xml="parsed", not_text="null", keep_text=False)
    return replace(options, rules=rules, keep_bytes=None, output_mapping=None)


def echo_error() -> StepError:
    """Make the error for a secret in a value that must be sent or saved as it is."""
    return StepError(
        Code.SECRET_IN_RESPONSE, "The response holds the credential where it cannot be redacted."
    )
