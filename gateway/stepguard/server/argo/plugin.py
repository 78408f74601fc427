"""Answers `POST /api/v1/template.execute`, and keeps steps running between Argo's calls.

A call carries no node id. But a node has one call open at a time, and never comes back before it was told
to. So a running step is either attended by one call or parked, and only an equal call that comes once it is
due can take it. Any other call is another node's, which must not get a response from before it began.
"""

import asyncio
from hashlib import sha256
from pathlib import Path
from time import monotonic

from stepguard.credentials.keyring import fingerprint, unknown_caller
from stepguard.credentials.sources.local import read_file
from stepguard.credentials.spec import UnusableError
from stepguard.errors import Delivery, ProblemError
from stepguard.http.server import ServerConnection, ServerRequest
from stepguard.json_values import encode
from stepguard.messages import SAFE_METHODS
from stepguard.runtime.context import RequestContext
from stepguard.runtime.gateway import Gateway
from stepguard.server.argo import protocol
from stepguard.steps.plan import Plan
from stepguard.steps.result import Result
from stepguard.steps.run import plan_step, run_step

PATH = b"/api/v1/template.execute"
TOKEN_FILE = Path("/var/run/argo/token")
_MAX_CALL_BYTES = 4 * 2**20  # a template comes out of a Kubernetes object, and etcd takes 1.5 MiB by default
_WAIT_SECONDS = 1  # a waiting call takes up one of the agent's 16 workers
_REQUEUE_SECONDS = 2
_LATE_SECONDS = 30  # the agent's workers may all be busy, but a node that was stopped never comes back
_MAX_REFUSED_SECONDS = 60  # Argo's own deadlines do not end a node that is Running
# Only the journal can tell a node from an equal one. A write without it is waited for within its call, which
# Argo allows 30 s, and its result is kept so briefly that no later node takes it.
_WRITE_WAIT_SECONDS = 25
_WRITE_REQUEUE_SECONDS = 0.01
_WRITE_RESULT_SECONDS = 1


class RunningStep:
    """A step that may outlive the call that started it. It has one audit record, however many calls ask."""

    def __init__(self, context: RequestContext, task: protocol.Task, plan: Plan) -> None:
        self.context = context
        self.is_unjournalled_write = plan.method not in SAFE_METHODS and not plan.is_journalled
        self.response = asyncio.create_task(self._run(task, plan))

    async def wait(self, client: ServerConnection) -> None:
        """Wait for the step to end, but only for as long as a call may."""
        woken = asyncio.Event()
        client.on_disconnect(woken.set)
        self.response.add_done_callback(lambda _: woken.set())
        seconds = _WRITE_WAIT_SECONDS if self.is_unjournalled_write else _WAIT_SECONDS
        timer = asyncio.get_running_loop().call_later(seconds, woken.set)
        await woken.wait()
        timer.cancel()

    def abandon(self) -> None:
        """Stop as if a runner had left: a write under way goes on, so that the journal learns its end."""
        self.context.scope.on_caller_left()
        self.response.add_done_callback(lambda _: self.context.release())

    async def _run(self, task: protocol.Task, plan: Plan) -> bytes | ProblemError:
        try:
            result = await run_step(self.context, plan)
            if self.context.gateway.watchdog.is_draining and _can_resume(plan, result):
                response = protocol.running(
                    "The gateway is restarting. The step will go on.", _REQUEUE_SECONDS
                )
            else:
                response = protocol.finished(task, result, plan.profile, self.context.record.status)
        except Exception as error:
            return self.context.as_problem(error)
        else:
            self.context.reservation.resize(len(response))
            return response
        finally:
            _audit(self.context, task)


class ArgoPlugin:
    """Decides what each of Argo's calls is answered."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._parked: dict[bytes, dict[RunningStep, float]] = {}  # by call, with when each is due
        self._refused: dict[bytes, tuple[float, float]] = {}  # by call: the first 503 in a row, and the last

    async def execute(self, call: RequestContext, client: ServerConnection, request: ServerRequest) -> bytes:
        """Give the JSON that answers a call."""
        await _authenticate(call, request.bearer_token())
        # Not admitted: a full or draining gateway must still hand over its results.
        data = await client.read_body(request, _MAX_CALL_BYTES, lambda _: None)
        if (task := protocol.read_task(data)) is None:
            return protocol.NOT_OURS
        key = sha256(encode(call.caller) + data).digest()
        if (step := self._take_parked(key)) is None:
            context = call.for_same_caller("steps")
            try:
                step = RunningStep(context, task, await _plan(context, task, client))
            except Exception as error:
                problem = context.as_problem(error)
                _audit(context, task)
                context.release()
                return self._refuse(key, task, problem, context.record.request_id)
            await step.wait(client)
        elif step.is_unjournalled_write:
            await step.wait(client)
        if client.has_eof or not step.response.done():
            requeue = _WRITE_REQUEUE_SECONDS if step.is_unjournalled_write else _REQUEUE_SECONDS
            self._park(key, step, 0 if client.has_eof else requeue)  # then Argo heard no time
            return protocol.running("The step is under way.", requeue)
        step.context.release()
        if isinstance(response := step.response.result(), ProblemError):
            return self._refuse(key, task, response, step.context.record.request_id)
        self._refused.pop(key, None)
        return response

    def _refuse(self, key: bytes, task: protocol.Task, problem: ProblemError, request_id: str) -> bytes:
        """Argo would try a 503 five times, and then fail a node whose write may be in the journal."""
        now = monotonic()
        self._refused = {
            call: times for call, times in self._refused.items() if now - times[1] < _LATE_SECONDS
        }
        first, _ = self._refused.pop(key, (now, now))
        if problem.status != 503 or now - first >= _MAX_REFUSED_SECONDS:
            return protocol.refused(task, problem, request_id)
        self._refused[key] = first, now
        return protocol.running(f"{problem.code}: {problem.detail}", _REQUEUE_SECONDS)

    def _park(self, key: bytes, step: RunningStep, due_in: float) -> None:
        due = self._parked.setdefault(key, {})[step] = monotonic() + due_in

        def expire_in(seconds: float) -> None:
            asyncio.get_running_loop().call_later(seconds, self._expire, key, step, due)

        expire_in(due_in + _LATE_SECONDS)
        if step.is_unjournalled_write:
            step.response.add_done_callback(lambda _: expire_in(_WRITE_RESULT_SECONDS))

    def _take_parked(self, key: bytes) -> RunningStep | None:
        now = monotonic()
        step = next((each for each, due in self._parked.get(key, {}).items() if due <= now), None)
        if step is not None:
            self._unpark(key, step)
        return step

    def _expire(self, key: bytes, step: RunningStep, due: float) -> None:
        if self._parked.get(key, {}).get(step) == due:  # and no call has taken it since
            self._unpark(key, step)
            step.abandon()

    def _unpark(self, key: bytes, step: RunningStep) -> None:
        del self._parked[key][step]
        if not self._parked[key]:
            del self._parked[key]


def _can_resume(plan: Plan, result: Result) -> bool:
    """Whether a drain has stopped a long step that the next gateway can safely take up."""
    if plan.loops is None or result.error is None:
        return False
    if result.delivery is Delivery.UNKNOWN and plan.loops.confirm is not None:
        return plan.is_journalled
    return result.error.retryable and not result.is_running  # `still_running` is the step's own limit


async def _authenticate(call: RequestContext, token: str | None) -> None:
    if call.needs_token:
        await call.identify(token)
        return
    try:
        expected = await call.run_on_disk(read_file, TOKEN_FILE)
    except UnusableError:
        detail = f"The gateway cannot read Argo's token at {TOKEN_FILE}. Run it as the agent's user, 8737."
        raise ProblemError(401, "unknown_caller", detail) from None
    if fingerprint(token or "") != fingerprint(expected):
        raise unknown_caller()


async def _plan(context: RequestContext, task: protocol.Task, client: ServerConnection) -> Plan:
    context.admit(client.opened)
    context.reservation.take(len(task.step))
    plan = await plan_step(context, task.step)
    protocol.check_task(task, plan, context.gateway.state.is_durable)
    return plan


def _audit(context: RequestContext, task: protocol.Task) -> None:
    context.record.run_id = context.record.run_id or task.workflow
    context.record.step_id = context.record.step_id or task.template
    context.audit()
