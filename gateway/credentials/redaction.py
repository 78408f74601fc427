"""Removes echoed secrets from whole answers and from streams."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress

from gateway.credentials.echoes import Needle, Span, needles_for
from gateway.credentials.spellings import END, ESCAPE_BYTES, ESCAPE_STARTS, may_escape_alphanumerics

REDACTED = b"REDACTED"
MIN_SECRET_BYTES = 8  # anything shorter turns up in ordinary text

_TOO_MANY_ZEROS = bytes(4)  # to stand between two characters


class Redactor:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._by_anchor: dict[bytes, list[Needle]] = {}
        self._needles: list[Needle] = []
        for secret in set(secrets):
            if len(secret.encode()) >= MIN_SECRET_BYTES:
                for anchor, needle in needles_for(secret):
                    self._by_anchor.setdefault(anchor, []).append(needle)
                    self._needles.append(needle)

    @cached_property
    def reach(self) -> int:
        """The most bytes that one echo can span."""
        return max((needle.reach for needle in self._needles), default=0)

    def scrub(self, data: bytes) -> bytes:
        """`data` itself if it holds no echo."""
        suspects = self.suspects(data)
        if not suspects:
            return data
        kept, position = [], 0
        for start, end in _merged(span for span in _spans(suspects, data) if span[1] <= len(data)):
            kept.append(data[position:start])
            position = end
        return REDACTED.join([*kept, data[position:]]) if kept else data

    def scrub_text(self, text: str) -> str:
        """`text` itself if it holds no echo."""
        data = text.encode("utf-8", "surrogatepass")
        scrubbed = self.scrub(data)
        return text if scrubbed is data else scrubbed.decode("utf-8", "surrogatepass")

    def stream(self) -> "Masker":
        return Masker(self)

    def survey(self, data: bytes) -> tuple[list[Span], int]:
        """The whole echoes in `data`, and where the tail starts that more data could make into one."""
        suspects = self.suspects(data)
        spans = [*_spans(suspects, data), *_spans(self._needles, data, self._earliest_open(data))]
        tail = min((start for start, end in spans if end > len(data)), default=len(data))
        return _merged(span for span in spans if span[1] <= len(data)), tail

    def suspects(self, data: bytes) -> list[Needle]:
        """Those that `data` may hold."""
        if may_escape_alphanumerics(data):
            return self._needles
        if sum(map(data.find, self._by_anchor)) == -len(self._by_anchor):  # each gave -1
            return []
        return [needle for anchor, needles in self._by_anchor.items() if anchor in data for needle in needles]

    def _earliest_open(self, data: bytes) -> int:
        """No unfinished echo starts before this."""
        window = data[max(0, len(data) - self.reach) :]
        run = window[len(window.rstrip(self._alphabet)) :]
        if any(byte in run for byte in ESCAPE_STARTS):
            return len(data) - len(run)
        return len(data) - min(len(run), self._longest_plain)

    @cached_property
    def _alphabet(self) -> bytes:
        return bytes(set(ESCAPE_BYTES).union(*(needle.plain for needle in self._needles)))

    @cached_property
    def _longest_plain(self) -> int:
        return max((len(needle.plain) for needle in self._needles), default=0)


class Masker:
    """Overwrites each echo in a stream with as many asterisks, so that `Content-Length` stays true.

    A stream is not decoded. ASCII in UTF-16 or UTF-32 is itself with zeros between, so zeros are skipped.
    """

    def __init__(self, redactor: Redactor) -> None:
        self.found = False
        self._redactor = redactor
        self._held = b""  # as it came: an echo may overlap one already found
        self._held_masked = b""

    def feed(self, chunk: bytes) -> bytes:
        data, masked = self._held + chunk, self._held_masked + chunk
        spaced = data.replace(_TOO_MANY_ZEROS, b"\1" * len(_TOO_MANY_ZEROS))
        text = spaced.replace(b"\0", b"")
        spans, tail = self._redactor.survey(text)
        if spans:
            self.found = True
            places, edited = _last_places(spaced, len(text) - spans[0][0]), bytearray(masked)
            for start, end in spans:
                for index in range(start - len(text), end - len(text)):
                    edited[places[index]] = ord("*")
            masked = bytes(edited)
        tail = _last_places(spaced, len(text) - tail)[0] if tail < len(text) else len(data)
        self._held, self._held_masked = data[tail:], masked[tail:]
        return masked[:tail]

    def finish(self) -> bytes:
        rest, self._held, self._held_masked = self._held_masked, b"", b""
        return rest


def _last_places(data: bytes, count: int) -> Sequence[int]:
    """Where the last `count` bytes that are not zero stand."""
    if 0 not in data[-count:]:
        return range(len(data) - count, len(data))
    start = max(len(data) - count * len(_TOO_MANY_ZEROS), 0)
    return list(compress(range(start, len(data)), data[start:]))[-count:]


def _spans(needles: list[Needle], data: bytes, start: int = 0) -> Iterator[Span]:
    if needles and start < len(data):
        marked = data + END
        for needle in needles:
            yield from needle.spans(marked, start)


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
