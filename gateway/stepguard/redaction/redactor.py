"""Finds the echoes in some data, and replaces them."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, lru_cache
from string import ascii_letters, digits

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from stepguard.redaction.layers import Span, decode_layers, without_zeros
from stepguard.redaction.patterns import (
    FOLD,
    MIN_INSIDE_WORD,
    MIN_SIZE,
    escape_keywords,
    keywords_for,
    patterns_for,
)

type _Finder = Callable[[bytes], list[tuple[int, int, int]]]

REDACTED = b"REDACTED"
CONTEXT = 256  # the bytes before an echo that can change how it is read
QUICK_SIZE = 4 * 2**10  # the full search can take a microsecond a byte, if the data is made for it

_WINDOW = 256 * 2**10  # a finder lists all that it finds, which can take fifty times the room
_OVERLAP = 32  # more than the longest keyword
_ECHO_BYTES = (ascii_letters + digits + "%\\&#;+/-_= \r\n\0").encode()
_UNFINISHED_ESCAPES = re.compile(rb"(?:%\w?|\\(?:x\w?|u\w{0,3}|u[dD]\w{3})?|&#?\w{0,32}){1,4}\Z")
_WORD = re.compile(rb"[\w-]")
_AFTER_WORD = re.compile(rb"(?<=[\w-])|(?<=\d\.)")  # also after a decimal point
_MASK = b"\0" + b"*" * 255  # zeros stay, so that UTF-16 stays UTF-16


class Redactor:
    """Finds and removes the echoes of one credential's secrets."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._secrets = [secret for secret in map(str.encode, set(secrets)) if len(secret) >= MIN_SIZE]
        self._keywords = frozenset(word for secret in self._secrets for word in keywords_for(secret))
        size = max(map(len, self._secrets), default=0)
        # Base64 with every character escaped twice in the longest way. No server does that to a long token.
        self.reach = min(136 * size, 2**16 + 16 * size)

    def may_contain(self, data: bytes) -> bool:
        """Run the prefilter. False means that `data` holds no echo."""
        if len(data) > _WINDOW:
            return any(map(self.may_contain, _windows(data)))
        keywords = self._keywords
        return bool(keywords and (b"" in keywords or _finder(keywords)(data) or _escape_finder()(data)))

    def contains(self, data: bytes) -> bool:
        """Whether `data` holds an echo."""
        return self.may_contain(data) and bool(self.find(data))

    def redact(self, data: bytes) -> bytes:
        """Replace each echo with REDACTED. Give `data` itself if it holds none."""
        spans = self.may_contain(data) and self.find(data)
        return replace_spans(data, spans, 0, len(data)) if spans else data

    def redact_text(self, text: str) -> str:
        """Replace each echo with REDACTED. Give `text` itself if it holds none."""
        data = text.encode("utf-8", "surrogatepass")
        clean = self.redact(data)
        return text if clean == data else clean.decode("utf-8", "surrogatepass")

    def stream(self) -> "StreamRedactor":
        """Start masking one stream."""
        return StreamRedactor(self)

    def find(self, data: bytes) -> list[Span]:
        """Give the spans of the echoes, in order, with overlaps merged. Slow: ask `may_contain` first."""
        parts = self._suspect_parts(data)
        return self._search(data) if parts is None or any(map(self._search, parts)) else []

    def _suspect_parts(self, data: bytes) -> list[bytes] | None:
        """Give what surrounds each keyword, if that is much less than `data`. Files have a few by chance."""
        margin = CONTEXT + self.reach
        if not 4 * margin < len(data) <= _WINDOW or b"" in self._keywords or not self._keywords:
            return None
        hits = [*_finder(self._keywords)(data), *_escape_finder()(data)]
        if len(hits) * 4 * margin > len(data):
            return None
        return [data[max(start - margin, 0) : end + margin] for _, start, end in hits]

    def _search(self, data: bytes) -> list[Span]:
        layers = decode_layers(data)
        spans = set(self._matches(layers[-1].text)) if layers[-1].text != layers[-1].source else set()
        for layer in reversed(layers):
            spans = {layer.to_source(*span) for span in spans}
            spans.update([layer.align(*span) for span in self._matches(layer.source) if span not in spans])
        return _merge(spans)

    def possible_tail(self, data: bytes) -> bytes:
        """Give the end of `data` that is made of bytes which an echo can hold, in UTF-32 too."""
        window = data[max(len(data) - CONTEXT - self.reach * (4 if 0 in data else 1), 0) :]
        return window[len(window.rstrip(self._alphabet)) :]

    def unfinished_start(self, data: bytes) -> int:
        """Give the first position from which more data could complete an echo, or else the length."""
        layers = decode_layers(data)
        last = layers[-1]
        start = self._prefix_start(last.text, _unfinished_escapes(last.source).replace(b"\\", b""))
        for layer in reversed(layers):
            start = layer.to_source(start, start)[0] if start < len(layer.text) else len(layer.source)
            if (own := self._prefix_start(layer.source, _unfinished_escapes(layer.source))) < start:
                start = layer.align(own, own)[0]
        return start

    def _matches(self, text: bytes) -> Iterator[Span]:
        """Find the patterns in one layer."""
        folded = text.translate(FOLD)
        for pattern in self._patterns:
            size = len(pattern)
            start = folded.find(pattern)
            while start >= 0:
                end = start + size
                if size >= MIN_INSIDE_WORD:
                    # A pattern such as `abababab` overlaps itself: go to the last one that does.
                    while (last := folded.rfind(pattern, end - size + 1, end + size - 1)) >= 0:
                        end = last + size
                    yield start, end
                elif not (_AFTER_WORD.match(text, start) or _WORD.match(text, end)):
                    yield start, end
                start = folded.find(pattern, end)

    def _prefix_start(self, text: bytes, unfinished: bytes) -> int:
        """Find the longest start of a pattern that `text` has just before its `unfinished` escapes."""
        text = text.removesuffix(unfinished).translate(FOLD)
        end = len(text)
        for start in range(max(end - self._longest_pattern, 0), end):
            if text[start : start + 3] in self._prefixes:
                rest = text[start:]
                index = bisect_left(self._patterns, rest)
                if index < len(self._patterns) and self._patterns[index].startswith(rest):
                    return start
        return end

    @cached_property
    def _patterns(self) -> list[bytes]:
        return sorted({pattern for secret in self._secrets for pattern in patterns_for(secret)})

    @cached_property
    def _prefixes(self) -> set[bytes]:
        return {pattern[:size] for pattern in self._patterns for size in (1, 2, 3)}

    @cached_property
    def _longest_pattern(self) -> int:
        return max(map(len, self._patterns), default=0)

    @cached_property
    def _alphabet(self) -> bytes:
        return bytes(set(_ECHO_BYTES).union(*(each.translate(None, _ECHO_BYTES) for each in self._patterns)))


class StreamRedactor:
    """Overwrites each echo in a stream with as many asterisks, so that `Content-Length` stays true."""

    def __init__(self, redactor: Redactor) -> None:
        self.found = False
        self._redactor = redactor
        self._recent = b""  # as it came: some context, then the bytes that are held back
        self._held = b""  # masked

    def feed(self, chunk: bytes) -> bytes:
        """Mask the next part of the stream. The possible start of an echo is held back."""
        data = self._recent + chunk
        tail = without_zeros(self._redactor.possible_tail(data))
        start = self._redactor.unfinished_start(tail.text)
        keep = len(tail.source) - tail.to_source(start, start)[0] if start < len(tail.text) else 0
        masked = self._mask(data, self._held + chunk, is_last=False)
        keep = min(keep, len(masked))
        self._recent = data[-keep - CONTEXT :]
        self._held = masked[len(masked) - keep :]
        return masked[: len(masked) - keep]

    def finish(self) -> bytes:
        """Give what was held back. Call it only when the stream has ended."""
        end = self._mask(self._recent[-2 * CONTEXT :], self._held[-CONTEXT:], is_last=True)
        rest = self._held[:-CONTEXT] + end
        self._recent = self._held = b""
        return rest

    def may_contain(self, chunk: bytes) -> bool:
        """Whether there may be an echo, or the start of one, in more data than is quick to search."""
        data = self._recent + chunk
        return len(data) > QUICK_SIZE and (
            0 in data
            or len(self._redactor.possible_tail(data)) > QUICK_SIZE
            or self._redactor.may_contain(data)
        )

    def _mask(self, data: bytes, unsent: bytes, *, is_last: bool) -> bytes:
        """Mask the echoes of `data` in `unsent`, which is its end."""
        if not self._redactor.may_contain(data.replace(b"\0", b"")):
            return unsent
        narrow = without_zeros(data)
        sent = len(data) - len(unsent)
        masked = bytearray(data[:sent] + unsent)
        for span in self._redactor.find(narrow.text):
            start, end = narrow.to_source(*span)
            if span[1] == len(narrow.text) and not is_last:
                # The next byte shows whether a short word is whole, and whether a backslash starts an escape.
                if span[1] - span[0] < MIN_INSIDE_WORD:
                    break
                end = start + len(data[start:end].rstrip(b"\\"))
            if end > sent:
                self.found = True
                masked[start:end] = data[start:end].translate(_MASK)
        return bytes(masked[sent:])


def replace_spans(data: bytes, spans: list[Span], start: int, end: int) -> bytes:
    """Give `data[start:end]` with REDACTED in place of each span."""
    kept = []
    for first, last in spans:
        kept.append(data[start:first])
        start = last
    return REDACTED.join([*kept, data[start:end]])


def _windows(data: bytes) -> Iterator[bytes]:
    return (data[start : start + _WINDOW] for start in range(0, len(data), _WINDOW - _OVERLAP))


def _unfinished_escapes(text: bytes) -> bytes:
    match = _UNFINISHED_ESCAPES.search(text[-64:])
    return match[0] if match else b""


def _merge(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


@lru_cache(maxsize=1024)  # a finder is too large to keep for every connection, and quick to make again
def _finder(keywords: frozenset[bytes]) -> _Finder:
    # Only the leftmost kinds get the library's vectorised search for a few keywords.
    return BytesAhoCorasick(keywords, MatchKind.LeftmostFirst).find_matches_as_indexes


@cache
def _escape_finder() -> _Finder:
    # With this many keywords, only the standard kind skips ahead to the three signs that they start with.
    return BytesAhoCorasick(escape_keywords(), MatchKind.Standard, Implementation.DFA).find_matches_as_indexes
