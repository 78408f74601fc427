"""CSV as spreadsheets and people save it. Cells stay text. Where two readings are likely, neither is chosen."""

import csv
import io
import re
import sys
from collections.abc import Iterator
from itertools import islice, zip_longest

from msgspec import Struct

from gateway.content.limits import Budget, not_parsed
from gateway.model.values import encode

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_EXCEL_HINT = re.compile(rb'"?sep=([!#-~\t])"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_SAMPLE_ROWS = 100

csv.field_size_limit(sys.maxsize)  # the body's own limit bounds a cell


class Table(Struct):
    rows: bytes
    """JSON: an object for each row."""
    columns: list[str]
    row_count: int


class _Row(Struct, gc=False):
    line: int
    cells: list[str]


class _Layout(Struct, frozen=True):
    """How the first rows read under one delimiter."""

    delimiter: str
    titles: int = 0
    """Rows above the header."""
    fit: float = 0
    """The share of rows that the delimiter splits into cells that the header can name."""
    spaced: bool = False
    """Typed with a space after each delimiter."""
    doubtful: bool = False
    """The title could be the header of a single column."""
    header_is_data: bool = False


def read_csv(text: bytes, delimiter: str | None, limit: int) -> Table:
    if hint := _EXCEL_HINT.match(text):
        text, delimiter = text[hint.end() :], delimiter or hint[1].decode()
    if text.lstrip()[:14].lower().startswith((b"<!doctype", b"<html", b"<?xml", b'{"', b'[{"')):
        raise not_parsed("The response is HTML, XML or JSON, not CSV.")
    layout = _choose_layout(text, delimiter)
    rows = islice(_rows(text, layout.delimiter, spaced=layout.spaced, strict=True), layout.titles, None)
    header = next(rows, None)
    return Table(b"[]", [], 0) if header is None else _tabulate(header, rows, Budget(limit))


def _rows(text: bytes, delimiter: str, *, spaced: bool = False, strict: bool = False) -> Iterator[_Row]:
    """The rows that are not empty."""
    lines = io.TextIOWrapper(io.BytesIO(text), encoding="utf-8", newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise not_parsed(
            f"The CSV row at line {line} has a quote that is not closed, or text after a closing quote."
        ) from None


def _width(cells: list[str]) -> int:
    """Spreadsheets pad every row to the widest with empty cells, which do not count."""
    width = len(cells)
    while not cells[width - 1].strip():
        width -= 1
    return width


def _layout(text: bytes, delimiter: str) -> _Layout | None:
    """None if the delimiter leaves a single column."""
    sample = list(islice(_rows(text, delimiter), _SAMPLE_ROWS))
    titles = next((index for index, row in enumerate(sample) if _width(row.cells) > 1), None)
    if titles is None:
        is_padded = bool(sample) and all(len(row.cells) > 1 for row in sample)
        return _Layout(delimiter) if is_padded else None
    header, *rows = sample[titles:]
    width = _width(header.cells)
    names = header.cells[:width]
    fitting = sum(len(row.cells) > 1 and _width(row.cells) <= width for row in rows)
    fit = fitting / len(rows) if rows else 1
    spaced = all(name.startswith(" ") for name in names[1:])
    if not titles:
        return _Layout(delimiter, 0, fit, spaced)
    if not any(len(row.cells) > 1 for row in rows) and rows:
        return None
    first = sample[0]
    stands_apart = len(first.cells) > 1 or header.line > sample[titles - 1].line + 1
    is_one_word = len(first.cells[0].split()) == 1
    doubtful = not stands_apart and (is_one_word or spaced or not rows)
    return _Layout(delimiter, titles, fit, spaced, doubtful, any(map(_NUMBER.fullmatch, names)))


def _choose_layout(text: bytes, given: str | None) -> _Layout:
    layout = _layout(text, given) if given else None
    if layout is None:
        layout = _likeliest_layout(text)
        if given and layout and layout.fit and not (layout.doubtful or layout.header_is_data):
            name = _DELIMITERS[layout.delimiter]
            raise not_parsed(f"The CSV is separated by {name}, not by the delimiter that was named.")
        if given or layout is None:
            return _Layout(given or ",")
    if layout.header_is_data or (layout.doubtful and not given):
        raise not_parsed(
            "The CSV's first line has one cell and later lines have more, so it could be a title or the "
            "header. Set csv_delimiter, or read the response as text."
        )
    return layout


def _likeliest_layout(text: bytes) -> _Layout | None:
    def merit(layout: _Layout) -> tuple[float, int]:
        return layout.fit, -layout.titles

    layouts = [layout for each in _DELIMITERS if each.encode() in text and (layout := _layout(text, each))]
    layouts.sort(key=merit, reverse=True)
    if len(layouts) > 1 and merit(layouts[0]) == merit(layouts[1]):
        first, second = (_DELIMITERS[layout.delimiter] for layout in layouts[:2])
        raise not_parsed(f"The CSV could be separated by {first} or by {second}. Set csv_delimiter.")
    return layouts[0] if layouts else None


def _column_names(cells: list[str]) -> list[str]:
    """An unnamed column is `column_3`, by its place. A second `name` is `name_2`."""
    written = [cell.strip() for cell in cells]
    taken = set(written)
    last_number: dict[str, int] = {}
    names = []
    for place, cell in enumerate(written, 1):
        name = stem = cell or f"column_{place}"
        if stem in last_number or not cell:
            while name in taken:
                last_number[stem] = last_number.get(stem, 1) + 1
                name = f"{stem}_{last_number[stem]}"
        last_number.setdefault(stem, 1)
        taken.add(name)
        names.append(name)
    return names


def _tabulate(header: _Row, rows: Iterator[_Row], budget: Budget) -> Table:
    columns = _column_names(header.cells[: _width(header.cells)])
    width = len(columns)
    output = bytearray()
    count = widest = 0
    for row in rows:
        if len(row.cells) > width and _width(row.cells) > width:
            raise not_parsed(
                f"The CSV row at line {row.line} has {_width(row.cells)} cells, but the header at line "
                f"{header.line} names {width}. A delimiter may lack its quotes, or the header may be a title."
            )
        record = encode(dict(zip_longest(columns, row.cells[:width], fillvalue="")))
        budget.spend(len(record) + 1)
        output += b"," if count else b"["
        output += record
        count += 1
        widest = max(widest, len(row.cells))
    if count and widest < width:
        raise not_parsed(
            f"The CSV header at line {header.line} names {width} columns, but no row has more than {widest}. "
            "It may be a title."
        )
    output += b"]" if count else b"[]"
    return Table(bytes(output), columns, count)
