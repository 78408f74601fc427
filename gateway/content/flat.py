"""The flat keys that forms and XML are read into."""

from gateway.content.limits import Budget
from gateway.model.values import encode


class FlatKeys:
    """A key given once is a value; a repeated key is a list, in order."""

    def __init__(self, limit: int) -> None:
        self._values: dict[str, str | list[str]] = {}
        self._budget = Budget(limit)

    def add(self, key: str, value: str, *, as_list: bool = False) -> None:
        held = self._values.get(key)
        self._budget.spend(len(value) + (len(key) if held is None else 0))
        if held is None:
            self._values[key] = [value] if as_list else value
        elif isinstance(held, list):
            held.append(value)
        else:
            self._values[key] = [held, value]

    def as_json(self) -> bytes:
        return encode(self._values)
