"""Bounds that every format shares. A small input can name a huge output, so writers count as they go."""

from gateway.model.errors import Code, StepError

MAX_DEPTH = 100


class Budget:
    """Counts the bytes of parsed output, to refuse before they are held."""

    __slots__ = ("_left", "_limit")

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise StepError(
                Code.RESPONSE_TOO_LARGE,
                f"The parsed response is larger than the limit of {self._limit:,} bytes.",
            )


def expansion_limit(size: int) -> int:
    """The most that `size` bytes may grow to in another format."""
    return 4 * size + 2**20


def not_parsed(message: str) -> StepError:
    return StepError(Code.RESPONSE_NOT_PARSED, message)
