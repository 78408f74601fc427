"""Whether small steps go on while a large body is parsed on the same core."""

import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from bench.calls import Exchange
from bench.contenders import stepguard
from bench.documents import KINDS, MB
from bench.latency import DELAY_COLUMNS, delay_cells, p99, small_steps_during
from bench.load import Client
from bench.report import Finding, Table, Target
from bench.rig import Rig
from bench.suites.formats import reading


def run(rig: Rig) -> Iterator[Finding]:
    with stepguard(rig) as gateway, closing(Client(gateway.port)) as client:
        delays = {"Nothing": small_steps_during(rig, gateway, lambda: time.sleep(rig.settings.seconds))}
        for kind in filter(rig.settings.wants, KINDS):
            work = partial(
                _call_repeatedly,
                client,
                gateway.exchange(reading(kind, 20 * MB), rig.api),
                rig.settings.rounds,
            )
            delays[f"20 MB of `{kind}`"] = small_steps_during(rig, gateway, work)
    yield Table(
        ["While reading", *DELAY_COLUMNS], [[name, *delay_cells(each)] for name, each in delays.items()]
    )
    if beside_csv := delays.get("20 MB of `csv`"):
        yield Target("p99 of small steps beside a 20 MB CSV", p99(beside_csv), 50, "ms")


def _call_repeatedly(client: Client, exchange: Exchange, count: int) -> None:
    for _ in range(count):
        client.call(exchange)
