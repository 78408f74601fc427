"""Hands finished records to the audit log, the metrics and the traces."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol

from stepguard.policy.schema import ANONYMOUS, PolicyFile
from stepguard.telemetry.audit import AuditLog, AuditRecord
from stepguard.telemetry.metrics import DOORS, Measurement, Metrics

if TYPE_CHECKING:
    from stepguard.telemetry.traces import Tracer

_BATCH_SECONDS = 0.025  # in batches the work is cheaper, and comes after the responses have left
_FLUSH_SECONDS = 2


class Observer(Protocol):
    """Sees all that the gateway sends or refuses. `server.inspection.Inspector` describes the methods."""

    @property
    def send(self) -> Callable[..., Awaitable[Any]]: ...  # its types belong to a higher layer

    def on_record(self, record: AuditRecord) -> None: ...


class Recorder:
    """Collects finished records, and hands them on in batches."""

    def __init__(
        self, audit: AuditLog, policy: PolicyFile, readings: Callable[[], Iterable[Measurement]]
    ) -> None:
        self.observer: Observer | None = None
        self._audit = audit
        self._metrics = Metrics(readings)
        self._waiting: list[tuple[AuditRecord, str | None]] = []
        self._policy = policy
        self._tracer = _tracer_for(policy)

    def follow(self, policy: PolicyFile, tenants: Iterable[str] = ()) -> None:
        """Apply a new policy."""
        self._metrics.expect_callers([*policy.callers, *tenants] or [ANONYMOUS])
        if policy.metrics.push:
            self._metrics.name_process()
        if policy.traces != self._policy.traces:
            if self._tracer is not None:
                asyncio.get_running_loop().run_in_executor(None, self._tracer.close)
            self._tracer = _tracer_for(policy)
        self._policy = policy

    def add(self, record: AuditRecord, traceparent: str | None) -> None:
        """Take the record of a finished request."""
        if not self._waiting:
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self._hand_on)
        self._waiting.append((record, traceparent))

    async def exposition(self) -> bytes:
        """Give the metrics in Prometheus's text format."""
        self._hand_on()
        return await asyncio.to_thread(self._metrics.exposition)

    async def close(self) -> None:
        """Write, push and export all that is still waiting."""
        self._hand_on()
        self._audit.flush(_FLUSH_SECONDS)
        if (settings := self._policy.metrics.push) and (counts := self._metrics.final_counts()):
            from stepguard.telemetry.push import push_counts

            await asyncio.to_thread(push_counts, settings, self._metrics.name_process(), counts)
        if self._tracer is not None:
            await asyncio.to_thread(self._tracer.close)

    def _hand_on(self) -> None:
        batch = self._waiting
        self._waiting = []
        self._audit.write([record for record, _ in batch])
        self._metrics.count([record for record, _ in batch if record.door in DOORS])
        if self._tracer is not None:
            for record, traceparent in batch:
                if record.door in DOORS:
                    self._tracer.trace(record, traceparent)
        if self.observer is not None:
            for record, _ in batch:
                self.observer.on_record(record)


def _tracer_for(policy: PolicyFile) -> "Tracer | None":
    if policy.traces is None:
        return None
    from stepguard.telemetry.traces import Tracer

    return Tracer(policy.traces)
