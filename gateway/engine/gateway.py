"""What all requests share, and its life from start to drain."""

import asyncio
from collections.abc import Iterator
from functools import partial
from time import monotonic, time

from gateway import __version__
from gateway.credentials.errors import UnusableError
from gateway.credentials.sources.local import read_local
from gateway.credentials.tokens import finish_token_requests
from gateway.engine.budget import Budget
from gateway.engine.control import Watchdog
from gateway.engine.reloading import Reloader
from gateway.engine.snapshot import Setup, Snapshot, load_snapshot
from gateway.model.errors import Code, ProblemError
from gateway.outbound.pool import Pool
from gateway.policy.loading import refusal
from gateway.policy.secrets import SecretRef
from gateway.policy.watched import WatchedFiles
from gateway.state.state import State
from gateway.telemetry.audit import AuditLog
from gateway.telemetry.metrics import Reading
from gateway.telemetry.recorder import Recorder
from gateway.workers.reader import BodyReader

_LAST_WORDS_SECONDS = 2  # for interrupted steps to answer, and again for token requests to end
_DRAIN_POLL_SECONDS = 0.02


class Gateway:
    def __init__(self, setup: Setup, audit: AuditLog) -> None:
        """Raises PolicyError."""
        snapshot = load_snapshot(setup, WatchedFiles())
        self._audit = audit
        self._started_at = time()
        self.state = open_state(setup, snapshot)
        self.budget = Budget(snapshot.policy)
        self.watchdog = Watchdog()
        self.pool = Pool()
        self.reader = BodyReader()
        self.recorder = Recorder(audit, snapshot.policy.file, self._readings)
        self.reloader = Reloader(setup, snapshot, self._install)
        self.other_expiries: dict[str, float] = {}  # certificates that a door holds itself
        self._install(snapshot)

    def check_accepting(self) -> None:
        if self.watchdog.is_draining:
            raise ProblemError(503, Code.SHUTTING_DOWN, "The gateway is shutting down.")
        if self._audit.is_blocked:
            raise ProblemError(503, Code.OVERLOADED, "The audit log is not being read.")

    async def drain(self) -> None:
        self.watchdog.drain()
        await self._until_idle(self.snapshot.policy.file.drain_seconds)
        self.watchdog.stop_all()
        await self._until_idle(_LAST_WORDS_SECONDS)

    async def close(self) -> None:
        await finish_token_requests(_LAST_WORDS_SECONDS)
        self.pool.close()
        self.reader.close()
        await self.state.close()
        await self.recorder.close()

    async def _until_idle(self, seconds: float) -> None:
        deadline = monotonic() + seconds
        while self.budget.total.requests and monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    def _install(self, snapshot: Snapshot) -> None:
        snapshot.keyring.keep_in(self.state)
        self.snapshot = snapshot
        self.budget.follow(snapshot.policy)
        self.recorder.follow(snapshot.policy.file)

    def _readings(self) -> Iterator[Reading]:
        snapshot, budget = self.snapshot, self.budget
        clients = {f"credential:{name}": at for name, at in snapshot.keyring.certificate_expiries().items()}
        expiries = snapshot.certificates.expiries | clients | self.other_expiries
        yield Reading("build_info", "The running version.", {__version__: 1}, "version")
        yield Reading("start_timestamp_seconds", "When counting began.", self._started_at)
        yield Reading("policy_info", "The policy in force.", {snapshot.policy.digest: 1}, "hash")
        yield Reading("policy_reload_ok", "0 while the files on disk are refused.", self.reloader.is_ok)
        yield Reading(
            "credential_ready", "0 without a usable secret.", snapshot.keyring.readiness(), "credential"
        )
        yield Reading("certificate_expiry_timestamp_seconds", "When it expires.", expiries, "certificate")
        yield Reading("in_flight", "Requests being handled.", budget.total.requests)
        yield Reading("in_flight_limit", "limits.max_in_flight.", budget.limits.max_in_flight)
        yield Reading("buffered_bytes", "Bytes of bodies held.", budget.total.bytes)
        yield Reading("buffered_bytes_limit", "limits.max_buffered_bytes.", budget.limits.max_buffered_bytes)
        yield Reading("idle_connections", "Pooled connections to providers.", self.pool.idle_count)
        yield Reading("audit_backlog_bytes", "Audit records not yet written.", self._audit.backlog_bytes)
        yield Reading("audit_dropped_total", "Refusals lost to a blocked log.", self._audit.dropped)
        yield Reading("state_reachable", "0 if the store failed when last used.", self.state.reachable)
        yield Reading(
            "rate_local_fallback", "1 while rates are kept by each pod.", self.state.rates.local_fallback
        )


def open_state(setup: Setup, snapshot: Snapshot) -> State:
    spec = snapshot.policy.file.state

    def secret(field: str, ref: SecretRef | None) -> bytes | None:
        try:
            return None if ref is None else read_local(ref, WatchedFiles()).encode()
        except UnusableError as error:
            raise refusal(setup.policy_path, ("state", field), f"{error}.") from None

    secret("password", spec.password)  # one that is missing now stops start-up
    password = None if spec.password is None else partial(read_local, spec.password, WatchedFiles())
    return State(spec, snapshot.policy.folder, password, secret("key", spec.key))
