"""Memory while thousands of steps wait, and while a large file is saved."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

from bench.calls import Call, Exchange
from bench.contenders import Contender, stepguard
from bench.documents import MB
from bench.load import Client
from bench.programs import BenchError, comes_true
from bench.report import Finding, Target
from bench.rig import Rig
from bench.usage import peak_bytes, resident_bytes

_WAITING = 5000
_SAVED_BYTES = 500 * MB


def run(rig: Rig) -> Iterator[Finding]:
    if rig.settings.wants("waiting"):
        with stepguard(rig) as gateway:
            peak, failed = peak_bytes(gateway.pid, partial(hold_steps, rig, gateway, _WAITING))
        yield Target(f"Peak memory with {_WAITING:,} steps waiting on the API", peak / MB, 250, "MB")
        yield Target("Of those steps, failed", failed, 0, "steps")
    if rig.settings.wants("save_to"):
        with (
            stepguard(rig, rig.policy(files={"root": str(rig.folder())})) as gateway,
            closing(Client(gateway.port)) as client,
        ):
            client.call(gateway.exchange(Call(), rig.api))
            before = resident_bytes(gateway.pid)
            peak, _ = peak_bytes(gateway.pid, partial(client.call, _saving(rig, gateway)))
        yield Target("Memory added by `save_to` of 500 MB", (peak - before) / MB, 20, "MB")


def hold_steps(rig: Rig, gateway: Contender, count: int) -> int:
    """Lets the API answer only once it holds all the steps. Returns how many failed."""
    parameters = {"retry": {"max_attempts": 1}, "timeout_seconds": 60}
    exchange = gateway.exchange(Call(route="held", parameters=parameters), rig.api)
    with ExitStack() as stack:
        with socket.create_server(("127.0.0.1", rig.api.gate_port), backlog=count):
            clients = [stack.enter_context(closing(Client(gateway.port))) for _ in range(count)]
            for client in clients:
                client.send(exchange)
            all_held = comes_true(lambda: rig.api.unanswered() >= count, seconds=55)
        failed = sum(not _succeeds(client, exchange) for client in clients)
    if not all_held and not failed:
        raise BenchError("the steps never all waited at once")
    return failed


def _succeeds(client: Client, exchange: Exchange) -> bool:
    try:
        client.receive(exchange)
    except BenchError:
        return False
    return True


def _saving(rig: Rig, gateway: Contender) -> Exchange:
    size = (rig.api.files / rig.api.publish("binary", _SAVED_BYTES)).stat().st_size
    parameters = {"save_to": "export.bin", "timeout_seconds": 60}
    call = Call(kind="binary", size=_SAVED_BYTES, holds=f'"bytes":{size}', parameters=parameters)
    return gateway.exchange(call, rig.api)
