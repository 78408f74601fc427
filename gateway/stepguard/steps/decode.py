"""Decode a step's JSON into its types, within limits. Fast when all is well; names every fault when not."""

import json
import re
from codecs import BOM_UTF8, iterdecode
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct

from stepguard.errors import ProblemError, invalid
from stepguard.json_values import decode_exact, decode_members, encode, is_json, keep_digits, skim
from stepguard.validation import Faults, diagnose, unknown_key

type Members = dict[str, Raw]

MAX_NESTING = 128
MAX_VALUES = 100_000
REPEATED_KEY = "A key is given twice. Remove one; to repeat a name, give it a list of values."
_TOO_MANY_VALUES = (
    f"There are more than {MAX_VALUES:,} JSON values to decode. Send less in one request, "
    "or give large data as a step's body: as text, or as JSON without templates."
)
_HALF_A_PAIR = (
    "A string holds half of a surrogate pair (a lone escape from \\ud800 to \\udfff), which is not text. "
    "This happens when text is cut in the middle of an emoji. Cut it between whole characters."
)

# Bytes of memory, for `planning_cost`.
HEAVY_COST = 2**20
_COPY_COST = 3  # for a byte that is passed through
_TEXT_COST = 6  # for a byte that becomes text
_VALUE_COST = 200
_MAX_TEMPLATE_COST = 80 * 2**20  # three copies of all that a shipped profile lets templates render to
_ENCODED_FORMAT = re.compile(rb"form(?!at)|xml", re.IGNORECASE)

_SMALL_BYTES = 8 * 2**10
_SLICE = 64 * 2**10
_MAX_BYTES_LOCATED = 2**19
_OPEN = b"\x01"  # as signed bytes, these two are the change in depth
_CLOSE = b"\xff"
_AS_CHANGES = bytes.maketrans(b"[{]}", 2 * _OPEN + 2 * _CLOSE)
_NOT_BRACKETS = bytes(set(range(256)) - set(b'[{]}"'))
_BACKSLASH = b"\\"
_ESCAPE = re.compile(rb'\\[\\"]')
_LEVELS_PEELED = 3
_STAND_IN = Raw(b"0")
_OPENING_BYTES = 64

_decode_plain = msgspec.json.Decoder(float_hook=float).decode


def utf8_document(data: bytes) -> bytes:
    """Check that `data` is UTF-8, and drop its byte order mark. msgspec does not check what it skips."""
    if data.isascii():
        return data
    try:
        for _ in iterdecode((data[at : at + _SLICE] for at in range(0, len(data), _SLICE)), "utf-8"):
            pass
    except UnicodeDecodeError:
        raise ProblemError(400, "not_json", "The request is not UTF-8, so it is not JSON.") from None
    return data.removeprefix(BOM_UTF8)


def check_syntax(data: bytes) -> None:
    """Refuse what is not JSON, and say where it goes wrong. Call `check_structure` first."""
    with suppress(msgspec.DecodeError):
        skim(data)
        return
    if is_json(data):
        raise invalid("", "invalid_value", _HALF_A_PAIR)
    cause = "check it with a strict parser, which refuses NaN and Infinity too"
    if not data.strip():
        cause = "it is empty"
    elif len(data) <= _MAX_BYTES_LOCATED:
        try:
            json.loads(data.decode(), parse_int=str)  # msgspec's error has no field for the position
        except json.JSONDecodeError as error:
            cause = f"it goes wrong on line {error.lineno}, at column {error.colno}"
    raise ProblemError(400, "not_json", f"This is not JSON: {cause}.")


def members_of(data: bytes, field: str, faults: Faults) -> Members:
    """Split a JSON object into its members, and leave their values undecoded."""
    check_syntax(data)
    try:
        members = decode_members(data)
    except msgspec.DecodeError:
        raise invalid(field, "invalid_value", "Expected an object.") from None
    if lost_a_key(data, members):
        faults.add(field, "repeated_key", REPEATED_KEY)
    return members


def exact_value(data: bytes, field: str) -> Any:
    """Decode JSON that is known to be well formed, keeping the digits of its numbers."""
    check_structure(data, field)
    try:
        value = decode_exact(data)
    except msgspec.DecodeError:
        raise invalid(field, "invalid_value", "A whole number has too many digits.") from None
    if lost_a_key(data, value):
        raise invalid(field, "repeated_key", REPEATED_KEY)
    return value


def lost_a_key(data: bytes, decoded: object) -> bool:
    """Whether `data` repeats a key. msgspec keeps only the last, so the result has fewer colons."""
    encoded = encode(decoded)
    lost = data.count(b":") - encoded.count(b":")
    if ord(_BACKSLASH) in data:
        lost += sum(data.count(colon) - encoded.count(colon) for colon in (rb"\u003a", rb"\u003A"))
    return lost > 0


class Decoder[T: Struct]:
    """Decodes one JSON object into a struct. `field` names the object in faults.

    `advice` has the next move for keys that are often written here by mistake.
    """

    def __init__(self, kind: type[T], field: str, advice: dict[str, str]) -> None:
        self._advice = advice
        self._decode = msgspec.json.Decoder(kind, float_hook=keep_digits).decode
        self._field = field
        self._fields = {each.name: each for each in msgspec.structs.fields(kind)}

    def decode(self, data: bytes, faults: Faults) -> T:
        """Note faulty members and leave them out, so that the checks which follow can still run."""
        try:
            value = self._decode(data)
            if not lost_a_key(data, value) or self._lost_only_nulls(data, value):
                return value
        except msgspec.DecodeError:
            pass
        members = members_of(data, self._field, faults)
        valid: dict[str, Any] = {key: raw for key, raw in members.items() if self._is_valid(key, raw, faults)}
        for name, field in self._fields.items():
            if field.required and name not in members:
                faults.add(name, "required", "This key is required.")
            if field.required:
                valid.setdefault(name, "")
        return self._decode(encode(valid))

    def _lost_only_nulls(self, data: bytes, value: T) -> bool:
        """Whether the missing colons are those of null members, which encoding leaves out."""
        members = decode_members(data)
        kept = {key: raw for key, raw in members.items() if getattr(value, key) is not None}
        return not (lost_a_key(data, members) or lost_a_key(encode(kept), value))

    def _is_valid(self, key: str, raw: Raw, faults: Faults) -> bool:
        before = len(faults)
        if key in self._advice:
            faults.add(key, "unknown_key", f"Unknown key. {self._advice[key]}")
        elif key not in self._fields:
            faults.add_all([unknown_key((), key, self._fields)])
        elif self._fields[key].default is not UNSET:  # those are passed through as they are
            faults.attempt(exact_value, bytes(raw), key)
            if len(faults) == before:
                self._diagnose(key, raw, faults)
        return len(faults) == before

    def _diagnose(self, key: str, raw: Raw, faults: Faults) -> None:
        kind = self._fields[key].type
        try:
            msgspec.json.Decoder(kind, float_hook=keep_digits).decode(raw)
        except msgspec.ValidationError:
            before = len(faults)
            for fault in diagnose(_decode_plain(raw), kind, at=(key,)):
                advice = self._advice.get(fault.field)
                faults.add(fault.field, fault.code, f"Unknown key. {advice}" if advice else fault.message)
            if len(faults) == before:
                faults.add(key, "invalid_value", "A number is out of range.")


def check_structure(data: bytes, field: str = "", *, is_decoded: bool = True) -> None:
    """Refuse JSON that nests too deep, or that will be decoded and holds too many values.

    Decoding is one call that other threads must wait for, so this looks at the bytes first.
    """
    levels_left = MAX_NESTING
    if len(data) <= 2 * levels_left:
        return
    if len(data) <= _SMALL_BYTES // 2 and data.count(b"{") + data.count(b"[") <= levels_left:
        return
    values = 0
    for marks in _structure_marks(data, with_commas=is_decoded and len(data) > MAX_VALUES):
        changes = marks.replace(b",", b"")
        values += len(marks) - changes.count(_CLOSE)
        if is_decoded and values > MAX_VALUES:
            if not field:  # after a syntax error, a step's body is not split off, and so is counted
                check_structure(data, is_decoded=False)
                check_syntax(data)
            raise invalid(field, "too_many_values", _TOO_MANY_VALUES)
        peeled = changes
        for _ in range(_LEVELS_PEELED):  # most values are shallow, and then nothing needs adding up
            peeled = peeled.replace(_OPEN + _CLOSE, b"")
        opened = peeled.count(_OPEN)
        may_be_too_deep = opened + _LEVELS_PEELED > levels_left
        if may_be_too_deep and max(accumulate(memoryview(changes).cast("b")), default=0) > levels_left:
            raise invalid(field, "too_deep", f"Objects and lists may nest {MAX_NESTING} deep at most.")
        levels_left -= opened - peeled.count(_CLOSE)


def _structure_marks(data: bytes, with_commas: bool) -> Iterator[bytes]:
    """Yield the brackets (and commas) that are outside strings, a slice at a time."""
    dropped = _NOT_BRACKETS.replace(b",", b"") if with_commas else _NOT_BRACKETS
    quotes = 0
    unfinished = b""
    for start in range(0, len(data), _SLICE):
        text = unfinished + data[start : start + _SLICE]
        if ord(_BACKSLASH) in text:
            text = _ESCAPE.sub(b"", text)
        unfinished = _BACKSLASH if text.endswith(_BACKSLASH) else b""
        parts = text.translate(_AS_CHANGES, dropped).replace(b'""', b"").split(b'"')
        yield b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1


class _Parameters(Struct, frozen=True, gc=False):
    body: Raw = Raw(b"")


class _Outline(Struct, gc=False):
    parameters: _Parameters | None = None
    config: _Parameters | None = None


_decode_outline = msgspec.json.Decoder(_Outline).decode


def split_body(data: bytes) -> tuple[bytes, bytes | None]:
    """Return the step with a stand-in for its body, and the body's JSON, so that later passes skip the body.

    A small step, or one whose body cannot be found for certain, comes back whole, with None.
    """
    if len(data) <= _SMALL_BYTES:
        return data, None
    body = bytes(_body_in(data))
    start = data.find(body[:_OPENING_BYTES])
    if len(body) > _OPENING_BYTES and data.startswith(body, start):
        rest = data[:start] + bytes(_STAND_IN) + data[start + len(body) :]
        if _body_in(rest) == _STAND_IN:  # and not some other value that reads the same
            return rest, body
    return data, None


def _body_in(data: bytes) -> Raw | bytes:
    try:
        outline = _decode_outline(data.removeprefix(BOM_UTF8))
    except (msgspec.DecodeError, RecursionError):
        return b""  # the planner says what is wrong
    parameters = outline.parameters or outline.config
    return parameters.body if parameters else b""


def planning_cost(data: bytes, body: bytes | None = None) -> int:
    """Estimate the bytes of memory that planning needs, from what `split_body` returned.

    Time grows with it. Above HEAVY_COST, planning may take more than a few milliseconds.
    """
    size = len(data) + len(body or b"")
    if size <= _SMALL_BYTES and ord(_BACKSLASH) not in data and data.find(b"{{") < 0:
        return size * _TEXT_COST
    is_disguised = b"\\u00" in data  # any letter of a key or label may be written as an escape
    has_context = is_disguised or b'"context"' in data
    decoded = [data]
    cost = size * _COPY_COST
    if body and (has_context or len(data) > _SLICE or _ENCODED_FORMAT.search(data)):
        decoded.append(body)
    elif body and body.startswith(b'"'):
        cost += len(body) * _TEXT_COST
    for part in decoded:
        cost += len(part) * _TEXT_COST + min(part.count(b",") + part.count(b"["), MAX_VALUES) * _VALUE_COST
    if has_context:  # each template may repeat the whole context
        templates = sum(part.count(b"{{") + part.count(b"\\u007") for part in decoded)
        cost += min(templates * len(data) * _TEXT_COST, _MAX_TEMPLATE_COST)
    return cost
