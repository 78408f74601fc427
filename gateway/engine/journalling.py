"""A write with an `operation_id` is carried out once, however often it is submitted."""

from collections.abc import Awaitable, Callable
from math import inf

import msgspec
from msgspec import Struct

from gateway.engine.visit import Visit
from gateway.model.errors import Code, Delivery, StepError
from gateway.model.values import encode
from gateway.state.journal import Lost, Operation, Outcome, Replay
from gateway.step.plan import Plan
from gateway.step.result import Failure, Result
from gateway.telemetry.record import OK, elapsed_ms


class _StoredError(Struct):
    code: str


class _StoredResult(Struct):
    """The little that a replay reads of a result, which an earlier release may have stored."""

    request_id: str
    error: _StoredError | None = None


async def once(visit: Visit, plan: Plan, perform: Callable[[], Awaitable[bytes]]) -> bytes:
    record = visit.record
    operation = Operation(
        caller=visit.caller,
        operation_id=plan.step.operation_id or "",
        step_id=plan.step.identity,
        fingerprint=plan.fingerprint(),
        idempotent=plan.idempotent,
        request_id=record.request_id,
        method=plan.method,
        origin=str(plan.url.origin),
    )

    async def outcome() -> Outcome:
        visit.control.stop_watching()  # from here on, each attempt answers for its own interruption
        result = await perform()
        return Outcome(result=result, ok=record.outcome == OK, delivery=record.delivery or Delivery.UNKNOWN)

    try:
        with visit.control.until(inf):  # a repeat may be waiting for another pod when this one shuts down
            ended = await visit.gateway.state.journal.run(operation, outcome)
    except StepError as error:
        message = f"{error.message} Another submission of this {plan.method} may have been carried out."
        return _without_result(visit, plan, StepError(error.code, message), Delivery.UNKNOWN)
    if isinstance(ended, Lost):
        record.replay_of = ended.request_id if ended.delivery is Delivery.ANSWERED else None
        return _without_result(visit, plan, StepError(Code.OUTCOME_UNKNOWN, ended.message), ended.delivery)
    return _replayed(visit, ended.outcome) if isinstance(ended, Replay) else ended.result


def _replayed(visit: Visit, outcome: Outcome) -> bytes:
    record, first = visit.record, msgspec.json.decode(outcome.result, type=_StoredResult)
    record.replay_of, record.delivery = first.request_id, outcome.delivery
    record.outcome = first.error.code if first.error else OK
    return outcome.result[:-1] + b',"replayed":true}'


def _without_result(visit: Visit, plan: Plan, error: StepError, delivery: Delivery) -> bytes:
    visit.record.note_failure(error)
    visit.record.delivery = delivery
    failure = Failure(error.code, error.message, retryable=plan.idempotent and delivery is Delivery.UNKNOWN)
    duration = elapsed_ms(visit.started)
    return encode(Result(False, visit.record.request_id, delivery, 0, duration, error=failure))
