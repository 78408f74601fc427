"""What one request holds from its arrival at a door to its audit record."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct

from stepguard.credentials.credential import Credential, unavailable
from stepguard.credentials.spec import CredentialSpec
from stepguard.errors import Code, Delivery, InvalidStepError, ProblemError, StepError
from stepguard.policy.schema import ANONYMOUS
from stepguard.runtime.deadlines import CancelScope
from stepguard.runtime.gateway import Gateway
from stepguard.runtime.snapshot import Snapshot
from stepguard.telemetry.audit import AuditRecord, elapsed_ms, names_with_values, new_record
from stepguard.url import Origin, Url

if TYPE_CHECKING:
    from stepguard.connections.cache import Connection

log = logging.getLogger(__name__)

MAX_CONNECTIONS_PER_REQUEST = 256
_DECLINING_STATUSES = frozenset({401, 403, 408, 429})


class RequestContext:
    """One request's caller, snapshot, deadline, reservation and audit record.

    A door calls `identify`, `admit`, and at the end `audit` and `release`.
    """

    def __init__(self, gateway: Gateway, door: str, traceparent: str | None = None) -> None:
        self.gateway = gateway
        self.snapshot = gateway.snapshot
        self.started = monotonic()
        self.record = new_record(door, self.snapshot.policy.digest)
        self.scope = CancelScope(gateway.watchdog)
        self.delivery = DeliveryLog()
        self.caller = ANONYMOUS
        self.credentials = CredentialLookup(gateway, self.snapshot, ANONYMOUS)
        self.reservation = gateway.budget.unlimited  # until `admit`
        self._traceparent = traceparent

    def for_same_caller(self, door: str) -> "RequestContext":
        """Make a context for work that may outlive this request."""
        other = RequestContext(self.gateway, door, self._traceparent)
        other.snapshot = self.snapshot
        other.caller = self.caller
        other.credentials = CredentialLookup(self.gateway, self.snapshot, self.caller)
        return other

    @property
    def needs_token(self) -> bool:
        return self.snapshot.policy.needs_token

    async def identify(self, token: str | None) -> None:
        """Find the caller by its token, or raise a 401."""
        if not token:
            raise ProblemError(401, "unknown_caller", "This gateway needs a caller's bearer token.")
        self.act_as(await self.gateway.snapshot.identify(token))

    def act_as(self, caller: str) -> None:
        """Set the caller, and take its view of the latest policy."""
        self.caller = caller
        self.snapshot = self.gateway.snapshot.for_caller(caller)
        self.record.policy = self.snapshot.policy.digest
        self.credentials = CredentialLookup(self.gateway, self.snapshot, caller)

    def admit(self, connection_opened: float = inf) -> None:
        """Take the request on, or raise a 503."""
        self.record.caller = self.caller
        gateway = self.gateway
        gateway.watchdog.check_accepting(connection_opened)
        gateway.audit.check_writable()
        self.reservation = gateway.budget.admit(self.caller)

    def set_target(self, method: str, url: Url, credential_id: str | None) -> None:
        """Record what the request asks for. A path is logged only with the credential redacted from it."""
        record = self.record
        record.method = method
        record.origin = url.origin.text
        record.credential = credential_id
        if credential_id is not None:
            record.provider = self.credentials.provider(credential_id)
        if url.query:
            record.query_names = names_with_values(url.query)
        if self.snapshot.policy.file.audit.paths:
            record.path = url.path
            if credential_id is not None:
                with suppress(StepError):
                    record.path = self.credentials.credential(credential_id).redactor.redact_text(url.path)

    def reserve(self, size: int) -> Awaitable[None]:
        """Wait until the budget has `size` bytes, and count them until the request ends."""
        return self.reservation.reserve(size)

    def unreserve(self, size: int) -> None:
        """Return reserved bytes that are no longer held."""
        self.reservation.unreserve(size)

    async def run_in_thread[*A, T](self, work: Callable[[*A], T], *arguments: *A) -> T:
        """Run CPU work in the caller's turn."""
        return await self.gateway.cpu_threads.run(self.caller, work, *arguments)

    @contextmanager
    def before_sending(self) -> Iterator[None]:
        """Make a block cancellable, and turn its failure into a problem."""
        try:
            with self.scope.until():
                yield
        except StepError as error:
            status = 413 if error.code is Code.RESPONSE_NOT_PARSED else 503  # the first: a worker's limits
            raise ProblemError(status, "too_large" if status == 413 else error.code, error.message) from None

    async def run_on_disk[*A, T](self, work: Callable[[*A], T], *arguments: *A) -> T:
        """Run work on files in the caller's turn."""
        return await self.gateway.disk_threads.run(self.caller, work, *arguments)

    def internal_error(self) -> StepError:
        """Log the unexpected exception that is being handled, and give what the caller may be told."""
        log.exception("Request %s met a bug.", self.record.request_id)
        return StepError(Code.INTERNAL_ERROR, "The gateway met a bug. Its log has the details.")

    def as_problem(self, error: Exception) -> ProblemError:
        """Record why the request is turned away. Call it while handling `error`, which may be a bug."""
        if not isinstance(error, ProblemError):
            fate = "The step may have been carried out." if self.delivery.was_sent else "Nothing was sent."
            error = ProblemError(500, Code.INTERNAL_ERROR, f"{self.internal_error()} {fate}")
        self.record.note_problem(error)
        self.credentials.explain_refusal(error, self.record)
        error.__traceback__ = error.__context__ = None  # its frames hold it, and the request, in a cycle
        return error

    def audit(self) -> None:
        """Hand the record to the audit log, metrics and traces. Call it once for each request."""
        if self.record.duration_ms is None:
            self.record.duration_ms = elapsed_ms(self.started)
        self.gateway.recorder.add(self.record, self._traceparent)

    def release(self) -> None:
        """Return the request's part of the budget."""
        unlimited = self.gateway.budget.unlimited
        if self.reservation is not unlimited:
            self.reservation.release()
            self.reservation = unlimited


class CredentialLookup(Struct, eq=False, gc=False):
    """One request's view of its caller's credentials.

    Planning cannot wait for the store. So `spec` finds only what is in memory, and notes what is not.
    If `load_missing` then finds any of that, plan again.
    """

    _gateway: Gateway
    _snapshot: Snapshot
    _caller: str
    _connections: "dict[str, Connection | None]" = {}  # those asked for; None if not in memory
    _refused: tuple[str, Origin | None] | None = None  # the latest that `spec` did not give

    def spec(self, name: str, origin: Origin | None) -> CredentialSpec | None:
        """Give the spec if the caller may use `name` at `origin` (None: not known). Safe in any thread."""
        policy = self._snapshot.policy
        connections = self._gateway.connections
        if connections is None or policy.credential_for(name, self._caller, None) is not None:
            spec = policy.credential_for(name, self._caller, origin)
        else:
            found = self._connections.get(name) or connections.cached(self._caller, name)
            self._connections[name] = found
            spec = found.spec if found and (origin is None or found.covers(origin)) else None
        if spec is None:
            self._refused = (name, origin)
        return spec

    def explain_refusal(self, error: ProblemError, record: AuditRecord) -> None:
        """Add the cause of an `unknown_credential` to the audit record. The caller must not learn it."""
        faults = error.faults if isinstance(error, InvalidStepError) else [error]
        if self._refused is None or all(each.code != "unknown_credential" for each in faults):
            return
        name, origin = self._refused
        if self.spec(name, None) is not None:
            cause = f"{name} is not issued for {origin}"
        elif name in self._snapshot.policy.file.credentials:
            cause = f"{name} is not among this caller's credentials"
        else:
            cause = "no credential has that name"  # not logged: it may be a secret, pasted by mistake
        record.cause = f"{record.cause if isinstance(error, InvalidStepError) else error.code} ({cause})"

    async def load_missing(self) -> bool:
        """Read the connections that `spec` lacked, and say whether any exists. Raises ProblemError."""
        connections = self._gateway.connections
        missing = [name for name, found in self._connections.items() if found is None]
        if connections is None or not missing:
            return False
        if len(self._connections) > MAX_CONNECTIONS_PER_REQUEST:
            detail = f"A flow may name {MAX_CONNECTIONS_PER_REQUEST} connections at most. Check it in parts."
            raise ProblemError(413, "too_large", detail)
        from stepguard.connections.records import store_problems

        with store_problems():
            for name in missing:
                self._connections[name] = await connections.get(self._caller, name)
        return any(self._connections[name] for name in missing)

    async def find(self, name: str, origin: Origin) -> CredentialSpec | None:
        """Do as `spec` does, but read the store if that is needed. Raises ProblemError."""
        return self.spec(name, origin) or (self.spec(name, origin) if await self.load_missing() else None)

    def provider(self, name: str) -> str | None:
        """Give the provider of a connection whose spec was found, or None for a credential of the policy."""
        found = self._connections.get(name)
        return found.provider if found else None

    def credential(self, name: str) -> Credential:
        """Give the credential whose spec was found. Raises StepError if it cannot be used."""
        found = self._connections.get(name)
        return found.usable_credential() if found else self._snapshot.keyring.credential(name)

    async def check_not_revoked(self, name: str, origin: Origin) -> None:
        """Raise StepError if the credential has been withdrawn since the request began."""
        if (used := self._connections.get(name)) and self._gateway.connections:
            await self._gateway.connections.check_current(self._caller, name, used, origin)
            return
        latest = self._gateway.snapshot.for_caller(self._caller)
        if latest.policy.credential_for(name, self._caller, origin) is None:
            raise unavailable("the policy no longer gives this credential to this step")
        latest.keyring.credential(name)


class DeliveryLog:
    """What became of everything that was sent for one request: its attempts and their redirects."""

    def __init__(self) -> None:
        self.first_sent: float | None = None
        self._is_waiting = False
        self._unanswered_writes = 0
        self._not_declined = 0

    def sending(self, is_write: bool) -> None:
        """Note a request before its first byte leaves."""
        if self.first_sent is None:
            self.first_sent = monotonic()
        self._is_waiting = True
        self._unanswered_writes += is_write
        self._not_declined += 1

    def answered(self, is_write: bool, status: int) -> None:
        """Note the final status of the request that was sent last."""
        self._is_waiting = False
        self._not_declined -= status in _DECLINING_STATUSES
        if is_write:
            # Only success settles an earlier, unanswered try: a 503 or 409 says nothing of its fate.
            self._unanswered_writes = 0 if 200 <= status < 300 else self._unanswered_writes - 1

    @property
    def was_sent(self) -> bool:
        return self.first_sent is not None

    @property
    def was_declined(self) -> bool:
        """Whether the provider declined every request that was sent. After a redirect it has not."""
        return self.first_sent is not None and not self._not_declined

    @property
    def state(self) -> Delivery:
        if self.first_sent is None:
            return Delivery.NOT_SENT
        return Delivery.UNKNOWN if self._is_waiting or self._unanswered_writes else Delivery.ANSWERED
