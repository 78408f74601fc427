"""Carries out a write with an `operation_id` once, however often it is submitted.

Its result speaks for the operation, and not only for the submission that gets it.
"""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from stepguard.errors import Code, Delivery, StepError
from stepguard.json_values import encode
from stepguard.runtime.context import RequestContext
from stepguard.state.journal import MissingResult, Operation, Outcome, Replay
from stepguard.steps.plan import Plan
from stepguard.steps.result import Failure, Result, decode_result
from stepguard.telemetry.audit import elapsed_ms


async def run_once(context: RequestContext, plan: Plan, perform: Callable[[], Awaitable[Result]]) -> Result:
    """Call `perform` if the journal allows it. Otherwise give what the journal knows of the operation."""
    record = context.record
    operation = _operation(context, plan)
    performed: list[Result] = []

    async def perform_for_journal() -> Outcome:
        context.scope.leave()  # from here on, each attempt answers for its own cancellation
        performed.append(result := await perform())
        return replace(_outcome(context, result), declined=context.delivery.was_declined)

    try:
        with context.scope.until():  # a repeat may be waiting for another pod when this one shuts down
            ended = await context.gateway.state.journal.run(operation, perform_for_journal, context)
    except StepError as stop:
        message = f"{stop.message} Another submission of this {plan.method} may have been carried out."
        return _without_result(context, StepError(stop.code, message), Delivery.UNKNOWN, plan.is_repeatable)
    if isinstance(ended, MissingResult):
        record.replay_of = ended.request_id if ended.delivery is Delivery.ANSWERED else None
        error = StepError(Code.OUTCOME_UNKNOWN, ended.message, status=ended.status)
        return _without_result(context, error, ended.delivery, ended.may_resend)
    if isinstance(ended, Replay):
        return _replayed(context, ended)
    return replace(performed[0], delivery=ended.delivery)


async def settle(context: RequestContext, plan: Plan, result: Result) -> None:
    """Store what has been learned since `run_once` gave an unknown write or a running job."""
    await context.gateway.state.journal.settle(_operation(context, plan), _outcome(context, result), context)


async def earlier_submission(context: RequestContext, plan: Plan, error: StepError) -> Result | None:
    """Give the result for a repeat that cannot read its file, if an earlier submission was sent.

    The file is often gone by then, just because the first submission uploaded it.
    """
    journal = context.gateway.state.journal
    earlier = await journal.sent_before(context.caller, plan.ids.operation_id or "", plan.ids.identity)
    if earlier is None:
        return None
    context.record.replay_of = earlier.request_id
    error = StepError(error.code, f"{error.message} {earlier.message}", status=earlier.status)
    return _without_result(context, error, earlier.delivery, retryable=False)


def _operation(context: RequestContext, plan: Plan) -> Operation:
    record = context.record
    sent_headers = dict(plan.request(context.caller, record.request_id).headers)
    return Operation(
        caller=context.caller,
        operation_id=plan.ids.operation_id or "",
        step_id=plan.ids.identity,
        fingerprint=plan.fingerprint(),
        idempotent=plan.is_repeatable,
        request_id=record.request_id,
        method=plan.method,
        origin=str(plan.url.origin),
        path=record.path,
        idempotency_key=sent_headers[plan.key_headers[0]] if plan.key_headers else None,
    )


def _outcome(context: RequestContext, result: Result) -> Outcome:
    return Outcome(
        result=encode(result),
        ok=result.ok,
        delivery=result.delivery,
        status=context.record.status,
        running=result.is_running,
    )


def _replayed(context: RequestContext, replay: Replay) -> Result:
    result = replace(decode_result(replay.outcome.result), delivery=replay.outcome.delivery, replayed=True)
    context.record.replay_of = result.request_id
    context.record.status = replay.outcome.status
    if result.error is None or replay.may_resend:
        return result
    return replace(result, error=replace(result.error, retryable=False))


def _without_result(context: RequestContext, error: StepError, delivery: Delivery, retryable: bool) -> Result:
    context.record.status = error.status
    failure = Failure(error.code, error.message, retryable, error.status)
    return Result(False, context.record.request_id, delivery, 0, elapsed_ms(context.started), error=failure)
