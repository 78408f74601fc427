"""JSON is checked and passed on, never rebuilt, so that no digit is lost."""

import msgspec

_skim = msgspec.json.Decoder(msgspec.Raw).decode


def json_value(text: bytes) -> msgspec.Raw | None:
    """The value that `text`, known to be UTF-8, holds; None if it is not JSON."""
    try:
        return _skim(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def is_json(data: bytes) -> bool:
    try:
        if not data.isascii():
            data.decode()  # skimming does not look inside strings
    except UnicodeDecodeError:
        return False
    return json_value(data) is not None
