"""Notices connections that were reset while bytes were waiting to be read.

At a socket error, uvloop calls the reader once more and then forgets the socket. aiofastnet uses that call to
read the waiting bytes, and so never learns of the error: a step would wait for its whole timeout.
"""

import asyncio
import select

_SCAN_SECONDS = 0.1


class ResetWatch:
    """One for each loop, for as long as it has connections."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._poll = select.poll()
        self._transports: dict[int, asyncio.Transport] = {}
        loop.call_later(_SCAN_SECONDS, self._scan)

    def add(self, fd: int, transport: asyncio.Transport) -> None:
        self._transports[fd] = transport
        self._poll.register(fd, 0)  # errors and hang-ups are reported unasked

    def remove(self, fd: int, transport: asyncio.Transport) -> None:
        if self._transports.get(fd) is transport:
            del self._transports[fd]
            self._poll.unregister(fd)

    def _scan(self) -> None:
        if not self._transports:
            del _watches[self._loop]
            return
        self._loop.call_later(_SCAN_SECONDS, self._scan)
        for fd, _events in self._poll.poll(0):
            transport = self._transports[fd]
            if not transport.is_closing() and transport.is_reading():
                transport.pause_reading()
                transport.resume_reading()  # which has the loop watch the socket again


_watches: dict[asyncio.AbstractEventLoop, ResetWatch] = {}


def reset_watch(loop: asyncio.AbstractEventLoop) -> ResetWatch:
    if loop not in _watches:
        _watches[loop] = ResetWatch(loop)
    return _watches[loop]
