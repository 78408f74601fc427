"""Applies the `rate`, `max_in_flight` and `breaker` of the rules that allow a hop."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack
from math import inf
from time import monotonic, time
from typing import Self

from stepguard.credentials.credential import Credential
from stepguard.errors import Code, StepError
from stepguard.json_values import encode
from stepguard.messages import retry_after
from stepguard.net.onward import OnwardProxyError
from stepguard.policy.rules import Rate, Rule
from stepguard.runtime.context import RequestContext
from stepguard.runtime.rule_limits import CircuitKey, Health
from stepguard.state.quotas import SharedQuota
from stepguard.state.shared import no_turn
from stepguard.telemetry.audit import Hop, elapsed_ms
from stepguard.upstream.quota_headers import read_report

_LEFT_FOR_THE_CALL_SECONDS = 1  # a turn that comes at the deadline would only leave a write's fate unknown
_NO_WAIT_SECONDS = 0.001
_MIN_TIMEOUT_SECONDS = 0.5  # a shorter timeout says nothing about the provider
_FAILING_STATUSES = frozenset({500, 502, 503, 504, 529})
_NO_CONNECTION = frozenset({Code.CONNECT_FAILED, Code.TLS_FAILED})
_NO_RESPONSE = frozenset({Code.CONNECTION_LOST, Code.TIMEOUT})


class Limiter:
    """Applies its rules' limits to one hop.

    Inside `with limiter:`, call `wait_for_turn` and `admit`, send, and call `on_response`. A failure in
    the block is counted, and frees the hop's slots. Otherwise call `close` when the response is closed.
    """

    def __init__(
        self, context: RequestContext, rules: tuple[Rule, ...], hop: Hop, credential: Credential | None
    ) -> None:
        self._context = context
        self._rules = rules
        self._hop = hop
        self._credential_id = credential.id if credential else None
        self._has_certificate = credential is not None and credential.client_certificate is not None
        self._rates = context.gateway.state.rates
        self._limits = context.gateway.rule_limits
        self._slots = ExitStack()
        self._tickets: list[tuple[SharedQuota, int]] = []
        self._circuits = [
            CircuitKey(rule.name, hop.origin, context.caller, self._credential_id)
            for rule in rules
            if rule.breaker
        ]
        self._admitted: list[tuple[CircuitKey, list[CircuitKey]]] = []  # each with the circuits it probes
        self._admitted_at = inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        self.close()
        self._record_health(self._health_after(error))
        for quota, ticket in self._tickets:
            if self._hop.address is None:
                quota.refund(ticket)
            else:
                quota.learn(ticket, None)

    async def wait_for_turn(self, max_seconds: float) -> None:
        """Wait until every limit lets the hop go. Raises if one refuses, or if the turn would be too late."""
        context = self._context
        left = min(max(context.scope.deadline - monotonic(), 0), max_seconds)
        deadline = monotonic() + left - min(_LEFT_FOR_THE_CALL_SECONDS, left / 2)
        for circuit in self._circuits:
            self._limits.breakers.check(circuit, monotonic())
        while not await self._take_turn(deadline):
            self.close()
            self._tickets.clear()  # with no refund: the quota no longer covers them
        self._hop.start_ms = elapsed_ms(context.started)

    def admit(self) -> None:
        """Pass the breakers, or raise. Only a failure after this counts: a token server's does not."""
        self._admitted_at = monotonic()
        for circuit in self._circuits:
            self._admitted.append((circuit, self._limits.breakers.admit(circuit, self._admitted_at)))

    async def on_response(self, status: int, headers: Mapping[str, str]) -> None:
        """Learn from a response's head. A 429 with `Retry-After` pauses the rules' rates on every gateway."""
        self._record_health(Health.FAILING if status in _FAILING_STATUSES else Health.UP)
        # A 401 reports the quota of anonymous clients, which is not the one that others use.
        report = read_report(headers, time()) if self._tickets and status != 401 else None
        seconds = retry_after(headers, time()) if status == 429 else None
        while self._tickets:
            quota, ticket = self._tickets.pop()
            if not seconds:
                quota.learn(ticket, report)
        for rule in self._rules:
            if seconds and rule.rate and rule.rate.learn:
                await self._quota(rule, rule.rate).pause(seconds)
            elif seconds and rule.rate:
                await self._rates.pause(self._bucket(rule, rule.rate), rule.rate, seconds)

    def close(self) -> None:
        """Free the hop's slots. A second call does nothing."""
        self._slots.close()

    async def _take_turn(self, deadline: float) -> bool:
        """Wait under each limit. Gives False if a quota was paused or used up during the later waits."""
        # A quota can be empty for minutes, so no slot is held meanwhile. A fixed rate comes last, because
        # requests that waited again after their turns would leave in a burst.
        for rule in self._rules:
            if rule.rate and rule.rate.learn:
                quota = self._quota(rule, rule.rate)
                self._tickets.append((quota, await quota.take(self._context.caller, deadline - monotonic())))
        ticketed_at = monotonic()
        for rule in self._rules:
            if rule.max_in_flight:
                await self._take_slot(rule.name, rule.max_in_flight, deadline)
            if rule.rate and rule.rate.per_second:
                await self._rates.take(self._bucket(rule, rule.rate), rule.rate, deadline - monotonic())
        has_waited = monotonic() - ticketed_at > _NO_WAIT_SECONDS
        return not has_waited or all([await quota.confirm(ticket) for quota, ticket in self._tickets])

    async def _take_slot(self, rule: str, size: int, deadline: float) -> None:
        slots = self._limits.slots(rule, size)
        try:
            async with asyncio.timeout(deadline - monotonic()):
                await slots.acquire(self._context.caller)
        except TimeoutError:
            raise no_turn(f"The rule's max_in_flight of {size:,}", 1) from None
        self._slots.callback(slots.release, self._context.caller)

    def _bucket(self, rule: Rule, rate: Rate) -> str:
        owner = {"rule": None, "caller": self._context.caller, "credential": self._credential_id}[rate.per]
        return encode([rule.name, rate.per, owner]).decode()

    def _quota(self, rule: Rule, rate: Rate) -> SharedQuota:
        return self._rates.quotas.get(rule.name, self._bucket(rule, rate), self._hop.origin)

    def _record_health(self, health: Health) -> None:
        while self._admitted:
            self._limits.breakers.record(*self._admitted.pop(), health, monotonic())

    def _health_after(self, error: BaseException) -> Health:
        if not isinstance(error, StepError):  # a deadline arrives here as a cancellation
            timed_out = self._admitted_at + _MIN_TIMEOUT_SECONDS < self._context.scope.deadline <= monotonic()
            return Health.FAILING if timed_out else Health.UNKNOWN
        if error.code in _NO_CONNECTION and not isinstance(error, OnwardProxyError):
            # A client certificate can fail a handshake, and so can what a request does once it is connected.
            is_own = self._has_certificate or self._hop.address is not None
            return Health.FAILING if is_own else Health.UNREACHABLE
        return Health.FAILING if error.code in _NO_RESPONSE else Health.UNKNOWN
