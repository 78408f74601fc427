"""How long a door waits for its clients."""

from typing import Protocol

PATIENCE_SECONDS = 10  # to send a request or read an answer, plus the time that its size needs at this rate:
SLOWEST_BYTES_PER_SECOND = 256 * 2**10
FIRST_REQUEST_SECONDS = 60
IDLE_SECONDS = 900  # longer than clients keep a connection, so that they close first and lose no POST


class Timed(Protocol):
    """A client's connection, as its listener's sweep sees it."""

    deadline: float

    def expire(self) -> None:
        """The deadline has passed."""
