"""JSON values that keep their digits: a number that is not an integer is held as its own text."""

from typing import Any

import msgspec
from msgspec import Raw

NULL = Raw(b"null")


def keep_digits(number: str) -> Raw:
    """msgspec's `float_hook`."""
    return Raw(number.encode())


decode_exact = msgspec.json.Decoder(float_hook=keep_digits).decode
skim = msgspec.json.Decoder(Raw).decode  # checks the syntax, and builds nothing
encode = msgspec.json.Encoder().encode
_members = msgspec.json.Decoder(dict[str, Raw]).decode


def decode_members(data: bytes | Raw) -> dict[str, Raw]:
    """An object, with its values left unparsed."""
    try:
        return _members(data)
    except msgspec.DecodeError:
        # A provider's JSON may hold half a surrogate pair, which msgspec refuses even to pass over.
        # Those escapes are hidden meanwhile, behind bytes that UTF-8 never has.
        hidden = bytes(data).replace(b"\\ud", b"\\n\xff").replace(b"\\uD", b"\\n\xfe")
    return {
        key: Raw(bytes(raw).replace(b"\\n\xff", b"\\ud").replace(b"\\n\xfe", b"\\uD"))
        for key, raw in _members(hidden).items()
    }


def as_text(value: Any) -> str:
    """A string as it is; anything else as JSON writes it."""
    return value if isinstance(value, str) else encode(value).decode()
