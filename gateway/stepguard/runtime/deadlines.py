"""Stops a running request at its deadline or when its caller leaves, and all requests at a shutdown.

One timer serves all requests, because a timer for each would be a tenth of a small step's cost.
"""

import asyncio
from math import inf
from time import monotonic
from types import TracebackType

from stepguard.errors import Code, ProblemError, StepError

_MAX_CONNECTION_SECONDS = 300  # so that clients also reach the pods that were added since
_MIN_SCAN_GAP_SECONDS = 0.01  # so that many near deadlines do not cost a scan each
_MAX_TIMEOUTS_A_SCAN = 24  # so that thousands at once do not stall the loop


class Watchdog:
    """Watches the deadlines of all cancel scopes, and knows how far a shutdown has got."""

    def __init__(self) -> None:
        self.is_draining = False
        self.has_stopped_all = False
        self.watched: set[CancelScope] = set()
        self._drain_started = inf
        self._next_scan = inf
        self._timer: asyncio.TimerHandle | None = None

    def check_accepting(self, connection_opened: float = inf) -> None:
        """Raise a 503 if the gateway is shutting down. A drain still serves older connections."""
        if connection_opened > self._drain_started or self.has_stopped_all:
            raise ProblemError(503, Code.SHUTTING_DOWN, "The gateway is shutting down. Retry on another one.")

    def keeps_connection(self, opened: float) -> bool:
        """Whether a client's connection stays open after the response that is being written."""
        return not self.is_draining and monotonic() - opened < _MAX_CONNECTION_SECONDS

    def drain(self) -> None:
        """Start no retry from now on."""
        self._drain_started = monotonic()
        self.is_draining = True
        for scope in list(self.watched):
            scope.wake()

    def stop_all(self) -> None:
        """Cancel every request, and any that starts later."""
        self.has_stopped_all = True
        for scope in list(self.watched):
            scope.cancel(_shutting_down())

    def scan_by(self, moment: float) -> None:
        """Look at the deadlines no later than `moment`."""
        if moment < self._next_scan:
            if self._timer:
                self._timer.cancel()
            self._next_scan = moment
            delay = max(moment - monotonic(), _MIN_SCAN_GAP_SECONDS)
            self._timer = asyncio.get_running_loop().call_later(delay, self._scan)

    def _scan(self) -> None:
        now = monotonic()
        self._next_scan = inf
        for scope in [each for each in self.watched if each.deadline <= now][:_MAX_TIMEOUTS_A_SCAN]:
            scope.cancel(StepError(Code.TIMEOUT, f"No response within {scope.timeout:.4g} s."))
        self.scan_by(min((scope.deadline for scope in self.watched), default=inf))


class CancelScope:
    """Inside `with scope.until(...)`, a cancellation is raised as a StepError. Blocks do not nest."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.deadline = inf
        self.timeout = inf
        self.has_caller_left = False
        self.must_finish = False  # set while a write's outcome has to be learned, even with nobody to tell
        self._watchdog = watchdog
        self._error: StepError | None = None
        self._wakeup: asyncio.Future[bool] | None = None
        self._children: tuple[CancelScope, ...] = ()

    def open_child(self) -> "CancelScope":
        """Make a scope for one of the step's requests. It has its own blocks, and the same caller."""
        child = CancelScope(self._watchdog)
        child.has_caller_left = self.has_caller_left
        self._children += (child,)
        return child

    def close_child(self, child: "CancelScope") -> None:
        """Forget a scope from `open_child`. Its task may have been cancelled in a `pause`."""
        child.wake()
        self._children = tuple(each for each in self._children if each is not child)

    def until(self, deadline: float = inf, timeout: float = inf) -> "CancelScope":
        """Set the deadline of the next block. `timeout` is its length, for the error's message."""
        self.deadline = deadline
        self.timeout = timeout
        return self

    def extend(self, timeout: float) -> None:
        """Move the running block's deadline to `timeout` seconds from now."""
        self._watchdog.scan_by(self.until(monotonic() + timeout, timeout).deadline)

    def __enter__(self) -> None:
        watchdog = self._watchdog
        if watchdog.has_stopped_all:
            raise _shutting_down()
        if self.has_caller_left and not self.must_finish:
            raise caller_gone()
        self._task = asyncio.current_task()
        watchdog.watched.add(self)
        watchdog.scan_by(self.deadline)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._watchdog.watched.discard(self)
        if self._error is not None and self._task is not None:
            reason = self._error
            self._error = None
            if self._task.uncancel() == 0 and isinstance(error, asyncio.CancelledError):
                raise reason from None

    def leave(self) -> None:
        """End the running block's watch early, so that code which it calls can open blocks of its own."""
        self._watchdog.watched.discard(self)

    def cancel(self, error: StepError) -> None:
        """End the running block with `error`, or end a `pause`. Otherwise, or a second time, do nothing."""
        self.wake()
        if self in self._watchdog.watched and self._task is not None:
            self.leave()
            self._error = error
            self._task.cancel()

    def on_caller_left(self) -> None:
        """Cancel the request, unless it must finish. Either way, no retry starts."""
        self.has_caller_left = True
        self.wake()
        if not self.must_finish:
            self.cancel(caller_gone())
        for child in self._children:
            child.on_caller_left()

    def wake(self) -> None:
        """End a `pause`. Does nothing outside one."""
        if self._wakeup is not None:
            self.leave()
            if not self._wakeup.done():
                self._wakeup.set_result(self._may_continue())
            self._wakeup = None

    def pause(self, seconds: float) -> asyncio.Future[bool]:
        """Wait before a further request, and say whether it may start.

        It is no coroutine and has no timer, because thousands of polls may wait at once.
        """
        self._wakeup = wakeup = asyncio.get_running_loop().create_future()
        if seconds > 0 and self._may_continue():
            self._watchdog.watched.add(self)
            self.extend(seconds)
        else:
            self.wake()
        return wakeup

    def check_may_continue(self) -> None:
        """Raise StepError if no further request may start."""
        if not self._may_continue():
            raise caller_gone() if self.has_caller_left else _shutting_down()

    def _may_continue(self) -> bool:
        watchdog = self._watchdog
        return not (self.has_caller_left or watchdog.is_draining or watchdog.has_stopped_all)


def caller_gone() -> StepError:
    """Make the error for a request whose caller has closed its connection."""
    return StepError(Code.CALLER_GONE, "The caller closed its connection before the request was done.")


def _shutting_down() -> StepError:
    return StepError(Code.SHUTTING_DOWN, "The gateway shut down before the step was done.")
