"""The quick search that clears most data: every echo holds its anchor, or an escaped letter or digit."""

from collections.abc import Callable
from functools import cache, lru_cache

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from gateway.credentials.spellings import alphanumeric_escapes

type Clue = tuple[int, int, int]  # which text was found, its start and its end
type Finder = Callable[[bytes], list[Clue]]

_MOST_FINDERS = 1024  # one is large to keep, and quick to make again


@lru_cache(maxsize=_MOST_FINDERS)
def finder_of(anchors: frozenset[bytes]) -> Finder:
    # Only the leftmost kinds get the library's vectorised search for a few texts.
    return BytesAhoCorasick(anchors, MatchKind.LeftmostFirst).find_matches_as_indexes


@cache
def escape_finder() -> Finder:
    # With this many texts, only the standard kind skips ahead to the three signs that they start with.
    escapes = BytesAhoCorasick(alphanumeric_escapes(), MatchKind.Standard, Implementation.DFA)
    return escapes.find_matches_as_indexes
