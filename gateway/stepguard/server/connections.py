"""The management calls, under `/v1/callers/CALLER/connections` on the step door."""

import re
from functools import partial
from urllib.parse import parse_qsl, unquote

from stepguard.connections.cache import Connections
from stepguard.connections.calls import (
    MAX_BODY_BYTES,
    MAX_PAGE_SIZE,
    AuthorizeConnection,
    CompleteConnection,
    ConnectionPage,
    PutConnection,
    decode_body,
    refused,
)
from stepguard.connections.manager import Manager
from stepguard.connections.records import ID, PAGE_SIZE, ConnectionRecord, store_problems
from stepguard.connections.sweep import sweep_forever
from stepguard.credentials.credential import unavailable
from stepguard.credentials.spec import UnusableError
from stepguard.credentials.tokens import TokenServerError
from stepguard.errors import Code, ProblemError, StepError
from stepguard.http.server import ServerConnection, ServerRequest
from stepguard.json_values import encode
from stepguard.messages import Send
from stepguard.runtime.context import RequestContext
from stepguard.runtime.gateway import Gateway
from stepguard.server.problems import WrongMethodError
from stepguard.telemetry.audit import OK
from stepguard.upstream.send import send_token_request
from stepguard.validation import fault_at, unknown_key

_PATH = re.compile(r"/v1/callers/([^/]+)/connections(?:/([^/]+)(?:/(authorize|complete))?)?/?")
_ID_RULE = "An id has 1 to 200 letters, digits and marks from `_.:@+=-`, and starts with no mark but `_`."


async def manage(context: RequestContext, client: ServerConnection, request: ServerRequest) -> bytes:
    """Carry out one call, and give the JSON of its 200. Raises ProblemError."""
    caller, connection_id, action = _route(request)
    record = context.record
    record.action = action
    if context.needs_token:
        await context.identify(request.bearer_token())
    context.admit(client.opened)
    holder = context.snapshot.policy.file.callers.get(context.caller)
    if holder is None or not holder.may_manage(caller) or not _exists(context.gateway, caller):
        raise ProblemError(403, "not_manager", "Only a caller that `manages` this caller may make this call.")
    record.managed_caller = caller
    if connection_id is not None and not ID.fullmatch(connection_id):
        raise refused([fault_at(("id",), _ID_RULE)])
    record.credential = connection_id
    connections = context.gateway.connections
    if connections is None:
        raise ProblemError(
            404, "no_providers", "This gateway has no connections. Add providers to its policy."
        )
    data = await client.read_body(request, MAX_BODY_BYTES, context.reservation.take)
    connections.calls[action] += 1
    try:
        with store_problems():
            if connection_id is None:
                response: object = await _list(connections, caller, request)
            else:
                owner, send = _acting_as(context.gateway, caller)
                manager = Manager(connections, owner.snapshot.policy, caller, connection_id, send)
                response = await _call(context, manager, data)
    except ProblemError as problem:
        connections.failed_calls[action] += problem.status >= 500
        raise
    record.outcome = OK
    return encode(response)


async def keep_alive(gateway: Gateway, connections: Connections) -> None:
    """Sweep the store until the gateway ends."""

    def send_for(record: ConnectionRecord) -> Send | None:
        if gateway.watchdog.is_draining or not _exists(gateway, record.caller):
            return None
        owner, send = _acting_as(gateway, record.caller)
        provider = connections.providers[record.provider]
        is_denied = provider.denied_url(record.settings, owner.snapshot.policy.rules, record.caller)
        return None if is_denied else send

    await sweep_forever(connections, gateway.state.encrypted, send_for)


def _route(request: ServerRequest) -> tuple[str, str | None, str]:
    """Give the managed caller, the connection's id and the action."""
    match = _PATH.fullmatch(request.path.decode("latin-1"))
    if match is None:
        raise ProblemError(404, "not_found", "Connections are under /v1/callers/CALLER/connections.")
    caller, connection_id, verb = match.groups()
    actions = {"GET": "get", "PUT": "put", "DELETE": "delete"} if connection_id else {"GET": "list"}
    actions = {"POST": verb} if verb else actions
    action = actions.get(request.method.decode("latin-1"))
    if action is None:
        raise WrongMethodError(", ".join(actions))
    return unquote(caller), connection_id and unquote(connection_id), action


async def _call(context: RequestContext, manager: Manager, data: bytes) -> object:
    record = context.record
    try:
        match record.action:
            case "authorize":
                given = decode_body(data, AuthorizeConnection)
                authorization = await manager.authorize(given)
                record.provider = given.provider
                return authorization
            case "delete":
                deletion, record.provider = await manager.delete()
                record.cause = deletion.revocation_failure
                return deletion
            case "put":
                connection = await manager.put(decode_body(data, PutConnection))
            case "complete":
                connection = await manager.complete(decode_body(data, CompleteConnection))
            case _:
                connection = await manager.get()
    except UnusableError as error:
        raise _token_problem(unavailable(str(error)), context) from None
    except StepError as error:
        raise _token_problem(error, context) from None
    record.provider = connection.provider
    return connection.info()


async def _list(connections: Connections, caller: str, request: ServerRequest) -> ConnectionPage:
    query = dict(parse_qsl(request.target.partition(b"?")[2].decode("latin-1")))
    after = query.pop("after", "")
    limit = query.pop("limit", str(PAGE_SIZE))
    faults = [unknown_key((), name, ("after", "limit")) for name in query]
    if after and not ID.fullmatch(after):
        faults.append(fault_at(("after",), "Give the `next` of the page before."))
    if not (re.fullmatch("[0-9]{1,4}", limit) and 1 <= int(limit) <= MAX_PAGE_SIZE):
        faults.append(fault_at(("limit",), f"Expected a whole number from 1 to {MAX_PAGE_SIZE:,}."))
    if faults:
        raise refused(faults)
    size = int(limit)
    page = await connections.records.page(caller, after, size + 1)
    return ConnectionPage([each.info() for each in page[:size]], page[-2].id if len(page) > size else None)


def _token_problem(error: StepError, context: RequestContext) -> ProblemError:
    """Make the problem of a call whose token request failed, or whose provider lacks its secret."""
    context.record.token_failure = error.cause
    if error.is_transient:
        return ProblemError(503, error.code, error.message)
    if error.code is Code.CREDENTIAL_UNAVAILABLE and isinstance(error, TokenServerError):
        return ProblemError(422, "token_refused", error.message)
    return ProblemError(502, error.code, error.message)


def _acting_as(gateway: Gateway, caller: str) -> tuple[RequestContext, Send]:
    """Token requests are made as the connection's owner, whose network exceptions apply."""
    owner = RequestContext(gateway, "token")
    owner.act_as(caller)
    return owner, partial(send_token_request, owner)


def _exists(gateway: Gateway, caller: str) -> bool:
    return caller in gateway.snapshot.policy.file.callers or caller in gateway.snapshot.tenants
