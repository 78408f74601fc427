"""Scrubs a large body a slice at a time, letting other steps run in between."""

import asyncio

from gateway.content.reading import Scrubber
from gateway.content.text import cut

SLICE = 64 * 1024


async def scrub(data: bytes, scrubber: Scrubber | None) -> bytes:
    """The same object if there is no echo. Data that fits one slice never suspends."""
    if scrubber is None:
        return data
    if len(data) <= SLICE:
        return scrubber.scrub(data)
    size = max(SLICE, 2 * scrubber.reach)
    pieces: list[bytes | memoryview] = []
    start, changed = 0, False
    while start < len(data):
        end = start + size
        while end < len(data) and _splits_an_echo(data, end, scrubber):
            end += scrubber.reach // 2 + 1
            await asyncio.sleep(0)
        piece = data[start:end]
        clean = scrubber.scrub(piece)
        changed |= clean is not piece
        pieces.append(memoryview(data)[start:end] if clean is piece else clean)
        start = end
        await asyncio.sleep(0)
    # Joining exact `bytes` is the one large copy that releases the interpreter.
    return await asyncio.to_thread(lambda: b"".join([bytes(piece) for piece in pieces])) if changed else data


def _splits_an_echo(data: bytes, at: int, scrubber: Scrubber) -> bool:
    before, after = data[at - scrubber.reach : at], data[at : at + scrubber.reach]
    around = before + after
    clean = scrubber.scrub(around)
    return clean is not around and clean != scrubber.scrub(before) + scrubber.scrub(after)


def without_open_end(text: bytes, scrubber: Scrubber | None) -> bytes:
    """Scrubbed text whose rest was not read may end in part of an echo, which no search can find."""
    return text if scrubber is None else cut(text, len(text) - scrubber.reach)
