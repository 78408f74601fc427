"""Bodies of a given size. Each ends with MARK, so an answer that holds it was read to its end."""

import base64
import json
from collections.abc import Callable
from random import Random
from urllib.parse import urlencode

from tests.support.bodies import page_of, pdf_of

MARK = "end-of-document"
MARK_IN_BASE64 = base64.b64encode(MARK.encode()).decode()
KB, MB = 10**3, 10**6

PROSE = "prose.json"
"""JSON whose strings hold quotes, line breaks, brackets, accents and URLs, as messages and tickets do."""

_PAGE_BYTES = 20 * KB
_WORDS = [
    *("the", "an", "order", "invoice", "payment", "refund", "was", "shipped", "to", "by", "12:30", "50%"),
    *("R&D", "café", "Zürich", '"urgent"', "thanks,\n", "[ok]", "{name}", "https://a.example/?q=a%20b&p=2"),
]


def document(kind: str, size: int) -> bytes:
    """About `size` bytes: whole records, or whole pages."""
    return _prose(size) if kind == PROSE else KINDS[kind](size)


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


def _records(size: int, write: Callable[[dict[str, object]], str]) -> str:
    count = -(-size // len(write(_contact(0))))
    return "".join(write(_contact(number)) for number in range(count))


def _line(contact: dict[str, object]) -> str:
    return ",".join(map(str, contact.values())) + "\r\n"


def _json(size: int, write: Callable[[dict[str, object]], str] = json.dumps) -> bytes:
    return f'[{_records(size, lambda contact: write(contact) + ",")}"{MARK}"]'.encode()


def _prose(size: int) -> bytes:
    random = Random(0)

    def write(contact: dict[str, object]) -> str:
        note = " ".join(random.sample(_WORDS, len(_WORDS)))
        return json.dumps(contact | {"note": note}, ensure_ascii=False)

    return _json(size, write)


def _form(size: int) -> bytes:
    return f"{_records(size, lambda contact: urlencode(contact) + '&')}last={MARK}".encode()


def _xml(size: int) -> bytes:
    def element(contact: dict[str, object]) -> str:
        return f"<contact>{''.join(f'<{key}>{value}</{key}>' for key, value in contact.items())}</contact>"

    return f"<list>{_records(size, element)}<last>{MARK}</last></list>".encode()


def _csv(size: int) -> bytes:
    return f"{','.join(_contact(0))}\r\n{_records(size, _line)}0,,,,{MARK}\r\n".encode()


def _text(size: int) -> bytes:
    return f"{_records(size, _line)}{MARK}".encode()


def _pdf(size: int) -> bytes:
    """Each page has 40 lines of text, and a comment that weighs as much as a picture would."""
    lines, random = _text(3 * KB).splitlines()[:-1], Random(0)
    pictures = (base64.b64encode(random.randbytes(_PAGE_BYTES - 1500)) for _ in range(size // _PAGE_BYTES))
    pages = [b"%" + picture + b"\n" + page_of(*lines) for picture in pictures]
    return bytes(pdf_of(*pages, page_of(*lines[:5], MARK.encode())))


def _binary(size: int) -> bytes:
    """The mark starts at a multiple of 3, so that base64 spells it as MARK_IN_BASE64."""
    block = Random(0).randbytes(999_999)
    whole, rest = divmod(size - size % 3, len(block))
    return b"".join([*[block] * whole, block[:rest], MARK.encode()])


KINDS = {
    "json": _json,
    "form": _form,
    "xml": _xml,
    "csv": _csv,
    "text": _text,
    "pdf": _pdf,
    "binary": _binary,
}
