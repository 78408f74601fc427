"""Bodies of a given size. Each ends with MARK, so an answer that holds it was read to its end."""

import json
from collections.abc import Callable

MARK = "end-of-document"
KB, MB = 10**3, 10**6


def document(kind: str, size: int) -> bytes:
    """At least `size` bytes, and at most a record more."""
    return _KINDS[kind](size)


def size_name(size: int) -> str:
    return f"{size // MB} MB" if size >= MB else f"{size // KB} KB"


def _contact(number: int) -> dict[str, object]:
    return {
        "id": 10**6 + number,
        "name": f"Customer {number:07}",
        "email": f"customer{number:07}@example.com",
        "city": "Rotterdam",
        "note": "Asked for a call about the renewal",
    }


def _records(size: int, write: Callable[[int], str]) -> str:
    return "".join(map(write, range(-(-size // len(write(0))))))


def _json(size: int) -> bytes:
    return f'[{_records(size, lambda n: json.dumps(_contact(n)) + ",")}"{MARK}"]'.encode()


_KINDS = {"json": _json}
