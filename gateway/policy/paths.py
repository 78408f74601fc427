"""Paths as rules see them."""

import re
from urllib.parse import unquote

from gateway.model.url import remove_dot_segments

_SEPARATORS = re.compile(r"[/\\]+")
_PARAMETERS = re.compile(r";[^/]*")


class PathPattern:
    """A path in which `*` stands for any text, slashes included."""

    __slots__ = ("_end", "_middle", "_start", "folder")

    def __init__(self, text: str) -> None:
        if not text.startswith(("/", "*")) or "?" in text:
            raise ValueError("write a path such as /v2/*, with no query")
        self._start, *self._middle = (unquote(piece) for piece in text.split("*"))
        self._end = self._middle.pop() if self._middle else None
        # Every match is this path or lies below it, which is how rules are looked up.
        self.folder = self._start if self._end is None else self._start.rpartition("/")[0]

    def matches(self, path: str) -> bool:
        if self._end is None:
            return path == self._start
        if not path.startswith(self._start):
            return False
        position = len(self._start)
        for piece in self._middle:
            if (position := path.find(piece, position)) < 0:
                return False
            position += len(piece)
        return path.endswith(self._end, position)


def readings(path: str) -> tuple[str, ...]:
    """Each way in which a server may read a wire path, the fully resolved one first.

    Servers disagree on `%2e%2e`, `%2f`, `//` and Tomcat's `..;`. The wire keeps its escapes, so a request
    passes only if every reading does.
    """
    if "%" not in path and ";" not in path and "//" not in path:
        return (path,)
    literal = unquote(path)
    resolved = [
        remove_dot_segments(_SEPARATORS.sub("/", each)) for each in (literal, _PARAMETERS.sub("", literal))
    ]
    return tuple(dict.fromkeys([*resolved, remove_dot_segments(literal), literal]))
