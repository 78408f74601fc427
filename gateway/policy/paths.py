"""Paths as rules see them."""

import re
from urllib.parse import unquote

from gateway.model.url import remove_dot_segments

_UNUSUAL = re.compile(r"[%;]|//")
_SEPARATORS = re.compile(r"[/\\]+")
_PARAMETERS = re.compile(r";[^/]*")


class PathPattern:
    """A path in which `*` stands for any text, slashes included."""

    __slots__ = ("_pieces", "folder")

    def __init__(self, text: str) -> None:
        if not text.startswith(("/", "*")) or "?" in text:
            raise ValueError("write a path such as /v2/*, with no query")
        self._pieces = [unquote(piece) for piece in text.split("*")]
        start = self._pieces[0]
        # Every match is this path or lies below it, which is how rules are looked up.
        self.folder = start if len(self._pieces) == 1 else start.rpartition("/")[0]

    def matches(self, path: str) -> bool:
        if len(self._pieces) == 1:
            return path == self._pieces[0]
        first, *middle, last = self._pieces
        position = len(first) if path.startswith(first) else -1
        for piece in middle:
            if position < 0 or (position := path.find(piece, position)) < 0:
                return False
            position += len(piece)
        return position >= 0 and path.endswith(last, position)


def readings(path: str) -> tuple[str, ...]:
    """Each way in which a server may read a wire path, the fully resolved one first.

    Servers disagree on `%2e%2e`, `%2f`, `//` and Tomcat's `..;`. The wire keeps its escapes, so a request
    passes only if every reading does.
    """
    if not _UNUSUAL.search(path):
        return (path,)
    literal = unquote(path)
    resolved = [
        remove_dot_segments(_SEPARATORS.sub("/", each)) for each in (literal, _PARAMETERS.sub("", literal))
    ]
    return tuple(dict.fromkeys([*resolved, remove_dot_segments(literal), literal]))
