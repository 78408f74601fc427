"""Scrubs a large body a slice at a time, letting other steps run in between."""

import asyncio

from gateway.content.reading import Scrubber
from gateway.content.text import cut
from gateway.workers.slicing import SLICE

SEARCHED_ON_THE_LOOP = 4 * 1024


async def scrub(data: bytes, scrubber: Scrubber | None) -> bytes:
    """The same object if there is no echo."""
    if scrubber is None:
        return data
    if len(data) <= SLICE:
        return await _scrub_slice(data, scrubber)
    size = max(SLICE, 2 * scrubber.reach)
    pieces: list[bytes | memoryview] = []
    start, changed = 0, False
    while start < len(data):
        end = start + size
        while end < len(data) and await _splits_an_echo(data, end, scrubber):
            end += scrubber.reach // 2 + 1
            await asyncio.sleep(0)
        piece = data[start:end]
        clean = await _scrub_slice(piece, scrubber)
        changed |= clean is not piece
        pieces.append(memoryview(data)[start:end] if clean is piece else clean)
        start = end
        await asyncio.sleep(0)
    # Joining exact `bytes` is the one large copy that releases the interpreter.
    return await asyncio.to_thread(lambda: b"".join([bytes(piece) for piece in pieces])) if changed else data


async def _scrub_slice(data: bytes, scrubber: Scrubber) -> bytes:
    """Following up a suspicion can take a microsecond a byte, if the data is made for it."""
    if not scrubber.suspects(data):
        return data
    if len(data) <= SEARCHED_ON_THE_LOOP:
        return scrubber.scrub(data)
    return await asyncio.to_thread(scrubber.scrub, data)


async def _splits_an_echo(data: bytes, at: int, scrubber: Scrubber) -> bool:
    before, after = data[at - scrubber.reach : at], data[at : at + scrubber.reach]
    around = before + after
    clean = await _scrub_slice(around, scrubber)
    if clean is around:
        return False
    return clean != await _scrub_slice(before, scrubber) + await _scrub_slice(after, scrubber)


def without_open_end(text: bytes, scrubber: Scrubber | None) -> bytes:
    """Scrubbed text whose rest was not read may end in part of an echo, which no search can find."""
    return text if scrubber is None else cut(text, len(text) - scrubber.reach)
