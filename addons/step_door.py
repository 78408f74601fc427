"""The step door: `/v1/steps`, `/v1/validate` and `/openapi.json`."""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable
from functools import cache

from addons.listener.client import JSON, Client
from addons.listener.requests import Incoming
from addons.problems import WrongMethodError, turn_away
from gateway.engine.budget import Hold
from gateway.engine.gateway import Gateway
from gateway.engine.story import run_step
from gateway.engine.visit import Visit
from gateway.model.errors import Code, ProblemError
from gateway.model.values import encode
from gateway.step.flows import validate_flow
from gateway.step.openapi import openapi_document
from gateway.telemetry.record import OK

log = logging.getLogger(__name__)

type Route = Callable[[Visit, bytes], Awaitable[bytes]]
"""From a request's body to the JSON of a 200. A ProblemError means that nothing was sent."""


async def _validate(visit: Visit, data: bytes) -> bytes:
    validity = await asyncio.to_thread(validate_flow, data, visit.snapshot.policy, visit.caller)
    visit.record.outcome = OK
    return encode(validity)


# Each path's `door` in the audit record, and its route.
_ROUTES: dict[bytes, tuple[str, Route]] = {
    b"/v1/steps": ("steps", run_step),
    b"/v1/validate": ("validate", _validate),
}


class StepDoor:
    name = "steps"

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def tls(self) -> ssl.SSLContext | None:
        return self._gateway.snapshot.certificates.door

    async def handle(self, client: Client, request: Incoming) -> None:
        path = request.path
        if path == b"/openapi.json" and request.method in (b"GET", b"HEAD"):
            client.reply(request, 200, JSON, _openapi())
            return
        door, route = _ROUTES.get(path) or ("steps", None)
        visit = Visit(self._gateway, door, request.header(b"traceparent"))
        try:
            try:
                client.reply(request, 200, JSON, await _answer(visit, client, request, route))
            except ProblemError as error:
                visit.record.note_problem(error)
                turn_away(client, request, error, visit.record.request_id)
            finally:
                visit.report()
            if client.is_writing_paused:
                await client.flushed()  # an answer that is not read yet still counts as held
        finally:
            visit.leave()


async def _answer(visit: Visit, client: Client, request: Incoming, route: Route | None) -> bytes:
    try:
        if request.problem:
            raise request.problem
        if b"origin" in request.headers:
            raise ProblemError(403, "browser_request", "Requests from a browser are refused.")
        if route is None:
            raise ProblemError(404, "not_found", "This port has /v1/steps, /v1/validate and /openapi.json.")
        if request.method != b"POST":
            raise WrongMethodError("POST")
        if visit.needs_token:
            scheme, _, token = (request.header(b"authorization") or "").partition(" ")
            await visit.identify(token.strip() if scheme.lower() == "bearer" else None)
        hold, limit = visit.admit(), visit.snapshot.policy.max_step_bytes
        if request.complete and len(data := b"".join(request.chunks)) <= limit:
            hold.take(len(data))
        else:
            data = await _whole_body(client, request, hold, limit)
    except ProblemError:
        raise
    except Exception:
        log.exception("Request %s met a bug.", visit.record.request_id)
        raise ProblemError(500, Code.INTERNAL_ERROR, "The gateway met a bug. Nothing was sent.") from None
    visit.control.hung_up, client.on_hang_up = client.has_hung_up, visit.control.hang_up
    return await route(visit, data)


async def _whole_body(client: Client, request: Incoming, hold: Hold, limit: int) -> bytes:
    too_large = ProblemError(413, "too_large", f"A request may have {limit:,} bytes at most.")
    declared = int(request.header(b"content-length") or 0)
    if declared > limit:
        raise too_large
    hold.take(declared)
    pieces, size = [], 0
    async for piece in client.body(request):
        size += len(piece)
        if size > limit:
            raise too_large
        if not declared:
            hold.take(len(piece))
        pieces.append(piece)
    return b"".join(pieces)


@cache
def _openapi() -> bytes:
    return encode(openapi_document())
