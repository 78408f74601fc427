"""Bounds how deep JSON nests, without decoding it. This comes before any decoding, which recurses."""

import re
from collections.abc import Iterator
from itertools import accumulate

from gateway.model.errors import invalid

MAX_NESTING = 128

_OPEN, _CLOSE = b"\x01", b"\xff"  # as signed bytes, the change in depth
_AS_CHANGES = bytes.maketrans(b"[{]}", 2 * _OPEN + 2 * _CLOSE)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))
_BACKSLASH = b"\\"
_ESCAPE = re.compile(rb'\\[\\"]')
_SHORT = 4 * 2**10  # a longer text seldom has so few brackets
_SLICE = 64 * 2**10
_LEVELS_PEELED = 3


def check_nesting(data: bytes, levels_around: int = 0) -> None:
    room = MAX_NESTING - levels_around
    if len(data) <= 2 * room or (len(data) <= _SHORT and data.count(b"{") + data.count(b"[") <= room):
        return
    for changes in _depth_changes(data):
        peeled = changes
        for _ in range(_LEVELS_PEELED):  # most values are shallow, and then nothing needs adding up
            peeled = peeled.replace(_OPEN + _CLOSE, b"")
        opened = peeled.count(_OPEN)
        if (
            opened + _LEVELS_PEELED > room
            and max(accumulate(memoryview(changes).cast("b")), default=0) > room
        ):
            raise invalid("", "too_deep", f"Objects and lists may nest {MAX_NESTING} deep at most.")
        room -= opened - peeled.count(_CLOSE)


def _depth_changes(data: bytes) -> Iterator[bytes]:
    """The brackets outside strings, a slice at a time."""
    quotes, unfinished = 0, b""
    for start in range(0, len(data), _SLICE):
        text = unfinished + data[start : start + _SLICE]
        if ord(_BACKSLASH) in text:
            text = _ESCAPE.sub(b"", text)
        unfinished = _BACKSLASH if text.endswith(_BACKSLASH) else b""
        parts = text.translate(_AS_CHANGES, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        yield b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
