"""What all requests share, from the gateway's start to its shutdown."""

import asyncio
from collections.abc import Callable, Iterator
from functools import cached_property
from time import monotonic, time
from typing import TYPE_CHECKING

from msgspec import Struct

from stepguard import __version__
from stepguard.credentials.keyring import Keyring
from stepguard.errors import ProblemError
from stepguard.executors import FairThreads
from stepguard.http.client import Http1Transport
from stepguard.net.onward import warn_of_ignored_variables
from stepguard.runtime.budget import Budget
from stepguard.runtime.deadlines import Watchdog
from stepguard.runtime.snapshot import Reloader, Setup, Snapshot, load_snapshot
from stepguard.state.state import open_state
from stepguard.telemetry.audit import AuditLog
from stepguard.telemetry.metrics import Measurement
from stepguard.telemetry.recorder import Recorder
from stepguard.watched import WatchedFiles
from stepguard.workers.parser import BodyParser

if TYPE_CHECKING:
    from stepguard.connections.cache import Connections
    from stepguard.runtime.rule_limits import RuleLimits

_GRACE_SECONDS = 2  # for cancelled steps to answer
_DRAIN_POLL_SECONDS = 0.02
_KEPT_CONNECTION_SECONDS = 5  # a drain waits this long for a kept connection's next request
_CPU_THREADS = 2  # they share the interpreter with the loop, so each one more would slow it
_DISK_THREADS = 8


class LongSteps(Struct):
    """Counts the work of steps that poll, paginate or confirm."""

    running_polls: int = 0
    pages: int = 0
    confirmed_writes: int = 0


class Gateway:
    """Holds the snapshot in force, the pools, the state store and telemetry. Raises PolicyError."""

    def __init__(self, setup: Setup, audit: AuditLog) -> None:
        snapshot = load_snapshot(setup, WatchedFiles())
        warn_of_ignored_variables()
        self.audit = audit
        self._started_at = time()
        self._unknown_operations: int | None = None
        self.state = open_state(setup.policy_path, snapshot.policy)
        self.budget = Budget(snapshot.policy.file)
        self.watchdog = Watchdog()
        self.long_steps = LongSteps()
        self.transport = Http1Transport()
        self.cpu_threads = FairThreads(_CPU_THREADS, "cpu")
        self.disk_threads = FairThreads(_DISK_THREADS, "disk")
        capacity = self.budget.capacity
        self.body_parser = BodyParser(workers=capacity.workers, memory_bytes=capacity.worker_bytes)
        self.recorder = Recorder(audit, snapshot.policy.file, self._measurements)
        self.reloader = Reloader(setup, snapshot, self._install)
        self.other_expiries: dict[str, float] = {}  # certificates that a door holds itself
        self.connections: Connections | None = None  # until a policy has providers
        self._install(snapshot)

    @cached_property
    def rule_limits(self) -> "RuleLimits":
        """The rules' slots and circuits."""
        from stepguard.runtime.rule_limits import RuleLimits

        return RuleLimits()

    def check_ready(self) -> None:
        """Raise a 503 until the store, Vault and the cluster's keys have each worked once."""
        if waiting_for := self.state.waiting_for or self.snapshot.keyring.waiting_for:
            raise ProblemError(503, "starting", f"The gateway is waiting for {waiting_for}.")
        self.watchdog.check_accepting()
        self.audit.check_writable()

    async def metrics(self) -> bytes:
        """Give the metrics in Prometheus' text format."""
        self._unknown_operations = await self.state.count_unknown()
        return await self.recorder.exposition()

    async def drain(self, was_used_since: Callable[[float], bool]) -> None:
        """Wait for running requests and busy connections to end. Cancel what outlasts `drain_seconds`."""
        self.watchdog.drain()
        await _wait_while(
            lambda: self.budget.requests.used or was_used_since(monotonic() - _KEPT_CONNECTION_SECONDS),
            self.snapshot.policy.file.drain_seconds,
        )
        self.watchdog.stop_all()
        await _wait_while(lambda: self.budget.requests.used, _GRACE_SECONDS)

    async def close(self) -> None:
        """Store what is not yet stored, and close everything."""
        await self.snapshot.keyring.token_state.close()
        self.transport.pool.close()
        self.body_parser.close()
        await self.state.close()
        await self.recorder.close()

    def _install(self, snapshot: Snapshot) -> None:
        snapshot.keyring.start(self.state)
        self.snapshot = snapshot
        if self.connections is not None:
            self.connections.follow(snapshot.policy.providers, snapshot.keyring)
        elif snapshot.policy.providers:
            from stepguard.connections.cache import Connections

            self.connections = Connections(self.state, snapshot.policy.providers, snapshot.keyring)
        self.budget.follow(snapshot.policy.file, snapshot.tenant_callers())
        self.recorder.follow(snapshot.policy.file, snapshot.tenants)

    def _measurements(self) -> Iterator[Measurement]:
        snapshot = self.snapshot
        budget = self.budget
        certificates = snapshot.of_all_keyrings(Keyring.certificate_expiries)
        clients = {f"credential:{name}": at for name, at in certificates.items()}
        expiries = snapshot.certificates.expiries | clients | self.other_expiries
        yield Measurement("build_info", "The running version.", {__version__: 1}, "version")
        yield Measurement("start_timestamp_seconds", "When counting began.", self._started_at)
        yield Measurement("policy_info", "The policy in force.", {snapshot.policy.digest: 1}, "hash")
        yield Measurement("policy_reload_ok", "0 while the files on disk are refused.", self.reloader.is_ok)
        tenants = {name: name not in snapshot.tenant_faults for name in snapshot.loaded_tenants}
        yield Measurement("tenant_reload_ok", "0 while the tenant's file has a fault.", tenants, "tenant")
        readiness = snapshot.of_all_keyrings(Keyring.readiness)
        yield Measurement("credential_ready", "0 without a usable secret.", readiness, "credential")
        yield Measurement("certificate_expiry_timestamp_seconds", "When it expires.", expiries, "certificate")
        yield Measurement("in_flight", "Requests being handled.", budget.requests.used)
        yield Measurement("in_flight_limit", "limits.max_in_flight.", budget.requests.limit)
        yield Measurement("buffered_bytes", "Bytes of bodies held.", budget.buffered_bytes)
        yield Measurement("buffered_bytes_limit", "limits.max_buffered_bytes.", budget.bytes.limit)
        yield Measurement("running_polls", "Steps that are waiting for a job.", self.long_steps.running_polls)
        yield Measurement("pages_total", "Pages that paginate has read.", self.long_steps.pages)
        yield Measurement(
            "confirmed_writes_total", "Unknown writes that confirm found.", self.long_steps.confirmed_writes
        )
        yield Measurement("idle_connections", "Pooled connections.", self.transport.pool.idle_count)
        yield Measurement("audit_backlog_bytes", "Audit records not yet written.", self.audit.backlog_bytes)
        yield Measurement("audit_dropped_total", "Refusals lost to a blocked log.", self.audit.dropped)
        yield Measurement("state_reachable", "0 if the store failed when last used.", self.state.reachable)
        yield Measurement(
            "rate_local_fallback", "1 while each pod keeps rates.", self.state.rates.local_fallback
        )
        if "rule_limits" in vars(self):  # this runs in a thread, which must not create it
            yield from self.rule_limits.measurements()
        quotas = self.state.rates.quota_remaining()
        yield Measurement("quota_remaining", "Requests left of a rule's emptiest quota.", quotas, "rule")
        if self.connections is not None:
            yield from self.connections.measurements()
        if self._unknown_operations is not None:
            yield Measurement("unknown_operations", "Unknown writes in the store.", self._unknown_operations)
        if self.state.fullness is not None:
            yield Measurement("state_fullness", "How full the store is, from 0 to 1.", self.state.fullness)


async def _wait_while(condition: Callable[[], object], seconds: float) -> None:
    deadline = monotonic() + seconds
    while condition() and monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_DRAIN_POLL_SECONDS)
