"""CPU time and memory of a process with all its threads and descendants. Linux only."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil


def cpu_seconds(pid: int) -> float:
    return _total(pid, _cpu_seconds)


def resident_bytes(pid: int) -> float:
    return _total(pid, lambda process: process.memory_info().rss)


def peak_bytes[T](pid: int, work: Callable[[], T]) -> tuple[float, T]:
    """The most memory seen while `work` runs, sampled every 20 ms, and what it returns."""
    samples, done = [resident_bytes(pid)], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            samples.append(resident_bytes(pid))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = work()
    finally:
        done.set()
        watcher.join()
    return max(*samples, resident_bytes(pid)), result


def _total(pid: int, read: Callable[[psutil.Process], float]) -> float:
    root = psutil.Process(pid)
    total = read(root)
    for child in root.children(recursive=True):
        with suppress(psutil.NoSuchProcess, OSError):
            total += read(child)
    return total


def _cpu_seconds(process: psutil.Process) -> float:
    # The id that clock_getcpuclockid(3) gives. That clock counts nanoseconds, where /proc counts ticks.
    clock = ~process.pid << 3 | 2
    times = process.cpu_times()
    return time.clock_gettime(clock) + times.children_user + times.children_system
