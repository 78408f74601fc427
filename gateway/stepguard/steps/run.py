"""Runs a step: plan it, enter a write in the journal, make the attempts, and build the result."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from stepguard.errors import Delivery, InvalidStepError, ProblemError, StepError
from stepguard.runtime.context import RequestContext
from stepguard.steps.attempts import send_with_retries
from stepguard.steps.decode import HEAVY_COST, planning_cost, split_body
from stepguard.steps.files import Download
from stepguard.steps.flows import Validity, validate_flow
from stepguard.steps.journalling import earlier_submission, run_once
from stepguard.steps.offload import MAX_THREAD_BYTES, run_in_worker
from stepguard.steps.plan import Plan, StepIds
from stepguard.steps.planner import try_to_plan
from stepguard.steps.report import failed_result, make_result
from stepguard.steps.result import Result
from stepguard.steps.upload import read_upload
from stepguard.telemetry.audit import OK, elapsed_ms


async def plan_step(context: RequestContext, data: bytes) -> Plan:
    """Check a step's JSON and make its plan. Raises ProblemError."""
    record = context.record
    ids, plan = await _plan(context, data)
    if isinstance(plan, ProblemError) and await context.credentials.load_missing():
        ids, plan = await _plan(context, data)
    if ids is not None:
        record.run_id = ids.run_id
        record.step_id = ids.label
        record.operation_id = ids.operation_id
    if isinstance(plan, ProblemError):
        raise plan
    record.profile = plan.profile.name
    record.write = plan.is_write or plan.is_journalled
    record.request_bytes = len(plan.body.data) if plan.body else 0
    context.set_target(plan.method, plan.url, plan.credential_id)
    context.reservation.resize(len(data) + record.request_bytes)
    context.reservation.bind(plan.url.origin)
    # Steps that came together are all planned before any is sent. That keeps the CPU's caches warm.
    await asyncio.sleep(0)
    return plan


async def validate(context: RequestContext, data: bytes) -> Validity:
    """Check a step or a flow without running it. Raises ProblemError."""
    try:
        return await _validate(context, data)
    except InvalidStepError:
        if not await context.credentials.load_missing():
            raise
    return await _validate(context, data)


async def _validate(context: RequestContext, data: bytes) -> Validity:
    if len(data) > MAX_THREAD_BYTES:
        return await run_in_worker(context, validate_flow, data)
    with context.before_sending():
        await context.reserve(planning_cost(data))
        return await context.run_in_thread(
            validate_flow, data, context.snapshot.policy, context.caller, context.credentials.spec
        )


async def run_step(
    context: RequestContext, plan: Plan, on_progress: Callable[[str], None] | None = None
) -> Result:
    """Carry out a plan. A ProblemError means that nothing was sent. A long step reports to `on_progress`."""
    download = None
    try:
        try:
            if plan.attachment is not None:
                plan = replace(plan, body=await read_upload(context, plan))
            if plan.save_to is not None:
                download = await context.run_on_disk(Download, context, plan.save_to)
        except StepError as error:
            earlier = await earlier_submission(context, plan, error) if plan.is_journalled else None
            result = earlier or failed_result(context, plan, error)
        else:
            result = await _carry_out(context, plan, download, on_progress)
    except Exception as error:
        if isinstance(error, ProblemError) and not context.delivery.was_sent:
            raise
        result = failed_result(context, plan, context.internal_error())
        if plan.is_journalled:  # the journal has not answered, so nothing is known of earlier submissions
            result = replace(result, delivery=Delivery.UNKNOWN)
    finally:
        if download is not None:
            download.close()
    record = context.record
    record.outcome = OK if result.error is None else result.error.code
    record.delivery = result.delivery
    if plan.loops is None and not plan.is_journalled:  # otherwise the result may be older than this moment
        record.duration_ms = result.duration_ms
    else:
        record.duration_ms = elapsed_ms(context.started)
    return result


def _carry_out(
    context: RequestContext, plan: Plan, download: Download | None, on_progress: Callable[[str], None] | None
) -> Awaitable[Result]:
    if plan.loops is not None:
        from stepguard.steps.long.follow_up import LongStep
        from stepguard.steps.long.long_step import run_long_step

        step = LongStep(context, plan, download, on_progress or (lambda _: None))
        return run_long_step(step, partial(_perform, context, plan, download))
    if plan.is_journalled:
        return run_once(context, plan, partial(_perform, context, plan, download))
    return _perform(context, plan, download)


async def _perform(context: RequestContext, plan: Plan, download: Download | None) -> Result:
    """Send the step and read its response. Never raises, so that the journal learns the true delivery."""
    try:
        attempt = await send_with_retries(context, plan, download)
        # Sending a write set this. Now only the journal needs the result of a caller that has left.
        context.scope.must_finish = plan.is_journalled
        return await make_result(context, plan, attempt, download)
    except StepError as error:
        return failed_result(context, plan, error)
    except Exception:
        return failed_result(context, plan, context.internal_error())


async def _plan(context: RequestContext, data: bytes) -> tuple[StepIds | None, Plan | ProblemError]:
    """Plan on the loop if that is sure to be quick, and otherwise in a thread or a worker."""
    if len(data) > MAX_THREAD_BYTES:
        return await run_in_worker(context, try_to_plan, data)
    policy = context.snapshot.policy
    find = context.credentials.spec
    rest, body = split_body(data)
    cost = planning_cost(rest, body)
    if cost <= HEAVY_COST:
        return try_to_plan(rest, policy, context.caller, find, body)
    with context.before_sending():
        await context.reserve(cost)
        return await context.run_in_thread(try_to_plan, rest, policy, context.caller, find, body)
