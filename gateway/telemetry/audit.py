"""The audit log: JSON Lines, written by a thread so that a blocked pipe never stalls the event loop."""

import logging
import os
import select
import threading
import time
from queue import SimpleQueue

import msgspec

from gateway.telemetry.record import Record

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.005
_BACKLOG_BYTES = 16 * 2**20
_RETRY_SECONDS = 1

_encode_lines = msgspec.json.Encoder().encode_lines


class AuditLog:
    def __init__(self, fd: int) -> None:
        self.dropped = 0
        self._fd = fd
        self._batches: SimpleQueue[bytes] = SimpleQueue()
        # Each total has one writing thread, so neither needs a lock.
        self._queued_bytes = 0
        self._written_bytes = 0
        self._failing = False
        threading.Thread(target=self._write_forever, name="audit", daemon=True).start()

    @property
    def backlog_bytes(self) -> int:
        return self._queued_bytes - self._written_bytes

    @property
    def is_blocked(self) -> bool:
        """Nothing may be sent unrecorded, so the gateway takes no work while this holds."""
        return self._failing or self._queued_bytes - self._written_bytes > _BACKLOG_BYTES

    def write(self, records: list[Record]) -> None:
        if self.backlog_bytes > _BACKLOG_BYTES:
            kept = [record for record in records if not record.problem_status]
            self.dropped += len(records) - len(kept)  # those were turned away, and so sent nothing
            records = kept
        if lines := _encode_lines(records):
            self._queued_bytes += len(lines)
            self._batches.put(lines)

    def flush(self, seconds: float) -> None:
        """Blocks until all is written, or for `seconds`."""
        deadline = time.monotonic() + seconds
        while self.backlog_bytes and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _write_forever(self) -> None:
        while True:
            self._write_all(memoryview(self._batches.get()))

    def _write_all(self, data: memoryview) -> None:
        while data:
            try:
                written = os.write(self._fd, data)
            except BlockingIOError:
                select.select([], [self._fd], [])
            except OSError as error:
                if not self._failing:
                    log.error(
                        "The audit log cannot be written (%s). Steps get 503 until it can.", error.strerror
                    )
                self._failing = True
                time.sleep(_RETRY_SECONDS)
            else:
                self._failing = False
                self._written_bytes += written
                data = data[written:]
