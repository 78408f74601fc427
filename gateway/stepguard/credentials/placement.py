"""Write a credential's values into a request's headers, query, path and body."""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol
from urllib.parse import unquote, unquote_to_bytes, urlencode

from msgspec import DecodeError, Raw, Struct
from msgspec.structs import force_setattr

from stepguard.errors import Code, StepError
from stepguard.json_values import decode_members, encode
from stepguard.messages import METHODS_WITH_BODY, Content, Headers, Request
from stepguard.url import Url, escape

type Pairs = Sequence[tuple[str, str]]

FORM = "application/x-www-form-urlencoded"
JSON = "application/json"

_MAX_FIELDS = 100_000  # they are read on the event loop
_PARENT_SEGMENT = re.compile(r"[/\\]\.\.(?:[/\\;]|$)")
_PARAMETER_VALUE = re.compile(r'="?([^\s;,"=]{8,})')


class Hash(Protocol):
    def update(self, data: bytes, /) -> None: ...
    def digest(self) -> bytes: ...


type DigestBody = Callable[[Hash, Content], Awaitable[bytes]]


class RequestSigner(ABC):
    """Signs each request, with its body."""

    @abstractmethod
    async def sign(self, request: Request, digest_body: DigestBody) -> Headers:
        """Return the headers that carry the signature. `digest_body` hashes without stalling the gateway."""


class Placement(Struct, frozen=True, kw_only=True, gc=False):
    """What a credential puts on every request, and where."""

    headers: Pairs = ()
    query: Pairs = ()  # not yet escaped
    body: Pairs = ()  # likewise
    path: str = ""  # escaped. It goes before the request's own
    signer: RequestSigner | None = None  # signs the request once the rest is on it
    exposed: Sequence[str] = ()  # the secrets that a response could echo
    escaped_query: str = ""  # made from `query`, once

    def __post_init__(self) -> None:
        if self.query:
            force_setattr(self, "escaped_query", "&".join("=".join(map(escape, pair)) for pair in self.query))

    def __repr__(self) -> str:
        return "Placement()"

    def put_on(self, request: Request, header_names: frozenset[str]) -> Request:
        """Add all but the signature, in place of the request's own values and `header_names`."""
        url = request.url
        if self.path:
            url = _below_path(url, self.path)
        if self.query:
            for name, _ in self.query:
                url = _without_parameter(url, name)
            url = url.with_query(self.escaped_query)
        headers = [*without_headers(request.headers, header_names), *self.headers]
        placed = Request(request.method, url, headers, request.body)
        if self.body and (request.body or request.method in METHODS_WITH_BODY):
            return _with_fields(placed, self.body)
        return placed

    def is_on(self, sent: Request) -> bool:
        """Say whether a request has these values, and not those of an earlier token."""
        again = self.put_on(sent, frozenset())
        has_headers = all(header in sent.headers for header in self.headers)
        return has_headers and again.url == sent.url and again.body == sent.body


def secret_parts(value: str) -> list[str]:
    """List a secret, and the parts of `Token abc` or `session=abc; lang=en` that may be echoed alone."""
    return [value, value.rpartition(" ")[2], *_PARAMETER_VALUE.findall(value)]


def without_headers(headers: Headers, lower_names: frozenset[str]) -> Headers:
    return [header for header in headers if header[0].lower() not in lower_names]


def media_type(headers: Pairs) -> str:
    """Give `Content-Type` without its parameters. Several are joined, and so match no type."""
    labels = (value for name, value in headers if name.lower() == "content-type")
    return ",".join(label.partition(";")[0].strip().lower() for label in labels)


def _below_path(url: Url, prefix: str) -> Url:
    """Put `prefix` before the path. A server that resolves `..` would pass the secret to another resource."""
    if _PARENT_SEGMENT.search(unquote(unquote(url.path))):
        message = "A path credential is not sent with a path that has a `..` segment. Remove the segment."
        raise StepError(Code.POLICY_DENIED, message)
    return Url(url.origin, prefix if url.path == "/" else prefix.removesuffix("/") + url.path, url.query)


def _without_parameter(url: Url, name: str) -> Url:
    """Remove a query parameter, which a redirect or a proxy client may have brought."""
    if not url.query or name not in url.query_names():
        return url
    pairs = zip(filter(None, url.query.split("&")), url.query_names(), strict=True)
    return Url(url.origin, url.path, "&".join(pair for pair, each in pairs if each != name))


def _with_fields(request: Request, fields: Pairs) -> Request:
    """Set fields of a JSON or form body. A request with no body and no label gets JSON."""
    headers = request.headers
    body = request.body
    if not isinstance(body, bytes):
        message = (
            "This credential goes in the body, so it cannot upload a large file. "
            "Use a credential that goes in a header or the query."
        )
        raise StepError(Code.REQUEST_TOO_LARGE, message)
    if not (body or media_type(headers)):
        headers = [*headers, ("Content-Type", JSON)]
    label = media_type(headers)
    is_plain = all(name.lower() != "content-encoding" for name, _ in headers)
    if is_plain and label == FORM:
        return Request(request.method, request.url, headers, _form_with(body, fields))
    if is_plain and (label == JSON or label.endswith("+json")):
        try:
            for path, value in fields:
                body = _json_with(body or b"{}", path.split("."), value)
        except (DecodeError, UnicodeError, RecursionError):
            raise _unfit_body() from None
        return Request(request.method, request.url, headers, body)
    raise _unfit_body()


def _form_with(body: bytes, fields: Pairs) -> bytes:
    if body.count(b"&") >= _MAX_FIELDS:
        message = (
            f"This credential goes in the body, so a form may have {_MAX_FIELDS:,} fields at most. "
            "Send the fields in several requests."
        )
        raise StepError(Code.REQUEST_TOO_LARGE, message)
    names = {name.encode() for name, _ in fields}
    pairs = filter(None, body.split(b"&"))
    kept = [p for p in pairs if unquote_to_bytes(p.partition(b"=")[0].replace(b"+", b" ")) not in names]
    return b"&".join([*kept, urlencode(fields).encode()])


def _json_with(document: bytes | Raw, path: list[str], value: str) -> bytes:
    """Set one member. The others keep their order, and their values stay as they were written."""
    members = decode_members(document)
    name, *rest = path
    members[name] = Raw(_json_with(members.get(name, b"{}"), rest, value) if rest else encode(value))
    return encode(members)


def _unfit_body() -> StepError:
    message = (
        "This credential goes in the body. Send a JSON object or a URL-encoded form, "
        "with its Content-Type and with no Content-Encoding."
    )
    return StepError(Code.POLICY_DENIED, message, cause=message)
