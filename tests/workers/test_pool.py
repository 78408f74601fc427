import asyncio

import psutil
import pytest
import uvloop

from stepguard.bodies.options import ParseOptions
from stepguard.errors import StepError
from stepguard.workers.jobs import Map, ParseForm, ParsePdf
from stepguard.workers.parser import BodyParser
from stepguard.workers.processes import WorkerPool
from tests.support.bodies import STRICT, Unlimited, page_of, pdf_of

# Comparing two trees that double 60 times takes no memory and never ends. Flattening one doubles the memory.
DOUBLED = "|".join(["[@,@]"] * 40)
ENDLESS = Map({}, f"({DOUBLED}) == ({DOUBLED})")
GROWING = Map({}, "to_string(@)|" + "|".join(["join('',[@,@,@,@])"] * 30))


@pytest.fixture
def children():
    """Lists the processes started during the test."""
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before


@pytest.fixture
def make_pool(children):
    pools = []

    def make(size=1, seconds=60, memory_bytes=2**28):
        pools.append(WorkerPool(size, seconds, memory_bytes))
        return pools[-1]

    yield make
    for pool in pools:
        pool.close()
    assert not children()


async def works(pool, word=b"a", caller="a"):
    return await pool.run(ParseForm("utf-8", limit=2**30), b"a=" + word, caller) == [b'{"a":"%s"}' % word]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_workers_start_late_are_few_and_answer_the_right_job(make_pool, children, run):
    pool = make_pool(size=2)
    assert not children()

    async def many():
        return await asyncio.gather(*(works(pool, b"%d" % number * 1000 * number) for number in range(50)))

    assert all(run(many()))
    assert 1 <= len(children()) <= 2


async def test_a_worker_inherits_no_environment_or_file(make_pool, children, monkeypatch, tmp_path):
    monkeypatch.setenv("CRM_TOKEN", "secret")
    with (tmp_path / "secret").open("w"):
        assert await works(make_pool())
    [worker] = children()
    assert (worker.environ(), worker.open_files()) == ({}, [])


async def test_the_time_limit_ends_one_job(make_pool):
    pool = make_pool(seconds=0.5)
    with pytest.raises(StepError, match=r"limit of 0\.5 s"):
        await pool.run(ENDLESS, b"1", "a")
    assert await works(pool)


async def test_the_memory_limit_ends_one_job(make_pool):
    pool = make_pool()
    with pytest.raises(StepError, match=r"256 MiB.*limits\.memory_bytes"):
        await pool.run(GROWING, b"1", "a")
    assert await works(pool)


async def test_a_pdf_that_expands_is_stopped_while_other_jobs_go_on(make_pool):
    pool = make_pool(size=2)
    bomb = pdf_of(b"/X Do " * 3000, form=page_of(*[b"x"] * 3000))
    doomed = asyncio.create_task(pool.run(ParsePdf(limit=2**30), bomb, "a"))
    assert await works(pool, caller="b")
    with pytest.raises(StepError, match="256 MiB") as caught:
        await doomed
    assert caught.value.code == "response_not_parsed"


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_cancelling_at_any_moment_frees_the_worker(make_pool, children, run):
    pool = make_pool()

    async def cancel_after(seconds):
        running, waiting = (asyncio.create_task(pool.run(ENDLESS, b"1", "a")) for _ in range(2))
        await asyncio.sleep(seconds)
        running.cancel()
        waiting.cancel()
        return await asyncio.wait_for(works(pool), 30)

    for seconds in (0, 0.001, 0.1):
        assert run(cancel_after(seconds))
    assert len(children()) == 1


async def test_one_caller_cannot_occupy_every_worker(make_pool):
    pool = make_pool(size=2)
    flood = [asyncio.create_task(pool.run(ENDLESS, b"1", "a")) for _ in range(5)]
    await asyncio.sleep(0)
    assert await works(pool, caller="b")
    assert not any(job.done() for job in flood)
    for job in flood:
        job.cancel()


async def test_a_small_job_that_needs_much_memory_moves_to_a_heavy_worker():
    parser = BodyParser(workers=1, memory_bytes=400 * 2**20)
    job = Map({"n": "|".join(["join('',[@,@,@,@])"] * 13) + "|length(@)"}, None)
    assert await parser.run(job, b'"a"', Unlimited()) == [b'{"n":%d}' % 4**13, b"true"]
    parser.close()


async def test_a_worker_that_died_idle_is_replaced(make_pool, children):
    pool = make_pool()
    assert await works(pool)
    [worker] = children()
    worker.kill()
    worker.wait(10)
    assert await works(pool)


async def test_a_large_job_does_not_leave_a_large_process(make_pool, children):
    pool = make_pool(memory_bytes=2**30)
    assert await works(pool)
    assert children()
    await pool.run(Map({}, "`true`"), b"[%s[]]" % (b'{"a":[1.5]},' * 500_000), "a")
    assert all(child.memory_info().rss <= 64 * 2**20 for child in children())


async def test_a_worker_that_has_freed_a_large_job_is_kept(make_pool, children):
    pool = make_pool(memory_bytes=2**30)
    assert await works(pool)
    before = children()
    await pool.run(Map({"all": "@"}, None, limit=2**30), b'"%s"' % (b"a" * 40 * 2**20), "a")
    assert children() == before


async def test_closing_fails_running_waiting_and_later_jobs(make_pool):
    pool = make_pool()
    jobs = [asyncio.create_task(pool.run(ENDLESS, b"1", "a")) for _ in range(2)]
    await asyncio.sleep(0.1)
    pool.close()
    errors = await asyncio.gather(*jobs, works(pool), return_exceptions=True)
    assert [error.code for error in errors] == ["shutting_down"] * 3


async def test_a_stopped_parser_is_not_passed_off_as_text():
    reader = BodyParser(seconds=0.01)
    with pytest.raises(StepError, match="took longer"):
        await reader.read(
            b"a=%41&" * 500_000,
            "application/x-www-form-urlencoded",
            ParseOptions(rules=STRICT, max_bytes=2**24),
            None,
            Unlimited(),
        )
    reader.close()
