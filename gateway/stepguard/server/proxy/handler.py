"""What a CONNECT and a request share on the proxy door: caller, deadlines, problems and audit record."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from stepguard.errors import Code, Delivery, ProblemError, StepError
from stepguard.http.transport import BodyStream
from stepguard.json_values import encode
from stepguard.messages import Request
from stepguard.runtime.context import RequestContext
from stepguard.runtime.deadlines import caller_gone
from stepguard.server.problems import Fields, proxy_problem
from stepguard.server.proxy.requests import Head, Target, caller_token
from stepguard.telemetry.audit import OK
from stepguard.upstream.send import Route, authorise
from stepguard.url import Url

REQUEST_ID = b"Stepguard-Request-Id"
STAGE_SECONDS = 30  # for each of: the verdict, a turn under a rate, and a token and a connection
IDLE_SECONDS = 600  # with no byte moving either way


class ClientStream(Protocol):
    """One request of a client, and the response to it. HTTP/1 and HTTP/2 look the same from here."""

    head: Head
    connection_opened: float
    problem: ProblemError | None  # why the request cannot be read
    received: int  # bytes of its body so far
    is_last: bool  # whether its connection ends after it
    on_hang_up: Callable[[], None] | None

    @property
    def target(self) -> Target | None:
        """The CONNECT that this request is inside."""

    @property
    def client_address(self) -> str | None:
        """The client's IP address, while it is connected."""

    @property
    def is_complete(self) -> bool:
        """Whether all of the request has arrived."""

    @property
    def is_responding(self) -> bool:
        """Whether the response's head has been written."""

    @property
    def is_pipe(self) -> bool:
        """Whether `switch` was called."""

    @property
    def has_hung_up(self) -> bool:
        """Whether the client left before its response was complete."""

    async def read(self) -> bytes:
        """Give the next part of the body, or nothing at its end."""

    def respond(
        self, status: int, reason: bytes, fields: Fields, length: int | None, body: bytes | None
    ) -> None:
        """Write a response. With no `body`, `write` and `end` follow."""

    def switch(self, status: int, reason: bytes, fields: Fields) -> None:
        """Write a response after which `read` and `write` carry bare bytes."""

    def write(self, data: bytes) -> None:
        """Write more of the response's body."""

    def end(self, data: bytes) -> None:
        """Write the last of the response's body."""

    def flush(self) -> bool:
        """Send what can be sent now, and say whether that was all."""

    async def drain(self) -> None:
        """Wait until the client has taken all that was written."""

    def break_off(self) -> None:
        """End a response so that the client cannot take it for a whole one."""

    def close(self) -> None:
        """Close the client's connection."""


class ProxyHandler(ABC):
    """Admits one client stream, runs `_perform`, and records what became of it."""

    def __init__(self, context: RequestContext, stream: ClientStream) -> None:
        self.context = context
        self.stream = stream
        self._connect_head = stream.target.head if stream.target else stream.head

    async def run(self) -> None:
        """Handle the stream to its end."""
        context = self.context
        stream = self.stream
        is_recorded = True
        try:
            with context.scope.until(context.started + STAGE_SECONDS, STAGE_SECONDS):
                if stream.problem:
                    raise stream.problem
                if stream.has_hung_up:
                    raise caller_gone()
                stream.on_hang_up = lambda: context.scope.cancel(caller_gone())
                await self._identify()
                context.admit(stream.connection_opened)
                is_recorded = await self._perform()
            context.record.outcome = OK
        except (StepError, ProblemError) as error:
            self._fail(error)
        except Exception:
            self._fail(context.internal_error())
        finally:
            stream.on_hang_up = None
            context.release()
            if is_recorded:
                self._audit()

    @abstractmethod
    async def _perform(self) -> bool:
        """Do the work, and say whether it needs an audit record."""

    async def _identify(self) -> None:
        if self.context.needs_token:
            await self.context.identify(caller_token(self._connect_head))

    async def _write(self, data: bytes) -> None:
        """Pass bytes to the client, at its pace."""
        self.context.scope.extend(IDLE_SECONDS)
        self.context.record.response_bytes = (self.context.record.response_bytes or 0) + len(data)
        self.stream.write(data)
        await self._wait_for_client()

    async def _wait_for_client(self) -> None:
        """Wait until the client has taken all that was written."""
        if not self.stream.flush():
            with self.context.reservation.stall():
                await self.stream.drain()

    async def _pipe(self, server: BodyStream, url: Url, first: bytes = b"") -> None:
        """Copy bare bytes both ways until either side ends."""
        self.context.scope.extend(IDLE_SECONDS)
        self.context.record.response_bytes = 0
        copies = [
            asyncio.create_task(each) for each in (self._copy_up(server, url, first), self._copy_down(server))
        ]
        try:
            done, _ = await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for copy in copies:
                copy.cancel()
        if errors := [error for copy in done if (error := copy.exception())]:
            raise errors[0]
        self.stream.close()

    async def _copy_up(self, server: BodyStream, url: Url, first: bytes) -> None:
        context = self.context
        data = first or await self.stream.read()
        while data:
            latest = context.gateway.snapshot.for_caller(context.caller)
            if context.snapshot is not latest:  # a new policy is asked before more leave
                context.act_as(context.caller)
                await self._authorise_again(url)
            context.scope.extend(IDLE_SECONDS)
            with context.reservation.stall():
                await server.write(data)
            data = await self.stream.read()
        await server.flush()

    async def _copy_down(self, server: BodyStream) -> None:
        while data := await server.read():
            await self._write(data)

    async def _authorise_again(self, url: Url) -> Route:
        await self._identify()
        try:
            return await authorise(
                self.context, Request(self.stream.head.method, url, self.stream.head.headers)
            )
        finally:
            del self.context.record.hops[1:]  # it is still the same hop

    def _fail(self, error: StepError | ProblemError) -> None:
        context = self.context
        record = context.record
        stream = self.stream
        if isinstance(error, ProblemError):
            context.as_problem(error)
            if error.status == 401:
                record.client_address = stream.client_address
        elif error.code is Code.CALLER_GONE and stream.is_responding and context.delivery.was_sent:
            # Hanging up is how a client ends a stream of events, a WebSocket or a tunnel.
            record.outcome = OK if stream.is_pipe else error.code
        else:
            record.outcome = error.code
            record.cause = error.cause
            record.note_hop_failure(error, context.started)
        if context.delivery.was_sent:
            record.problem_status = None
        if stream.is_responding or stream.has_hung_up:
            stream.break_off()
            return
        problem, fields = proxy_problem(error, context.delivery.state, record.request_id)
        if record.problem_status:
            record.problem_status = problem.status
        is_locked_out = problem.status == 407 and stream.target is not None  # until its next CONNECT
        stream.is_last |= is_locked_out or not context.gateway.watchdog.keeps_connection(
            stream.connection_opened
        )
        body = encode(problem)
        fields.append((REQUEST_ID, record.request_id.encode()))
        reason = f"{problem.title} ({problem.code})"  # all that most clients show of a refused CONNECT
        stream.respond(problem.status, reason.encode(), fields, len(body), body)

    def _audit(self) -> None:
        record = self.context.record
        record.delivery = self.context.delivery.state
        if record.delivery is not Delivery.NOT_SENT:
            record.request_bytes = self.stream.received
        if record.hops:
            record.hops[-1].end(self.context.started)
            record.attempts = 1
            record.status = record.hops[-1].status
        self.context.audit()
