import pytest

from gateway.content.endings import stops_midway
from gateway.content.media import parse_media_type

JSON, XML = parse_media_type("application/json"), parse_media_type("text/xml")


@pytest.mark.parametrize(
    ("media", "opening", "rest"),
    [
        (JSON, "\ufeff {", r'"a": [true, false, null, -1.5e+3, "é\n\u00e9\ud83d\ude00"], "b": {} }'),
        (
            XML,
            '<?xml version="1.0"?>\r\n<!-- a > <b> --><!DOCTYPE r><s:r',
            ' a="1"><b/><s:rr>é</s:rr></s:r >',
        ),
    ],
)
def test_every_cut_is_seen(media, opening, rest):
    whole = (opening + rest).encode()
    assert not stops_midway(whole + b"\n", media)
    cuts = range(len(opening.encode()), len(whole))
    assert [whole[:end] for end in cuts if not stops_midway(whole[:end], media)] == []


@pytest.mark.parametrize(
    ("media", "body"),
    [
        *((JSON, body) for body in (b"", b"OK", b"[error] try later", b'{"a": 1}\n{"a": 2}\n', b"{'a': 1}")),
        *((XML, body) for body in (b"", b"OK", b'<r a="1"/>', b"<r><b></r>")),
        (parse_media_type("text/plain"), b'{"a": '),
    ],
)
def test_what_is_only_mislabelled_or_malformed_is_no_cut(media, body):
    assert not stops_midway(body, media)
