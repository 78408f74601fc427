"""What each proxy adds to the median call of a single client."""

import ssl
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

from bench.api import TOKEN
from bench.calls import Call, Exchange, as_proxied
from bench.contenders import ENVOY, STEPGUARD, all_contenders
from bench.latency import median_ms
from bench.load import Client
from bench.report import Finding, Table, Target
from bench.rig import Rig

_DIRECT = "None"


def run(rig: Rig) -> Iterator[Finding]:
    authorization = f"\r\nAuthorization: Bearer {TOKEN}\r\n".encode()
    direct = Exchange(as_proxied(Call(), rig.api).request.replace(b"\r\n", authorization, 1))
    with all_contenders(rig) as contenders, ExitStack() as stack:
        client = stack.enter_context(
            closing(Client(rig.api.port, ssl.create_default_context(cafile=rig.ca_file)))
        )
        calls = {_DIRECT: partial(client.call, direct)}
        for each in contenders:
            client = stack.enter_context(closing(Client(each.port)))
            calls[each.name] = partial(client.call, each.exchange(Call(), rig.api))
        times = {name: ms * 1000 for name, ms in median_ms(rig, calls).items()}
    added = {name: times[name] - times[_DIRECT] for name in times}
    yield Table(
        ["Proxy", "Median call, µs", "Added, µs"], [[name, times[name], added[name]] for name in times]
    )
    yield Target("Added latency at one client, against Envoy", added[STEPGUARD] / added[ENVOY], 1)
