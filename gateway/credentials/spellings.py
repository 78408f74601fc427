"""The ways that one character is written in a URL, JSON or XML, as patterns over bytes.

The patterns run on data that has `END` appended. A spelling that the end of the data cuts short matches
too, and consumes `END`: that is how a stream knows to wait for more.
"""

import re
from collections.abc import Iterator
from functools import cache

END = b"\xff"  # never part of UTF-8
ESCAPE_STARTS = b"%\\&+"
ESCAPE_BYTES = ESCAPE_STARTS + b"#;0123456789ABCDEFXabcdefglmnopqrstux"

_CUT_SHORT = rb"\xff?\Z"
_MAX_ZEROS = 4  # before the digits of a character reference
_JSON = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_XML = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}

# Every escape of a letter or digit, escaped again or not, holds a match of one of these.
_ALPHANUMERIC = rb"3[0-9]|[46][1-9A-Fa-f]|[57][0-9Aa]"
_PERCENT_HINT = re.compile(rb"%(?:(?:25)?(?:" + _ALPHANUMERIC + rb")|23|26#|5[Cc]u00)").search
_JSON_HINT = re.compile(rb"\\u00(?:" + _ALPHANUMERIC + rb"|2[35]|26#|5[Cc])").search
_XML_HINT = re.compile(rb"&(?:amp;)?#(?!0?3[49];|x2[27];)").search

type _Place = tuple[str, int]  # the characters that may stand here; how many may, or 0 for exactly one


def may_escape_alphanumerics(data: bytes) -> bool:
    """If not, every run of letters and digits in an echo stands in `data` as it is."""
    return bool(
        (0x5C in data and _JSON_HINT(data))
        or (0x25 in data and _PERCENT_HINT(data))
        or (0x26 in data and _XML_HINT(data))
    )


@cache
def spellings(char: str) -> tuple[re.Pattern[bytes], ...]:
    """Patterns that between them find every end of `char`, escaped up to twice."""
    # What starts an escape can end in several places: `%25` is a percent sign, and so is its first byte.
    return tuple(re.compile(pattern(char, depth)) for depth in ((0, 1, 2) if char in "%\\&" else (2,)))


@cache
def pattern(char: str, depth: int) -> bytes:
    """`char` as it is, or escaped up to `depth` times. Escapes are tried first."""
    escaped = [b"".join(_place(*place, depth - 1) for place in form) for form in _forms(char) if depth]
    plain = b"".join(rb"(?:\x%02x|%b)" % (byte, _CUT_SHORT) for byte in char.encode())
    return b"(?:%b)" % b"|".join([*escaped, plain])


@cache
def longest(char: str, depth: int) -> int:
    """The most bytes that `pattern(char, depth)` matches."""
    if not depth:
        return len(char.encode())
    return max(
        sum(max(longest(each, depth - 1) for each in chars) * (most or 1) for chars, most in form)
        for form in _forms(char)
    )


def _place(chars: str, most: int, depth: int) -> bytes:
    if depth:
        either = b"|".join(pattern(char, depth) for char in chars)
    else:
        either = b"[%b]" % re.escape(chars.encode()) + (b"" if most else b"|" + _CUT_SHORT)
    return b"(?:%b){0,%d}" % (either, most) if most else b"(?:%b)" % either


def _forms(char: str) -> Iterator[list[_Place]]:
    zeros = [("0", _MAX_ZEROS)]
    units = char.encode("utf-16-be").hex(" ", 2).split()
    yield [place for byte in char.encode() for place in _exact("%") + _any_case(f"{byte:02x}")]
    yield [place for unit in units for place in _exact("\\u") + _any_case(unit)]
    yield _exact("&#") + zeros + _exact(f"{ord(char)};")
    yield _exact("&#") + _any_case("x") + zeros + _any_case(f"{ord(char):x};")
    if char in _JSON:
        yield _exact(f"\\{_JSON[char]}")
    if char in _XML:
        yield _exact(f"&{_XML[char]};")
    if char == " ":
        yield _exact("+")


def _exact(text: str) -> list[_Place]:
    return [(char, 0) for char in text]


def _any_case(text: str) -> list[_Place]:
    return [(char + char.upper() if char.isalpha() else char, 0) for char in text]
