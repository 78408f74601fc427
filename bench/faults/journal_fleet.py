"""Three gateways on one Valkey, an API that logs what reaches it, and the ways to hurt them."""

import itertools
import json
import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench.faults.journal_verdict import Arrival, Submission
from tests.support.api import CLOSE, Seen, reply
from tests.support.process import GatewayProcess, make_step, stepguard
from tests.support.valkey import Valkey
from tests.support.world import World

RATE = 100  # a second, on `other.test`

_PAST_THE_LEASE_SECONDS = 6
_PAST_A_STORE_CALL_SECONDS = 2.5


class Fleet:
    def __init__(self, world: World, store: Valkey, seed: int) -> None:
        self.world, self._store, self._seed = world, store, seed
        self.arrivals: list[Arrival] = []
        self._numbers = itertools.count()
        self._url = world.api.on("/pay", self._serve)
        rule = {"name": "paced", "action": "allow", "hosts": ["other.test"], "rate": {"per_second": RATE}}
        policy = world.policy(state={"url": store.url}, rules=[rule])
        self.gateways = [world.gateway(policy) for _ in range(3)]

    def submit(self, write: int, gateway: GatewayProcess) -> Submission:
        number, began = next(self._numbers), time.monotonic()
        # `baggage` does not make it another request, so it can tell the API which submission this is.
        step = make_step(
            self._url,
            operation_id=str(write),
            method="POST",
            body=[write],
            headers={"baggage": f"n={number}"},
        )
        try:
            status, answer = gateway.post(step)
        except (OSError, HTTPException):
            status, answer = None, {}
        return Submission(write, number, began, status, answer)

    def listed_as_unknown(self) -> set[int]:
        listing = stepguard("operations", "--json", "--policy", self.world.folder / "policy.yaml", check=True)
        return {int(json.loads(line)["operation_id"]) for line in listing.stdout.splitlines()}

    def faults(self) -> dict[str, Callable[[GatewayProcess], None]]:
        """Each is over when it returns."""
        return {
            "gateway killed": self._kill_gateway,
            "store killed": self._kill_store,
            "both killed": self._kill_both,
            "API unreachable": self._hide_api,
            "gateway drained": self._drain_gateway,
            "store frozen": self._freeze_store,
            "gateway frozen": self._freeze_gateway,
        }

    def _serve(self, seen: Seen) -> Any:
        (write,) = json.loads(seen.body)
        chance = random.Random(f"{self._seed} {write}")
        (status,) = chance.choices([200, 500, None], [94, 4, 2])
        self.arrivals.append(Arrival(write, int(seen.headers["baggage"][2:]), time.monotonic(), status))
        time.sleep(chance.uniform(0, 0.05))  # so that a kill finds writes under way
        return CLOSE if status is None else reply({"write": write}, status)

    def _kill_gateway(self, gateway: GatewayProcess) -> None:
        gateway.process.kill()
        gateway.process.wait()
        gateway.start()

    def _kill_store(self, _: GatewayProcess) -> None:
        self._store.kill()
        time.sleep(0.3)
        self._store.start()

    def _kill_both(self, gateway: GatewayProcess) -> None:
        """The gateway dies holding results that it has given out and could not store."""
        self._store.kill()
        time.sleep(0.1)
        self._kill_gateway(gateway)
        self._store.start()

    def _hide_api(self, _: GatewayProcess) -> None:
        api = self.world.api
        api.context, usual = self.world.other.context, api.context  # no handshake succeeds
        api.drop_connections()
        time.sleep(0.3)
        api.context = usual

    def _drain_gateway(self, gateway: GatewayProcess) -> None:
        gateway.stop()
        gateway.start()

    def _freeze_store(self, _: GatewayProcess) -> None:
        self._store.freeze()
        time.sleep(_PAST_A_STORE_CALL_SECONDS)
        self._store.thaw()

    def _freeze_gateway(self, gateway: GatewayProcess) -> None:
        gateway.process.send_signal(signal.SIGSTOP)
        time.sleep(_PAST_THE_LEASE_SECONDS)
        gateway.process.send_signal(signal.SIGCONT)


@contextmanager
def running_fleet(seed: int, **store_settings: str) -> Iterator[Fleet]:
    with (
        TemporaryDirectory() as folder,
        Valkey(Path(folder), **store_settings) as store,
        closing(World(Path(folder))) as world,
    ):
        yield Fleet(world, store, seed)
