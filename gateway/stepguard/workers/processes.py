"""A bounded set of worker processes, started when first needed.

A thread talks to each busy worker, so neither starting one nor moving megabytes holds the event loop, and
every kind of loop behaves alike. A worker is used again only after it has finished a job.
"""

import asyncio
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import msgspec
import psutil

from stepguard.errors import Code, StepError
from stepguard.executors import FairSemaphore
from stepguard.json_values import encode
from stepguard.workers.child import QUESTION, Ask, receive_parts, send_parts
from stepguard.workers.jobs import Job

_MAX_IDLE_MEMORY = 64 * 2**20  # a larger worker is replaced, to give the memory back
_START = (
    "import sys; sys.path[:] = sys.argv[4:]; from stepguard.workers.child import serve; "
    "serve(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))"
)


class WorkerLostError(StepError):
    """The job was stopped, so nothing is known about the body."""


class WorkerCrashError(WorkerLostError):
    """The worker ran out of memory or crashed. C libraries abort in both cases, so they look the same."""


class _Worker:
    def __init__(self, module: str, seconds: float, memory_bytes: int) -> None:
        self.module = module
        command = [sys.executable, "-I", "-c", _START, module, str(seconds), str(memory_bytes), *sys.path]
        self.channel, theirs = socket.socketpair()
        with theirs:
            # The environment holds secrets, standard output is the audit log, and a traceback may quote a
            # body. Its own session keeps Ctrl-C from a worker while the gateway drains.
            self.process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
                start_new_session=True,
            )

    @cached_property
    def _usage(self) -> psutil.Process:
        return psutil.Process(self.process.pid)

    def is_bloated(self) -> bool:
        """Whether it keeps much memory after its job."""
        try:
            if self._usage.memory_info().rss > _MAX_IDLE_MEMORY:  # it may not have freed its output yet
                send_parts(self.channel, [])
                receive_parts(self.channel)
            return self._usage.memory_info().rss > _MAX_IDLE_MEMORY
        except (psutil.Error, EOFError, OSError):
            return True

    def stop(self) -> int:
        self.process.kill()
        self.channel.close()
        return self.process.wait()


class WorkerPool:
    """Runs jobs in `size` workers. Callers take turns, and one caller cannot fill a pool of several."""

    def __init__(self, size: int, seconds: float, memory_bytes: int) -> None:
        self._seconds = seconds
        self._memory_bytes = memory_bytes
        self._threads = ThreadPoolExecutor(size, "stepguard-worker")
        self._turns = FairSemaphore(size, per_caller=max(1, size - 1))
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._busy: dict[object, _Worker | None] = {}  # by ticket; a job that loses its entry is abandoned
        self._closed = False

    async def run(self, job: Job, data: bytes, caller: str) -> list[bytes]:
        """Run a stage of parsing."""
        return await self.call(Job.__module__, [encode(job), data], caller)

    async def call(
        self, module: str, parts: list[bytes], caller: str, answer: Ask | None = None
    ) -> list[bytes]:
        """Run a module's `handle` in the caller's turn. Cancelling this kills the worker.

        A worker serves only one module. `answer` runs in a thread, and answers the job's questions.
        """
        async with self._turns.turn(caller):
            if self._closed:
                raise _shutting_down()
            ticket = object()
            self._busy[ticket] = None
            try:
                exchange = self._threads.submit(self._exchange, ticket, module, parts, answer)
                failure, *output = await asyncio.wrap_future(exchange)
            finally:
                self._abandon(ticket)
        if failure:
            raise StepError(*msgspec.json.decode(failure, type=tuple[Code, str]))
        return output

    def close(self) -> None:
        self._closed = True
        for ticket in list(self._busy):
            self._abandon(ticket)
        self._threads.shutdown()
        while self._idle:
            self._idle.pop().stop()

    def _abandon(self, ticket: object) -> None:
        with self._lock:
            if worker := self._busy.pop(ticket, None):
                worker.process.kill()  # its thread sees the socket close, and clears up

    def _exchange(self, ticket: object, module: str, parts: list[bytes], answer: Ask | None) -> list[bytes]:
        worker = self._take(module)
        with self._lock:
            if ticket not in self._busy:
                self._idle.append(worker)
                raise _shutting_down()
            self._busy[ticket] = worker
        try:
            send_parts(worker.channel, parts)
            while (output := receive_parts(worker.channel))[0] == QUESTION and answer is not None:
                send_parts(worker.channel, [answer(output[1])])
        except (EOFError, OSError):
            raise self._explain(worker.stop()) from None
        except BaseException:
            worker.stop()
            raise
        is_bloated = worker.is_bloated()
        with self._lock:
            is_alive = self._busy.pop(ticket, None) is not None
        if is_alive and not is_bloated:
            self._idle.append(worker)
        else:
            worker.stop()
        return output

    def _take(self, module: str) -> _Worker:
        with self._lock:
            for worker in [each for each in reversed(self._idle) if each.module == module]:
                self._idle.remove(worker)
                if worker.process.poll() is None:
                    return worker
                worker.stop()
        try:
            return _Worker(module, self._seconds, self._memory_bytes)
        except OSError as error:
            message = "No process could be started to parse the body."
            raise StepError(
                Code.INTERNAL_ERROR, message, cause=f"worker start: errno {error.errno}"
            ) from None

    def _explain(self, status: int) -> StepError:
        if self._closed:
            return _shutting_down()
        cause = f"worker exit status {status}"
        if status == -signal.SIGALRM:
            message = f"Parsing took longer than the limit of {self._seconds:g} s. Ask for less."
            return WorkerLostError(Code.RESPONSE_NOT_PARSED, message, cause=cause)
        message = (
            f"The parser crashed, or needed more than {self._memory_bytes // 2**20:,} MiB of memory. "
            "Ask for less, or raise limits.memory_bytes."
        )
        return WorkerCrashError(Code.RESPONSE_NOT_PARSED, message, cause=cause)


def _shutting_down() -> StepError:
    return StepError(Code.SHUTTING_DOWN, "The gateway shut down before the response was read.")
