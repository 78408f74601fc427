"""How long single calls take."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from queue import SimpleQueue
from statistics import median

from bench.calls import Call, Exchange
from bench.contenders import Contender
from bench.load import Client
from bench.measure import in_turns
from bench.profiling import PROFILE_SECONDS, profiling
from bench.report import Cell
from bench.rig import Rig

_PACE_SECONDS = 0.005
_PROBES = 32
DELAY_COLUMNS = ["Small steps", "Median, ms", "p99, ms", "Slowest, ms"]


def median_ms(rig: Rig, calls: Mapping[str, Callable[[], float]], longer: float = 1) -> dict[str, float]:
    """Each call returns the seconds it took. In a round it is made at least once, and until time is up."""
    seconds = rig.settings.seconds * longer
    runs = {name: partial(_repeat, call, seconds) for name, call in calls.items()}
    in_turns(1, runs)
    return {name: median(each) * 1000 for name, each in in_turns(rig.settings.rounds, runs).items()}


def call_ms(rig: Rig, gateway: Contender, name: str, exchange: Exchange) -> float:
    """The median time of one kind of call, which is also profiled if the run asks for that."""
    with closing(Client(gateway.port)) as client:
        call = partial(client.call, exchange)
        result = median_ms(rig, {name: call}, longer=0.1)[name]
        if rig.settings.profiler:
            with profiling(rig.settings.profiler, gateway.pid, name):
                _repeat(call, PROFILE_SECONDS)
    return result


def small_steps_during(rig: Rig, gateway: Contender, work: Callable[[], object]) -> list[float]:
    """The milliseconds that 1 KB steps take while `work` runs, in rising order.

    Each starts on schedule, whatever became of those before it, and is timed from when it was due.
    """
    exchange, idle = gateway.exchange(Call(), rig.api), SimpleQueue[Client]()

    def step(due: float) -> float:
        client = idle.get()
        try:
            client.send(exchange)
            return (client.receive(exchange) - due) * 1000
        finally:
            idle.put(client)

    with ExitStack() as stack, ThreadPoolExecutor(_PROBES) as probes, ThreadPoolExecutor(1) as worker:
        for _ in range(_PROBES):
            idle.put(stack.enter_context(closing(Client(gateway.port))))
        list(probes.map(step, [0] * 4 * _PROBES))  # warm-up
        working, due, steps = worker.submit(work), time.perf_counter(), list[Future[float]]()
        while not steps or not working.done():
            time.sleep(max(0, due - time.perf_counter()))
            steps.append(probes.submit(step, due))
            due += _PACE_SECONDS
        working.result()
        return sorted(each.result() for each in steps)


def p99(ordered: list[float]) -> float:
    return ordered[len(ordered) * 99 // 100]


def delay_cells(ordered: list[float]) -> list[Cell]:
    return [f"{len(ordered):,}", median(ordered), p99(ordered), ordered[-1]]


def _repeat(call: Callable[[], float], seconds: float) -> float:
    deadline, times = time.perf_counter() + seconds, [call()]
    while time.perf_counter() < deadline:
        times.append(call())
    return median(times)
