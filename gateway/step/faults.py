"""Gathers what is wrong with a step, so that one 422 can list all of it."""

from collections.abc import Callable

from gateway.model.errors import Fault, InvalidStepError

MOST_FAULTS = 1000


class Faults(list[Fault]):
    __slots__ = ()

    def add(self, field: str, code: str, message: str) -> None:
        self.append(Fault(field=field, code=code, message=message))
        if len(self) >= MOST_FAULTS:
            raise InvalidStepError(self)

    def attempt[*A, T](self, check: Callable[[*A], T], *args: *A) -> T | None:
        """What `check` returns, or None with its faults noted."""
        try:
            return check(*args)
        except InvalidStepError as error:
            faults = error.faults
        for fault in faults:
            self.add(fault.field, fault.code, fault.message)
        return None


def member(field: str, name: str) -> str:
    """The field for one name in an object. A name is shown, cut short; a value never is."""
    return f"{field}.{name[:64]}"
