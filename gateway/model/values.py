"""JSON values that keep their digits: a number that is not an integer is held as its own text."""

from typing import Any

import msgspec
from msgspec import Raw


def keep_digits(number: str) -> Raw:
    """msgspec's `float_hook`."""
    return Raw(number.encode())


decode_exact = msgspec.json.Decoder(float_hook=keep_digits).decode
decode_members = msgspec.json.Decoder(dict[str, Raw]).decode  # an object, with its values left unparsed
skim = msgspec.json.Decoder(Raw).decode  # checks the syntax, and builds nothing
encode = msgspec.json.Encoder().encode


def as_text(value: Any) -> str:
    """A string as it is; anything else as JSON writes it."""
    return value if isinstance(value, str) else encode(value).decode()
