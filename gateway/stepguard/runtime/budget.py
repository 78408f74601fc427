"""Bounds what all requests hold together, and what one caller or one origin can take of it.

A caller may hold as much as is still free, and an origin three times that. So one caller leaves half to the
others, and one origin a quarter, with nothing to configure. A gateway's only caller has no such bound.
"""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path

import psutil
from msgspec import Struct

from stepguard.credentials.settings import CallerSpec
from stepguard.errors import Code, ProblemError, StepError
from stepguard.policy.schema import Limits, PolicyFile
from stepguard.url import Origin

type _Holder = str | Origin  # a caller's name, or an origin

_MIB = 2**20
_UNCOUNTED_BYTES = 16 * 2**10  # a step or a response this small is part of what `max_in_flight` allows for
_ORIGIN_FACTOR = 3
_OVERFLOW_SLOTS = 2
_CGROUPS = Path("/sys/fs/cgroup")


class Capacity(Struct, frozen=True, kw_only=True):
    """How much of everything fits in the gateway's memory."""

    max_in_flight: int
    max_buffered_bytes: int
    max_stalled: int  # streams that wait with full socket buffers, of about half a MiB each
    workers: int
    worker_bytes: int  # for all worker processes together


def capacity_for(limits: Limits, available_bytes: int) -> Capacity:
    """Divide the memory. A limit that the policy sets is taken as it is."""
    memory = limits.memory_bytes or available_bytes
    return Capacity(
        max_in_flight=limits.max_in_flight or min(memory // (320 * 2**10), 10_000),
        max_buffered_bytes=limits.max_buffered_bytes or min(max(memory // 16, 32 * _MIB), 128 * _MIB),
        max_stalled=memory // (3 * _MIB),
        workers=2 if memory >= 4096 * _MIB else 1,
        worker_bytes=min(memory * 3 // 8, 3072 * _MIB),
    )


def available_memory(own_cgroups: Path = Path("/proc/self/cgroup"), root: Path = _CGROUPS) -> int:
    """Give the lowest limit of this process's cgroup and those above it, or else the machine's memory."""
    limits = [psutil.virtual_memory().total]
    for line in own_cgroups.read_text().splitlines() if own_cgroups.exists() else ():
        _, controllers, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup version 1, or 2
        for group in (Path(path), *Path(path).parents):
            with suppress(OSError, ValueError):  # not this controller's, not visible here, or "max"
                limits.append(int((root / controllers / group.relative_to("/") / name).read_text()))
    return min(limits)


class Quota:
    """One limited amount, and how much of it each caller and origin holds."""

    def __init__(self) -> None:
        self.limit = 0
        self.used = 0
        self.held: dict[_Holder, int] = {}

    def allows(self, holders: list[_Holder], amount: int) -> bool:
        """Whether `amount` is free, and none of `holders` has its share already."""
        free = self.limit - self.used
        for holder in holders:
            if self.held.get(holder, 0) >= (free if isinstance(holder, str) else free * _ORIGIN_FACTOR):
                return False
        return amount <= free

    def add(self, holders: list[_Holder], amount: int) -> None:
        """Count `amount`, which may be negative, for each of `holders`."""
        self.used += amount
        for holder in holders:
            if held := self.held.pop(holder, 0) + amount:
                self.held[holder] = held


class Budget:
    """The gateway's requests, buffered bytes and stalled streams."""

    def __init__(self, policy: PolicyFile) -> None:
        self.requests = Quota()
        self.bytes = Quota()
        self.stalled = Quota()
        self.overflowing: list[Reservation] = []
        self.waiters: list[asyncio.Future[None]] = []
        # For the gateway's own requests, which must never wait for room, and for one that is not admitted.
        self.unlimited = Reservation(self, [], inf)
        self._available_bytes = available_memory()
        self.follow(policy)

    @property
    def buffered_bytes(self) -> int:
        return self.bytes.used + sum(each.overflow_bytes for each in self.overflowing)

    def follow(self, policy: PolicyFile, tenants: Mapping[str, CallerSpec] | None = None) -> None:
        """Take the limits of a new policy."""
        self.capacity = capacity = capacity_for(policy.limits, self._available_bytes)
        self.requests.limit = capacity.max_in_flight
        self.bytes.limit = capacity.max_buffered_bytes
        self.stalled.limit = capacity.max_stalled
        self._tenants = tenants or {}
        self._callers = {**policy.callers, **self._tenants}

    def admit(self, caller: str) -> "Reservation":
        """Count one more request, or raise a 503."""
        requests = self.requests
        free = requests.limit - requests.used
        if free <= 0:
            raise _overloaded(f"The gateway is full (limits.max_in_flight = {requests.limit:,}).")
        holders: list[_Holder] = []
        if spec := self._callers.get(caller):
            usual = free if len(self._callers) > 1 else None
            share = spec.max_in_flight or usual
            if usual and share and caller in self._tenants:  # a tenant can only lower its share
                share = min(share, usual)
            if share and (held := requests.held.get(caller, 0)) >= share:
                setting = (
                    "its max_in_flight"
                    if share == spec.max_in_flight
                    else "its share of limits.max_in_flight"
                )
                raise _overloaded(f"This caller has {held:,} requests in flight, which is {setting}.")
            holders = [caller] if share else []
        requests.add(holders, 1)
        return Reservation(self, holders)

    def wait_for_bytes(self) -> asyncio.Future[None]:
        """Wait until some request returns bytes."""
        self.waiters.append(asyncio.get_running_loop().create_future())
        return self.waiters[-1]

    def wake_waiters(self) -> None:
        """Let each request that waits for bytes look again."""
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(None)
        self.waiters.clear()


class Reservation(Struct, eq=False, gc=False):
    """One request's part of the budget.

    Half-read responses could fill the budget and then wait for each other. So a request that finds no room
    may take an overflow slot, and then goes on outside the budget. Each caller gets one slot at most, or
    each origin if there is only one caller.
    """

    _budget: Budget
    _holders: list[_Holder]
    _max_uncounted: float = _UNCOUNTED_BYTES
    _bytes: int = 0
    _uncounted_bytes: int = 0
    overflow_bytes: int = 0

    @property
    def size(self) -> int:
        return self._bytes + self._uncounted_bytes + self.overflow_bytes

    def bind(self, origin: Origin) -> None:
        """Count this request for `origin` too, or raise a 503. Call it once, before anything is sent."""
        budget = self._budget
        if self is budget.unlimited:
            return
        requests = budget.requests
        held = requests.held.get(origin, 0)
        if held > (requests.limit - requests.used) * _ORIGIN_FACTOR:
            raise _overloaded(
                f"This origin has {held:,} requests in flight, its share of limits.max_in_flight."
            )
        if self._bytes:
            if (
                budget.bytes.held.get(origin, 0)
                > max(budget.bytes.limit - budget.bytes.used, 0) * _ORIGIN_FACTOR
            ):
                raise self._buffer_full("This origin's share of the body buffer")
            budget.bytes.held[origin] = budget.bytes.held.get(origin, 0) + self._bytes
        requests.held[origin] = held + 1
        self._holders.append(origin)

    def take(self, size: int) -> None:
        """Count bytes of a request, or raise a 503."""
        if self._uncounted_bytes + size <= self._max_uncounted:
            self._uncounted_bytes += size
        elif self._budget.bytes.allows(self._holders, size):
            self._count(size)
        else:
            raise self._buffer_full("The body buffer, or this caller's share of it,")

    def try_reserve(self, size: int) -> bool:
        """Count bytes of a response if there is room for them now, and say whether there was."""
        if self._uncounted_bytes + size <= 2 * self._max_uncounted:
            self._uncounted_bytes += size
        elif self.overflow_bytes:
            self.overflow_bytes += size
        elif self._budget.bytes.allows(self._holders, size):
            self._count(size)
        elif self._may_overflow():
            self._budget.overflowing.append(self)
            self.overflow_bytes = size
        else:
            return False
        return True

    async def reserve(self, size: int) -> None:
        """Count bytes of a response. This waits for room, because the request has been carried out."""
        while not self.try_reserve(size):
            with self.stall():
                await self._budget.wait_for_bytes()

    def resize(self, size: int) -> None:
        """Hold exactly `size` bytes from now on. Never waits: they are in memory already."""
        if size <= self._max_uncounted and not (self._bytes or self.overflow_bytes):
            self._uncounted_bytes = size
        elif (change := size - self.size) <= 0:
            self.unreserve(-change)
        elif self.overflow_bytes:
            self.overflow_bytes += change
        else:
            self._count(change)

    def unreserve(self, size: int) -> None:
        """Return bytes that are no longer held."""
        budget = self._budget
        overflow = min(size, self.overflow_bytes)
        counted = min(size - overflow, self._bytes)
        self._uncounted_bytes = max(self._uncounted_bytes - (size - overflow - counted), 0)
        if overflow:
            self.overflow_bytes -= overflow
            if not self.overflow_bytes or budget.bytes.allows(self._holders, self.overflow_bytes):
                self._count(self.overflow_bytes)
                self.overflow_bytes = 0
                budget.overflowing.remove(self)
        if counted:
            self._count(-counted)
        if overflow or counted:
            budget.wake_waiters()

    @contextmanager
    def stall(self) -> Iterator[None]:
        """Count a stream for as long as it waits with full socket buffers. Raises if too many do."""
        stalled = self._budget.stalled
        if not stalled.allows(self._holders, 1):
            message = "Too many transfers are waiting for memory or for a slow reader (limits.memory_bytes)."
            raise StepError(Code.OVERLOADED, f"{message} Retry later.")
        stalled.add(self._holders, 1)
        try:
            yield
        finally:
            stalled.add(self._holders, -1)

    def part(self) -> "Reservation":
        """Make a reservation that reserves from this one, and knows how much of that is its own."""
        return _Part(self._budget, self._holders, whole=self)

    def release(self) -> None:
        """Return everything. Call it once."""
        self._budget.requests.add(self._holders, -1)
        if self._bytes or self.overflow_bytes:
            self.unreserve(self.size)

    def _count(self, size: int) -> None:
        self._bytes += size
        self._budget.bytes.add(self._holders, size)

    def _buffer_full(self, what: str) -> ProblemError:
        return _overloaded(
            f"{what} is full (limits.max_buffered_bytes = {self._budget.bytes.limit / _MIB:g} MiB)."
        )

    def _may_overflow(self) -> bool:
        taken = [each._holders[:1] for each in self._budget.overflowing]
        return len(taken) < _OVERFLOW_SLOTS and self._holders[:1] not in taken


class _Part(Reservation, kw_only=True):
    whole: Reservation

    def try_reserve(self, size: int) -> bool:
        if is_reserved := self.whole.try_reserve(size):
            self._bytes += size
        return is_reserved

    def unreserve(self, size: int) -> None:
        self.whole.unreserve(size)
        self._bytes -= size

    def _refuse(self, *_: object, **__: object) -> None:
        raise TypeError("a part of a reservation only reserves and unreserves")

    bind = take = resize = release = _refuse


def _overloaded(cause: str) -> ProblemError:
    return ProblemError(503, Code.OVERLOADED, f"{cause} Retry later.")
