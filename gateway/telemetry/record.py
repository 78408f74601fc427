"""The one record of a request. It never holds a body, a header's value, a query's values or a secret."""

import re
from datetime import UTC, datetime
from functools import lru_cache
from random import getrandbits
from time import monotonic, time_ns

from msgspec import Struct

from gateway.model.errors import Delivery, InvalidStepError, ProblemError, StepError

OK, INVALID = "ok", "invalid"

_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_PAIRS = [high + low for high in _CROCKFORD for low in _CROCKFORD]
_PROVIDER_ID_HEADERS = frozenset(
    {"request-id", "x-request-id", "x-amzn-requestid", "x-amz-request-id", "x-github-request-id"}
    | {"x-ms-request-id", "x-slack-req-id", "x-sfdc-request-id", "twilio-request-id", "paypal-debug-id"}
)
_LONGEST_PROVIDER_ID = 128
_MOST_FAULTS_NAMED = 10

# What stands in a query with no value after it may be a token, and its `=` only base64's padding.
names_with_values = re.compile(r"(?<![^&])([^&=]*+)=++[^&]").findall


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

    def note_provider_id(self, redacted_headers: dict[str, str]) -> None:
        if names := _PROVIDER_ID_HEADERS.intersection(redacted_headers):
            self.provider_request_id = redacted_headers[min(names)][:_LONGEST_PROVIDER_ID]


class Record(Struct, omit_defaults=True, gc=False):
    time: datetime
    request_id: str
    door: str
    policy: str
    outcome: str = ""
    caller: str | None = None
    run_id: str | None = None
    step_id: str | None = None
    operation_id: str | None = None
    profile: str | None = None
    method: str | None = None
    origin: str | None = None
    path: str | None = None
    query_names: list[str] | None = None
    credential: str | None = None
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
    hops: list[Hop] | None = None
    request_bytes: int | None = None
    response_bytes: int | None = None
    duration_ms: float | None = None

    def note_failure(self, error: StepError) -> None:
        self.outcome, self.cause = error.code, error.cause

    def note_problem(self, error: ProblemError) -> None:
        self.problem_status, self.delivery, self.cause = error.status, Delivery.NOT_SENT, error.detail
        self.outcome = INVALID if error.status < 500 else error.code
        if isinstance(error, InvalidStepError):
            self.cause = ", ".join(f"{f.field}: {f.code}" for f in error.faults[:_MOST_FAULTS_NAMED])


def new_record(door: str, policy: str) -> Record:
    """Its id is a ULID, so ids sort by time. The random part uses only the digits of hexadecimal."""
    moment, id_start = _moment(time_ns() // 1_000_000)
    return Record(moment, id_start + getrandbits(64).to_bytes(8).hex().upper(), door, policy)


def new_request_id() -> str:
    return new_record("", "").request_id


def elapsed_ms(since: float) -> float:
    return (monotonic() - since) * 1e5 // 1 / 100  # round() costs several times as much


@lru_cache(maxsize=1)
def _moment(milliseconds: int) -> tuple[datetime, str]:
    id_start = "".join([_PAIRS[milliseconds >> shift & 1023] for shift in (40, 30, 20, 10, 0)])
    return datetime.fromtimestamp(milliseconds / 1000, UTC), id_start
