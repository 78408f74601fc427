"""Takes a large body out of its step, so that each pass over the step need not cross the body again."""

import msgspec
from msgspec import Raw, Struct

_STAND_IN = Raw(b"0")
_OPENING_BYTES = 64


class _Parameters(Struct, frozen=True, gc=False):
    body: Raw = Raw(b"")


class _Outline(Struct, gc=False):
    parameters: _Parameters = _Parameters()
    config: _Parameters = _Parameters()


_decode_outline = msgspec.json.Decoder(_Outline).decode


def lift_body(data: bytes) -> tuple[bytes, bytes | None]:
    """The step with a stand-in for its body, and the body's JSON. If in doubt, the step as it is and None."""
    body = bytes(_body_in(data))
    start = data.find(body[:_OPENING_BYTES])
    if len(body) > _OPENING_BYTES and data.startswith(body, start):
        rest = data[:start] + bytes(_STAND_IN) + data[start + len(body) :]
        if _body_in(rest) == _STAND_IN:  # and not some other value that reads the same
            return rest, body
    return data, None


def _body_in(data: bytes) -> Raw:
    try:
        outline = _decode_outline(data)
    except (msgspec.DecodeError, RecursionError):
        outline = _Outline()  # the planner says what is wrong
    return outline.parameters.body or outline.config.body
