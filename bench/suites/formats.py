"""Each body format at three sizes: ten times the bytes should take about ten times as long."""

import json
from collections.abc import Callable, Iterator
from functools import partial

from bench.calls import Call
from bench.contenders import stepguard
from bench.documents import KB, KINDS, MARK, MARK_IN_BASE64, MB, document, size_name
from bench.latency import call_ms
from bench.report import Cell, Finding, Table, Target
from bench.rig import Rig

SIZES = (KB, 2 * MB, 20 * MB)
_MAX_GROWTH = 1.5
_WIDE = {"profile": "flowrunner"}
_FILE_FORMATS = ("file", "multipart", "base64_json")


def run(rig: Rig) -> Iterator[Finding]:
    makers: dict[str, Callable[[int], Call]] = {f"Read `{kind}`": partial(reading, kind) for kind in KINDS}
    makers |= {
        f"Send `{name}`": partial(_sending, rig, name) for name in ("json", "form", "xml", *_FILE_FORMATS)
    }
    rows, growth = list[list[Cell]](), {}
    with stepguard(rig, rig.policy(files={"root": str(rig.api.files)})) as gateway:
        for name in filter(rig.settings.wants, makers):
            exchanges = (gateway.exchange(makers[name](size), rig.api) for size in SIZES)
            times = [
                call_ms(rig, gateway, f"{name} {size}", each)
                for size, each in zip(SIZES, exchanges, strict=True)
            ]
            growth[name] = (times[2] / SIZES[2]) / (times[1] / SIZES[1])
            rows.append([name, *times, growth[name]])
    yield Table(["Time a step, ms", *map(size_name, SIZES), "Time a byte, 20 MB against 2 MB"], rows)
    if growth:
        worst = max(growth, key=growth.__getitem__)
        yield Target(f"Time a byte, 20 MB against 2 MB, at worst ({worst})", growth[worst], _MAX_GROWTH)


def reading(kind: str, size: int) -> Call:
    holds = MARK_IN_BASE64 if kind == "binary" else MARK
    return Call(kind=kind, size=size, holds=holds, envelope=_WIDE, parameters={"response_format": kind})


def _sending(rig: Rig, body_format: str, size: int) -> Call:
    """Sizes are scaled so that what is sent comes to about `size`, within the profile's limit."""
    content: dict[str, object]
    if body_format in _FILE_FORMATS:
        name = rig.api.publish("binary", size * 3 // 4 + 250 if body_format == "base64_json" else size)
        content = {"file": {"path": name}} | ({"file_field": "upload"} if body_format == "multipart" else {})
    elif body_format == "json":
        content = {"body": {"c": json.loads(document("json", size))[:-1]}}
    else:  # rows of a KB, because a form or XML body may have 100,000 values at most
        rows = [{"id": number, "note": "Call back & ask. " * 36} for number in range(size // KB)]
        content = {"body": {"list": {"c": rows}} if body_format == "xml" else {"c": rows}}
    return Call(route="post", envelope=_WIDE, parameters={"body_format": body_format, **content})
