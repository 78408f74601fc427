"""JSON is checked and passed on, never rebuilt, so that no digit is lost."""

import msgspec

from gateway.model.values import skim


def json_value(text: bytes) -> msgspec.Raw | None:
    """The value that `text`, known to be UTF-8, holds; None if it is not JSON."""
    if (value := _well_formed(text)) is not None:
        return value
    paired = without_surrogates(text)
    return msgspec.Raw(text.strip()) if paired is not text and _well_formed(paired) is not None else None


def without_surrogates(text: bytes) -> bytes:
    """RFC 8259 allows half a surrogate pair, as JavaScript writes when it cuts an emoji. msgspec does not."""
    return text.replace(b"\\ud", b"\\u0").replace(b"\\uD", b"\\u0")


def _well_formed(text: bytes) -> msgspec.Raw | None:
    try:
        return skim(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def is_json(data: bytes) -> bool:
    try:
        if not data.isascii():
            data.decode()  # skimming does not look inside strings
    except UnicodeDecodeError:
        return False
    return json_value(data) is not None
