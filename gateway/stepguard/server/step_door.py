"""The step door: `/v1/steps`, `/v1/validate`, `/v1/preview`, `/openapi.json` and Argo's plugin call."""

import asyncio
import ssl
from functools import cached_property, partial

from stepguard.errors import ProblemError
from stepguard.http.server import JSON, ServerConnection, ServerRequest
from stepguard.json_values import encode
from stepguard.net.channel import Parts
from stepguard.runtime.context import RequestContext
from stepguard.runtime.gateway import Gateway
from stepguard.server.argo import plugin as argo
from stepguard.server.problems import WrongMethodError, send_problem
from stepguard.steps.files import sweep_partial_files
from stepguard.steps.result import LARGE_BYTES, encode_in_parts
from stepguard.steps.run import plan_step, run_step, validate
from stepguard.telemetry.audit import OK

_STEPS = b"/v1/steps"
_PREVIEW = b"/v1/preview"
_DOORS = {_STEPS: "steps", argo.PATH: "steps", b"/v1/validate": "validate", _PREVIEW: "preview"}
_CALLERS = b"/v1/callers/"
_LARGER_STEPS = "The largest max_request_bytes of any profile sets it, up to limits.max_buffered_bytes."
_PROVIDERS_POLL_SECONDS = 5


class StepDoor:
    """Answers the requests of runners."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._argo = argo.ArgoPlugin(gateway)

    def running(self) -> None:
        """Start the door's background work."""
        self._sweeper = asyncio.create_task(sweep_partial_files(self._gateway))
        self._keeper = asyncio.create_task(_keep_connections_alive(self._gateway))

    def tls(self) -> ssl.SSLContext | None:
        """Give the TLS context for a new connection."""
        return self._gateway.snapshot.certificates.door

    async def handle(self, client: ServerConnection, request: ServerRequest) -> None:
        """Answer one request, and record it."""
        path = request.path
        if path == b"/openapi.json" and request.method in (b"GET", b"HEAD"):
            client.respond(request, 200, JSON, self._openapi)
            return
        door = _DOORS.get(path) or ("connections" if path.startswith(_CALLERS) else None)
        context = RequestContext(self._gateway, door or "steps", request.header(b"traceparent"))
        try:
            try:
                _check_request(request, door)
                if door == "connections":
                    response: bytes | Parts | ProblemError = await _manage(context, client, request)
                elif path == argo.PATH:
                    response = await self._argo.execute(context, client, request)
                else:
                    response = await _respond(context, client, request)
            except Exception as error:
                response = context.as_problem(error)
            request.keep_alive &= self._gateway.watchdog.keeps_connection(client.opened)
            if isinstance(response, ProblemError):
                if response.status == 401:
                    context.record.client_address = client.channel.peer_address
                send_problem(client, request, response, context.record.request_id)
            else:
                client.respond(request, 200, JSON, response)
                if path == argo.PATH:  # its steps have records of their own
                    return
            context.audit()
            if client.channel.is_full:  # a result counts in the budget until it is read
                context.reservation.resize(client.channel.unsent)
                await client.drain()
        finally:
            context.release()

    @cached_property
    def _openapi(self) -> bytes:
        from stepguard.server.openapi import openapi_document

        return encode(openapi_document())


def _check_request(request: ServerRequest, door: str | None) -> None:
    if request.problem:
        raise request.problem
    if b"origin" in request.headers:
        raise ProblemError(403, "browser_request", "Requests from a browser are refused.")
    if door is None:
        message = "This port has /v1/steps, /v1/validate, /v1/preview and /openapi.json."
        raise ProblemError(404, "not_found", message)
    if request.method != b"POST" and door != "connections":
        raise WrongMethodError("POST")


async def _manage(context: RequestContext, client: ServerConnection, request: ServerRequest) -> bytes:
    from stepguard.server.connections import manage

    return await manage(context, client, request)


async def _keep_connections_alive(gateway: Gateway) -> None:
    while gateway.connections is None:  # noqa: ASYNC110 - a reload may add the first provider
        await asyncio.sleep(_PROVIDERS_POLL_SECONDS)
    from stepguard.server.connections import keep_alive

    await keep_alive(gateway, gateway.connections)


async def _respond(
    context: RequestContext, client: ServerConnection, request: ServerRequest
) -> bytes | Parts:
    """Give the JSON of a 200. An exception means that nothing was sent."""
    if context.needs_token:
        await context.identify(request.bearer_token())
    context.admit(client.opened)
    limit = min(context.snapshot.policy.max_step_bytes, context.gateway.budget.bytes.limit)
    data = await client.read_body(request, limit, context.reservation.take, _LARGER_STEPS)
    client.on_disconnect(context.scope.on_caller_left)
    if request.path != _STEPS:
        return await _check_only(context, request.path, data)
    plan = await plan_step(context, data)
    del data  # a step may wait for hours
    wants_progress = b"stepguard-progress" in request.headers
    result = await run_step(context, plan, partial(client.send_progress, request) if wants_progress else None)
    return encode_in_parts(result) if (context.record.response_bytes or 0) > LARGE_BYTES else encode(result)


async def _check_only(context: RequestContext, path: bytes, data: bytes) -> bytes:
    if path == _PREVIEW:
        from stepguard.steps.preview import preview

        return encode(await preview(context, await plan_step(context, data)))
    validity = await validate(context, data)
    context.record.outcome = OK
    return encode(validity)
