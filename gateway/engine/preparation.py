"""What a step needs before its first attempt: a plan, and the file that it uploads."""

import asyncio

from gateway.engine.visit import Visit
from gateway.engine.volume import Location, read_file
from gateway.model.errors import Code, StepError
from gateway.step.decoding import utf8_document
from gateway.step.plan import Plan
from gateway.step.planning import Planner

HEAVY_BYTES = 64 * 2**10  # above this, checking a document is done in a thread, so that other steps go on
_HEAVY_TEMPLATED_BYTES = 8 * 2**10  # templates can grow to the square of their size


async def plan_step(visit: Visit, data: bytes) -> Plan:
    record, policy = visit.record, visit.snapshot.policy
    planner = Planner(policy, visit.caller)
    try:
        if len(data) > _HEAVY_TEMPLATED_BYTES and (len(data) > HEAVY_BYTES or b"{{" in data):
            plan = await asyncio.to_thread(lambda: planner.plan(utf8_document(data)))
        else:
            plan = planner.plan(utf8_document(data))
    finally:
        if (step := planner.step) is not None:
            record.run_id, record.step_id, record.operation_id = step.run_id, step.label, step.operation_id
    record.profile, record.credential, record.write = plan.profile.name, plan.credential_id, plan.is_write
    record.request_bytes = len(plan.body.data) if plan.body else 0
    visit.note_request(plan.method, plan.url)
    if visit.hold is not None and record.request_bytes > len(data):  # templates made it grow
        visit.hold.take(record.request_bytes - len(data))
    return plan


async def attach_file(visit: Visit, plan: Plan) -> None:
    attachment, hold = plan.attachment, visit.hold
    assert attachment is not None
    assert hold is not None

    def locate() -> tuple[Location, int]:
        location = Location(visit.snapshot.policy, visit.caller, attachment.path or "", "file.path")
        return location, min(location.size(), attachment.max_bytes)

    location, size = await asyncio.to_thread(locate)
    hold.take(size)
    plan.body = await asyncio.to_thread(lambda: attachment.body(read_file(location, attachment.max_bytes)))
    visit.record.request_bytes = len(plan.body.data)
    if len(plan.body.data) > (limit := plan.profile.max_request_bytes):
        message = f"With the file in it, the request body exceeds the limit of {limit:,} bytes."
        raise StepError(Code.REQUEST_TOO_LARGE, message)
