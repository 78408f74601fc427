"""The audit log: the one record of each request, and the thread that writes it as JSON Lines.

A record never holds a body, a header's value, a query's values or a secret.
"""

import logging
import os
import re
import select
import threading
import time
from datetime import UTC, datetime
from functools import lru_cache
from queue import SimpleQueue
from random import getrandbits
from time import monotonic, time_ns

import msgspec
from msgspec import Struct

from stepguard.errors import Code, Delivery, InvalidStepError, ProblemError, StepError

OK = "ok"
INVALID = "invalid"

_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_PAIRS = [high + low for high in _CROCKFORD for low in _CROCKFORD]
_PROVIDER_ID_HEADERS = frozenset(
    {"request-id", "x-request-id", "x-amzn-requestid", "x-amz-request-id", "x-github-request-id"}
    | {"x-ms-request-id", "x-slack-req-id", "x-sfdc-request-id", "twilio-request-id", "paypal-debug-id"}
)
_MAX_PROVIDER_ID = 128
_MAX_FAULTS_NAMED = 10

# What stands in a query with no value after it may be a token, and its `=` only base64's padding.
names_with_values = re.compile(r"(?<![^&])([^&=]*+)=++[^&]++").findall


class Hop(Struct, omit_defaults=True, gc=False):
    """One request to one server, or the refusal of it."""

    attempt: int
    method: str
    origin: str
    start_ms: float
    duration_ms: float = 0
    rule: str | None = None
    address: str | None = None
    credential: str | None = None  # only on hops that carried it
    status: int | None = None
    error: str | None = None
    cause: str | None = None
    provider_request_id: str | None = None

    def end(self, request_started: float) -> None:
        """Record that the hop has ended."""
        self.duration_ms = (elapsed_ms(request_started) - self.start_ms) * 100 // 1 / 100

    def note_provider_id(self, redacted_headers: dict[str, str]) -> None:
        """Record the provider's own id for the request, if it gave one."""
        if names := _PROVIDER_ID_HEADERS.intersection(redacted_headers):
            self.provider_request_id = redacted_headers[min(names)][:_MAX_PROVIDER_ID]


class AuditRecord(Struct, omit_defaults=True, gc=False):
    """One line of the audit log."""

    time: datetime
    request_id: str
    door: str
    policy: str
    outcome: str = ""
    caller: str | None = None
    client_address: str | None = None  # only if the caller was not accepted
    run_id: str | None = None
    step_id: str | None = None
    operation_id: str | None = None
    profile: str | None = None
    method: str | None = None
    origin: str | None = None
    path: str | None = None
    query_names: list[str] | None = None
    credential: str | None = None
    provider: str | None = None  # if `credential` is a connection
    managed_caller: str | None = None
    action: str | None = None  # of a management call
    token_failure: str | None = None
    rule: str | None = None
    observed_denial: str | None = None
    status: int | None = None
    problem_status: int | None = None
    cause: str | None = None
    delivery: Delivery | None = None
    write: bool = False
    replay_of: str | None = None
    redacted: bool = False
    attempts: int | None = None
    hops: list[Hop] = []
    request_bytes: int | None = None
    response_bytes: int | None = None
    duration_ms: float | None = None

    def note_hop_failure(self, error: StepError, request_started: float) -> None:
        """Record that the latest hop ended with `error`."""
        if self.hops:
            self.hops[-1].error = error.code
            self.hops[-1].cause = error.cause
            self.hops[-1].end(request_started)

    def note_problem(self, error: ProblemError) -> None:
        """Record that the request was turned away."""
        self.problem_status = error.status
        self.delivery = Delivery.NOT_SENT
        self.cause = error.detail
        self.outcome = INVALID if error.status < 500 else error.code
        if isinstance(error, InvalidStepError):
            self.cause = ", ".join(f"{f.field}: {f.code}" for f in error.faults[:_MAX_FAULTS_NAMED])


def new_record(door: str, policy: str) -> AuditRecord:
    """Start a record. Its id is a ULID, so ids sort by time. The random part is hexadecimal."""
    moment, id_start = _moment(time_ns() // 1_000_000)
    return AuditRecord(moment, id_start + getrandbits(64).to_bytes(8).hex().upper(), door, policy)


def new_request_id() -> str:
    return new_record("", "").request_id


def elapsed_ms(since: float) -> float:
    return (monotonic() - since) * 1e5 // 1 / 100  # round() costs several times as much


@lru_cache(maxsize=1)
def _moment(milliseconds: int) -> tuple[datetime, str]:
    id_start = "".join([_PAIRS[milliseconds >> shift & 1023] for shift in (40, 30, 20, 10, 0)])
    return datetime.fromtimestamp(milliseconds / 1000, UTC), id_start


log = logging.getLogger(__name__)

_POLL_SECONDS = 0.005
_BACKLOG_BYTES = 16 * 2**20
_RETRY_SECONDS = 1

_encode_lines = msgspec.json.Encoder().encode_lines


class AuditLog:
    """Writes records to a file descriptor, in a thread."""

    def __init__(self, fd: int) -> None:
        self.dropped = 0
        self._fd = fd
        self._batches: SimpleQueue[bytes] = SimpleQueue()
        # Each total has one writing thread, so neither needs a lock.
        self._queued_bytes = 0
        self._written_bytes = 0
        self._failing = False
        threading.Thread(target=self._write_forever, name="audit", daemon=True).start()

    @property
    def backlog_bytes(self) -> int:
        return self._queued_bytes - self._written_bytes

    def check_writable(self) -> None:
        """Raise a 503 while records cannot be written. Nothing may be sent unrecorded."""
        if self._failing or self._queued_bytes - self._written_bytes > _BACKLOG_BYTES:
            raise ProblemError(503, Code.OVERLOADED, "The audit log is not being read. Retry later.")

    def write(self, records: list[AuditRecord]) -> None:
        if self.backlog_bytes > _BACKLOG_BYTES:
            kept = [record for record in records if not record.problem_status]
            self.dropped += len(records) - len(kept)  # those were turned away, and so sent nothing
            records = kept
        if lines := _encode_lines(records):
            self._queued_bytes += len(lines)
            self._batches.put(lines)

    def flush(self, seconds: float) -> None:
        """Block until all is written, or for `seconds`."""
        deadline = time.monotonic() + seconds
        while self.backlog_bytes and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _write_forever(self) -> None:
        while True:
            self._write_all(memoryview(self._batches.get()))

    def _write_all(self, data: memoryview) -> None:
        while data:
            try:
                written = os.write(self._fd, data)
            except BlockingIOError:
                select.select([], [self._fd], [])
            except OSError as error:
                if not self._failing:
                    log.error(
                        "The audit log cannot be written (%s). Steps get 503 until it can.", error.strerror
                    )
                self._failing = True
                time.sleep(_RETRY_SECONDS)
            else:
                self._failing = False
                self._written_bytes += written
                data = data[written:]
