"""Byte ranges of a response that may echo a secret.

A range that cuts through an echo would show part of it to the client and none to the search. So the server is
asked for a margin on both sides, the whole is masked, and the client gets the bytes that it asked for.
"""

import re

from msgspec import Struct

from stepguard.bodies.codings import is_coded
from stepguard.errors import Code, StepError
from stepguard.messages import Headers, Request

_NAMES = ("x-ms-range", "range")  # Azure Storage reads its own first
_NAME_SET = frozenset(_NAMES)
_ASKED = re.compile(r"bytes=(?:([0-9]{1,18})-([0-9]{0,18})|-([0-9]{1,18}))", re.IGNORECASE)
_GIVEN = re.compile(r"bytes[ =]([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18}|\*)", re.IGNORECASE)
_OTHER_UNIT = re.compile(r"(?!bytes)(?:[a-z]+ )?[0-9*]", re.IGNORECASE)  # such as rows: `items 0-9/50`


class Range(Struct, frozen=True):
    """A range of bytes. `first` is negative for a suffix, and `last` is None for "to the end"."""

    first: int
    last: int | None
    margin: int


class Cut(Struct, frozen=True):
    """Which of the server's bytes go to the client. None of them, if the range is past the end."""

    skip: int
    length: int
    content_range: str

    def within(self, piece: bytes, position: int) -> bytes:
        """The client's share of a piece that starts at `position` in the server's body."""
        start = self.skip - position
        return piece[max(start, 0) : max(start + self.length, 0)]


def has_range(request: Request) -> bool:
    """Whether the request has a range header."""
    return not _NAME_SET.isdisjoint([name.lower() for name, _ in request.headers])


def widen_range(headers: Headers, margin: int) -> tuple[Headers, Range | None]:
    """Give headers that ask for `margin` more bytes on both sides, and the range that was asked for.

    Several ranges at once are left out, and the response is then whole (RFC 9110, section 14.2).
    """
    ranges = {name.lower(): value for name, value in headers if name.lower() in _NAMES}
    name = next((name for name in _NAMES if name in ranges), None)
    if name is None or not ranges[name].lower().startswith("bytes"):
        return headers, None
    others = [header for header in headers if header[0].lower() not in _NAMES]
    if not (match := _ASKED.fullmatch(ranges[name])):
        return others, None
    first, last, suffix = (int(each) if each else None for each in match.groups())
    if suffix:
        return [*others, (name, f"bytes=-{suffix + margin}")], Range(-suffix, None, margin)
    if first is None or (last is not None and last < first):
        return others, None
    wider = f"bytes={max(first - margin, 0)}-{'' if last is None else last + margin}"
    return [*others, (name, wider)], Range(first, last, margin)


def cut_for(request: Request, asked: Range | None, headers: dict[str, str]) -> Cut | None:
    """Decide what to pass on of a 206. None if all of it can go; raises if no part of it is safe."""
    content_range = headers.get("content-range", "")
    if not (given := _GIVEN.fullmatch(content_range)):
        if _OTHER_UNIT.match(content_range) or not (content_range or _is_multipart(headers)):
            return None
        raise _unsafe_part()
    start = int(given[1])
    end = int(given[2])
    total = given[3]
    reaches_end = total == str(end + 1)
    is_whole = start == 0 and reaches_end
    if is_coded(headers.get("content-encoding", "")) and not (is_whole and asked is None):
        raise _unsafe_part()
    if asked is None:
        if is_whole or _names_a_stored_part(request):
            return None
        raise _unsafe_part()
    first = asked.first if asked.first >= 0 else max(end + 1 + asked.first, 0)
    if reaches_end and first > end:
        return Cut(0, 0, f"bytes */{total}")
    last = end if reaches_end else end - asked.margin
    last = last if asked.last is None else min(last, asked.last)
    if start > max(first - asked.margin, 0) or last < first or (asked.first < 0 and not reaches_end):
        raise _unsafe_part()
    return Cut(first - start, last - first + 1, f"bytes {first}-{last}/{total}")


def _names_a_stored_part(request: Request) -> bool:
    """S3's `partNumber` picks a part as it was uploaded, so the caller cannot choose where it is cut."""
    return not has_range(request) and "partnumber" in map(str.lower, request.url.query_names())


def _is_multipart(headers: dict[str, str]) -> bool:
    return headers.get("content-type", "").lower().startswith("multipart/")


def _unsafe_part() -> StepError:
    message = (
        "The response is a part of a body that cannot be searched for the credential. Ask for the whole."
    )
    return StepError(Code.BAD_RESPONSE, message)
