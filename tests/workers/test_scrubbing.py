import asyncio

import pytest

from gateway.workers.scrubbing import scrub
from gateway.workers.slicing import SLICE
from tests.support.bodies import PlainScrubber

SCRUBBER = PlainScrubber("0123456789abcdef")


@pytest.mark.parametrize("offset", range(-17, 2))
async def test_an_echo_across_slices_is_found(offset):
    data = b"." * (SLICE + offset) + SCRUBBER.secret + b"." * SLICE
    assert await scrub(data, SCRUBBER) == SCRUBBER.scrub(data)


@pytest.mark.parametrize("secret", ["0123456789abcdef", "aaaaaaaaa", "abcabcabcabc", "0123456789"])
async def test_nothing_but_echoes(secret):
    scrubber = PlainScrubber(secret)
    data = b"..." + scrubber.secret * 30_000
    assert scrubber.secret not in (clean := await scrub(data, scrubber))
    assert clean.count(b"REDACTED") > 29_990


async def test_a_large_body_lets_others_run_and_is_not_copied():
    data = b"." * (10 * SLICE)
    task = asyncio.create_task(scrub(data, SCRUBBER))
    turns = 0
    while not task.done():
        turns += 1
        await asyncio.sleep(0)
    assert turns >= 10
    assert task.result() is data
