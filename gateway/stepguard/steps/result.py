"""What a runner gets back, and how it is written and read."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType
from msgspec.structs import asdict, replace

from stepguard.bodies.options import ParsedBody
from stepguard.errors import Code, Delivery, StepError
from stepguard.json_values import decode_members, encode
from stepguard.url import Url, UrlError, resolve_reference

type ErrorKind = Literal["configuration", "request_body", "transport", "response"]


class SavedFile(Struct):
    """The file that `save_to` wrote."""

    path: Annotated[str, Meta(description="The path that save_to gave.")]
    bytes: Annotated[int, Meta(description="The file's size.")]
    sha256: Annotated[str, Meta(description="The SHA-256 of its bytes, in hex.")]


class HttpFailure(Struct, omit_defaults=True):
    """A failure as the relay profile describes it."""

    kind: Annotated[ErrorKind, Meta(description="The stage at which the step failed.")]
    status: Annotated[int | None, Meta(description="The provider's HTTP status.")] = None
    body: Annotated[Any, Meta(description="The start of the provider's body.")] = UNSET


class Failure(Struct, omit_defaults=True):
    """Why a step failed."""

    code: Annotated[Code, Meta(description="The cause, for programs.")]
    message: Annotated[str, Meta(description="The cause, for people. It is safe to log.")]
    retryable: Annotated[bool, Meta(description="Another submission can do no harm, and might succeed.")]
    status: Annotated[int | None, Meta(description="The provider's HTTP status.")] = None
    retry_after_seconds: Annotated[
        float | None, Meta(description="How long to wait before another submission.")
    ] = None
    http: Annotated[HttpFailure | None, Meta(description="The failure in the relay profile's shape.")] = None
    body: Annotated[Any, Meta(description="With error_body, the provider's parsed, redacted body.")] = None


class AttemptSummary(Struct, omit_defaults=True):
    """How one attempt ended."""

    duration_ms: Annotated[float, Meta(description="How long the attempt took.")]
    status: Annotated[int | None, Meta(description="The provider's HTTP status.")] = None
    error: Annotated[Code | None, Meta(description="Why the attempt failed.")] = None


class Result(Struct, omit_defaults=True, gc=False):
    """The answer to every step that was taken, whether it succeeded or failed."""

    ok: Annotated[bool, Meta(description="Whether the step succeeded.")]
    request_id: Annotated[str, Meta(description="Finds the step's audit record.")]
    delivery: Annotated[
        Delivery, Meta(description="Whether the request left, and whether its status arrived.")
    ]
    attempts: Annotated[int, Meta(description="How many attempts were made.")]
    duration_ms: Annotated[float, Meta(description="How long the step took.")]
    output: Annotated[Any, Meta(description="The response, in the profile's shape.")] = UNSET
    error: Annotated[Failure | None, Meta(description="Why the step failed.")] = None
    mapped: Annotated[Any, Meta(description="The values that output_mapping picked.")] = UNSET
    links: Annotated[
        dict[str, str] | None, Meta(description="The Link header's absolute URLs, by relation.")
    ] = None
    file: Annotated[SavedFile | None, Meta(description="The file that save_to wrote.")] = None
    attempt_log: Annotated[
        list[AttemptSummary] | None, Meta(description="Each attempt, if there were several.")
    ] = None
    stripped_headers: Annotated[
        list[str] | None, Meta(description="The step's headers that were not sent.")
    ] = None
    ignored: Annotated[list[str] | None, Meta(description="Parameters that had no effect.")] = None
    redacted: Annotated[bool, Meta(description="An echoed secret became REDACTED.")] = False
    truncated: Annotated[bool, Meta(description="The relay profile kept only the body's start.")] = False
    replayed: Annotated[bool, Meta(description="This is the journal's stored result.")] = False
    items: Annotated[Any, Meta(description="With paginate, the items of all pages, in order.")] = UNSET
    pages: Annotated[int | None, Meta(description="With paginate, how many pages were read.")] = None
    item_count: Annotated[int | None, Meta(description="How many items paginate wrote to save_to.")] = None
    confirmed: Annotated[bool, Meta(description="The write's response was lost, and confirm found it.")] = (
        False
    )

    @property
    def is_running(self) -> bool:
        """Whether a job has been started, and `links.poll` is where to ask for it."""
        return self.error is not None and self.error.code is Code.STILL_RUNNING


def decode_result(data: bytes) -> Result:
    """Read a stored result. The provider's JSON in it stays undecoded."""
    result = _decode_except(Result, data, "output", "mapped", "items", "error")
    if result.error is not None:
        result.error = _decode_except(Failure, result.error, "http", "body")
        if result.error.http is not None:
            result.error.http = _decode_except(HttpFailure, result.error.http, "body")
    return result


def _decode_except[T: Struct](kind: type[T], data: Any, *names: str) -> T:
    members = decode_members(data)
    undecoded = {name: members.pop(name) for name in names if name in members}
    return replace(msgspec.json.decode(encode(members), type=kind), **undecoded)


LARGE_BYTES = 512 * 2**10  # below this, a copy is cheaper than more system calls

_GAP = b"\0"  # JSON never holds this byte


def encode_in_parts(result: Result) -> list[bytes | memoryview]:
    """Give the bytes of `encode(result)` in parts. Each large value of `output` is a part of its own."""
    large: list[Raw] = []
    first, *others = encode(replace(result, output=_with_gaps(result.output, large))).split(_GAP)
    parts: list[bytes | memoryview] = [first]
    for value, after in zip(large, others, strict=True):
        parts += (memoryview(value), after)
    return parts


def _with_gaps(value: Any, large: list[Raw]) -> Any:
    """Give `value` with a gap in place of each large value, and append those to `large`."""
    if isinstance(value, Struct):
        return replace(value, **{name: _with_gaps(item, large) for name, item in asdict(value).items()})
    if isinstance(value, Raw) and len(value) > LARGE_BYTES:
        large.append(value)
        return Raw(_GAP)
    return value


class ResponseFields(Struct, gc=False):
    """What is known of a response, already redacted. A profile's `output` picks from these by name."""

    status: int
    reason: str
    headers: dict[str, str]
    size: int
    parsed: ParsedBody
    body: Any
    duration_ms: float

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def content_type(self) -> str:
        return self.headers.get("content-type", "")

    @property
    def rows(self) -> Any:
        return UNSET if self.parsed.row_count is UNSET else self.parsed.value or []

    @property
    def content_encoding(self) -> str | UnsetType:
        return UNSET if self.parsed.content is UNSET else "base64"


_LINK = re.compile(r'<([^<>]*+)>((?:[^,"<]++|"(?:[^"\\]|\\.)*+"?)*+)')
_PARAMETER = re.compile(r';\s*+([^;=\s]++)\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"?|([^;\s]*+))')
_MAX_RELATIONS = 64


def parse_links(header: str, base: Url) -> dict[str, str]:
    """Give each relation's first target, made absolute. Raises StepError."""
    links: dict[str, str] = {}
    for reference, parameters in _LINK.findall(header):
        values = (
            quoted or bare for name, quoted, bare in _PARAMETER.findall(parameters) if name.lower() == "rel"
        )
        for relation in next(values, "").lower().split():
            if relation not in links:
                if len(links) == _MAX_RELATIONS:  # one that was left out could be `next`
                    message = (
                        f"The Link header has more than {_MAX_RELATIONS} relations. No setting raises this."
                    )
                    raise StepError(Code.RESPONSE_HEADERS_TOO_LARGE, message)
                # One that is not https is kept as written, so that a loop over pages fails and does not end.
                links[relation] = reference
                with suppress(UrlError):
                    links[relation] = str(resolve_reference(base, reference))
    return links
