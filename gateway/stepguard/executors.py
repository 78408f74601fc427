"""Where work runs when it is too slow for the event loop.

| Work | Runs in |
|---|---|
| Control: reloads, metrics, signing | `asyncio.to_thread`, which callers' work never uses |
| A caller's planning, validation and secret search | `Resources.run_in_thread` |
| A caller's files | The gateway's disk threads |
| TLS handshakes | The threads of a dialer or a listener |
| A caller's parsing and mapping | Worker processes, in `stepguard.workers` |

Callers take turns, and work that still waits is dropped when its request is cancelled.
"""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Protocol


class Resources(Protocol):
    """What slow or large work needs from the request that it is done for."""

    caller: str

    async def run_in_thread[*A, T](self, work: Callable[[*A], T], *arguments: *A) -> T:
        """Run CPU work in the caller's turn."""

    def reserve(self, size: int) -> Awaitable[None]:
        """Wait until the budget has `size` bytes, and count them until the request ends."""

    def unreserve(self, size: int) -> None:
        """Return reserved bytes that are no longer held."""


class FairSemaphore:
    """Lets `size` jobs run at once, and `per_caller` for one caller. Callers that wait take turns."""

    def __init__(self, size: int, per_caller: int) -> None:
        self._size = size
        self._per_caller = per_caller
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}  # the caller whose turn is next is first

    @property
    def running(self) -> int:
        return self._running.total()

    @property
    def waiting(self) -> int:
        """How many wait. Metrics read this from another thread, so it works on copies."""
        return sum(not granted.done() for queue in [*self._waiting.values()] for granted in [*queue])

    @asynccontextmanager
    async def turn(self, caller: str) -> AsyncIterator[None]:
        """Wait for a place, and hold it for the block."""
        await self.acquire(caller)
        try:
            yield
        finally:
            self.release(caller)

    async def acquire(self, caller: str) -> None:
        """Wait for a place. The caller must release it."""
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(caller, deque()).append(granted)
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self.release(caller)
            elif granted in (queue := self._waiting.get(caller, deque())):
                queue.remove(granted)  # or it would cost the caller a turn
                if not queue:
                    del self._waiting[caller]
            raise

    def release(self, caller: str) -> None:
        """Give a place to the caller whose turn is next."""
        self._running[caller] -= 1
        if caller in self._waiting:
            self._waiting[caller] = self._waiting.pop(caller)
        self._grant()

    def _grant(self) -> None:
        while self._running.total() < self._size:
            caller = next((each for each in self._waiting if self._running[each] < self._per_caller), None)
            if caller is None:
                return
            queue = self._waiting.pop(caller)
            granted = queue.popleft()
            if queue:
                self._waiting[caller] = queue
            if not granted.cancelled():
                self._running[caller] += 1
                granted.set_result(None)


class FairThreads:
    """A bounded set of threads that owners (callers, or origins) use in turns. One can use half of them."""

    def __init__(self, size: int, name: str) -> None:
        self._turns = FairSemaphore(size, per_caller=size // 2)
        self._threads = ThreadPoolExecutor(size, name)

    async def run[*A, T](self, owner: str, work: Callable[[*A], T], *arguments: *A) -> T:
        """Run `work` in a thread. A thread cannot be stopped, so once it runs, cancelling waits for it."""
        async with self._turns.turn(owner):
            done = asyncio.wrap_future(self._threads.submit(work, *arguments))
            try:
                return await asyncio.shield(done)
            except asyncio.CancelledError:
                while not done.done():  # whoever cancels may close a socket or a file that the work uses
                    with suppress(Exception, asyncio.CancelledError):
                        await asyncio.shield(done)
                raise
            finally:
                del done  # its exception holds this frame
