"""Runs a step that has `paginate`, `poll` or `confirm`, and records each stage in the journal."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from stepguard.errors import Code, Delivery
from stepguard.steps.journalling import run_once, settle
from stepguard.steps.long.confirm import confirm_write
from stepguard.steps.long.follow_up import LongStep
from stepguard.steps.long.paginate import Pagination
from stepguard.steps.long.poll import Polling
from stepguard.steps.result import Result

type Perform = Callable[[], Awaitable[Result]]


async def run_long_step(step: LongStep, perform: Perform) -> Result:
    """Give the step's result. `perform` sends its request, if it neither polls nor paginates."""
    settings = step.loops.poll
    polling = None if settings is None else Polling(step, settings)
    result = await _start(step, polling, perform)
    if polling is not None and result.is_running:
        # The journal's entry is not held meanwhile: GETs do no harm, so any submission may make them.
        confirmed = result.confirmed
        waiting = polling.wait(*polling.next_poll(result))
        del result, perform  # thousands of steps may be waiting
        result = await _end_job(step, replace(await waiting, confirmed=confirmed))
    if result.error is not None:
        step.context.record.status = result.error.status
    return result


async def _start(step: LongStep, polling: Polling | None, perform: Perform) -> Result:
    """Carry out the step's own request at most once. Gives the step's result, or its running job."""
    loops = step.loops
    if polling is not None:
        perform = polling.start
    elif loops.paginate is not None:
        perform = Pagination(step, step.plan, loops.paginate).run
    result = await (run_once(step.context, step.plan, perform) if step.plan.is_journalled else perform())
    if result.delivery is Delivery.UNKNOWN and loops.confirm and loops.confirm_url:
        result = await confirm_write(step, loops.confirm, loops.confirm_url, polling, result)
        if result.confirmed:
            await _settle(step, result)
    elif result.is_running and result.replayed:
        step.context.record.replay_of = None
        await _settle(step, replace(result, replayed=False))  # so that the entry outlasts this submission
    return result


async def _end_job(step: LongStep, result: Result) -> Result:
    """Record a job that has ended. Otherwise say whether a further submission can go on polling it."""
    plan = step.plan
    error = result.error
    result = replace(result, delivery=Delivery.ANSWERED)
    if error is None or error.code is Code.ERROR_BODY:
        # A step may allow an error status, but a 429 or a 503 says nothing about the job.
        if (step.context.record.status or 0) < 400:
            await _settle(step, result)
    elif result.is_running:
        error.retryable = plan.ids.operation_id is not None
    else:
        error.message = f"The job was started, but it could not be followed to its end. {error.message}"
        error.retryable &= plan.is_journalled or plan.is_resubmittable
    return result


async def _settle(step: LongStep, result: Result) -> None:
    if step.plan.is_journalled:
        await settle(step.context, step.plan, result)
