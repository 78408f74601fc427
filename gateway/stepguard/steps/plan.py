"""A step that has passed every check which needs no I/O."""

from collections.abc import Sequence
from hashlib import sha256
from uuid import UUID

from msgspec import Struct
from msgspec.structs import replace

from stepguard.bodies.codings import ACCEPT_ENCODING
from stepguard.bodies.encode import Body
from stepguard.bodies.options import ParseOptions
from stepguard.json_values import encode
from stepguard.messages import SAFE_METHODS, USER_AGENT, Headers, Request
from stepguard.policy.profiles import Profile, RetryPolicy
from stepguard.steps.attachment import Attachment
from stepguard.steps.placeholder import Placeholder
from stepguard.steps.schema import Confirm, Paginate, Poll
from stepguard.url import Url

# These differ each time an engine retries a step, and do not make it another request.
_TRACING = frozenset({"traceparent", "tracestate", "baggage"})
_DEFAULT_HEADERS = {
    "user-agent": ("User-Agent", USER_AGENT),
    "accept": ("Accept", "*/*"),
    "accept-encoding": ("Accept-Encoding", ACCEPT_ENCODING),
}
# The starts of header names that describe a request's body, make it conditional, or identify a write.
_OWN_TO_A_REQUEST = (
    "content-",
    "if-",
    "range",
    "idempotency-",
    "x-idempotency-",
    "x-http-method",
    "x-method-",
)


class StepIds(Struct, frozen=True, gc=False):
    """The ids that a step gives itself. Its other keys can be large, and must not outlive planning."""

    run_id: str | None
    operation_id: str | None
    label: str | None  # names the step in faults and the audit log
    names: tuple[str | None, ...]  # `step_id`, `task_id` and `id`

    @property
    def identity(self) -> str:
        """Join every name given: the tasks of one step share its `step_id` but must not share a key."""
        return "/".join(filter(None, self.names))


class Loops(Struct, frozen=True):
    """The blocks that make a step send more than one request."""

    paginate: Paginate | None
    poll: Poll | None
    confirm: Confirm | None
    confirm_url: Url | None


class Plan(Struct, gc=False):
    """What to send, and how to retry it and read its response."""

    ids: StepIds
    profile: Profile
    method: str
    url: Url
    credential_id: str | None
    placeholder: Placeholder | None
    timeout: float
    retry: RetryPolicy
    reading: ParseOptions
    max_redirects: int
    headers: Sequence[tuple[str, str]] = ()  # the step's own
    stripped_headers: list[str] | None = None
    key_headers: Sequence[str] = ()  # those that carry the idempotency key
    body: Body | None = None
    attachment: Attachment | None = None  # until its file has been read
    save_to: str | None = None
    max_saved_bytes: int = 0  # set with `save_to`
    idempotent: bool = False
    fail_on_error_status: bool = True
    wants_error_body: bool = False
    ignored: list[str] | None = None  # parameters that the step gave and the request does not use
    loops: Loops | None = None
    page: int = 1

    @property
    def reads_error_body(self) -> bool:
        return (
            self.wants_error_body or not self.fail_on_error_status or self.profile.on_error_status != "status"
        )

    @property
    def is_write(self) -> bool:
        return self.method not in self.profile.repeatable_methods

    @property
    def is_journalled(self) -> bool:
        return self.ids.operation_id is not None and self.method not in SAFE_METHODS

    @property
    def is_repeatable(self) -> bool:
        """Whether it may be sent again within this step."""
        return self.idempotent or self.method in self.profile.repeatable_methods

    @property
    def is_resubmittable(self) -> bool:
        """Whether a new step may send it again. Without an `operation_id`, that step makes a new key."""
        has_same_key = not self.key_headers or self.ids.operation_id is not None
        return not self.is_write or (self.idempotent and has_same_key)

    def request(self, caller: str, request_id: str) -> Request:
        """Build the first request, without its credential."""
        headers = _with_defaults(self.headers)
        if self.body is not None:
            headers.append(("Content-Type", self.body.content_type))
        if self.key_headers:
            key = self._idempotency_key(caller, request_id)
            headers += [(name, key) for name in self.key_headers]
        return Request(self.method, self.url, headers, self.body.data if self.body else b"")

    def get(self, url: Url) -> "Plan":
        """Make the plan of a GET that follows this request."""
        headers = [header for header in self.headers if not header[0].lower().startswith(_OWN_TO_A_REQUEST)]
        return replace(
            self, method="GET", url=url, headers=headers, body=None, attachment=None, key_headers=()
        )

    def fingerprint(self) -> bytes:
        """Hash what makes two submissions the same request. Journal entries hold it: never change it."""
        headers = [(name.lower(), value) for name, value in self.headers if name.lower() not in _TRACING]
        body = self.body and [self.body.content_type, self.body.sha256()]
        parts = [self.profile.name, self.method, str(self.url), sorted(headers), body]
        parts += [self.credential_id, list(self.key_headers), self.save_to]
        if self.loops is not None:  # not their settings, which a repeat may correct
            parts += [name for name in ("paginate", "poll") if getattr(self.loops, name) is not None]
        return sha256(encode(parts)).digest()

    def _idempotency_key(self, caller: str, request_id: str) -> str:
        """Make the key, a UUID as some providers demand. They remember it, so never change how."""
        operation = self.ids.operation_id
        source = [request_id] if operation is None else [caller, operation, self.ids.identity]
        if self.page > 1:  # with the same key, a provider would give the first page again
            source.append(str(self.page))
        return str(UUID(bytes=sha256(encode(source)).digest()[:16], version=4))


def _with_defaults(headers: Sequence[tuple[str, str]]) -> Headers:
    """Add User-Agent, Accept and Accept-Encoding, where they are not set."""
    missing = _DEFAULT_HEADERS.copy()
    for name, _ in headers:
        name = name.lower()
        if name in missing:
            del missing[name]
        elif name == "range" and "accept-encoding" in missing:  # part of a compressed body cannot be decoded
            missing["accept-encoding"] = ("Accept-Encoding", "identity")
    return [*headers, *missing.values()]
