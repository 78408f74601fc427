import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepguard.errors import StepError
from stepguard.http.transport import RawResponse
from stepguard.messages import Request
from stepguard.redaction.redactor import Redactor
from stepguard.telemetry.audit import Hop
from stepguard.upstream.ranges import Range, cut_for, widen_range
from stepguard.upstream.response import Response
from stepguard.url import parse_url
from tests.support.bodies import Unlimited

SECRET = "s3cr3t/K"
REDACTOR = Redactor([SECRET])
FILLER = b"." * (REDACTOR.reach + 20)
BODY = FILLER.join([b"", SECRET.encode(), b"s3cr3t%2FK", b""])
MASKED = FILLER.join([b"", b"*" * 8, b"*" * 10, b""])
NEAR_AN_EDGE = st.builds(
    lambda edge, offset: max(edge + offset, 0),
    st.sampled_from([0, len(FILLER), 2 * len(FILLER) + 8, len(BODY)]),
    st.integers(-12, 12),
)
GET = Request("GET", parse_url("https://a.test"), [])


class Pieces:
    def __init__(self, data, size):
        self._file, self._size = io.BytesIO(data), size

    async def read(self):
        return self._file.read(self._size)


@given(NEAR_AN_EDGE, NEAR_AN_EDGE, st.integers(1, 400))
async def test_a_range_is_that_part_of_the_masked_whole(one, another, piece_size):
    first, last = sorted((one, another))
    [(_, wider)], asked = widen_range([("Range", f"bytes={first}-{last}")], REDACTOR.reach)
    start, end = map(int, wider.removeprefix("bytes=").split("-"))
    part = BODY[start : end + 1]
    headers = {"content-range": f"bytes {start}-{start + len(part) - 1}/{len(BODY)}"}
    raw = RawResponse(206, b"x", b"", headers, Pieces(part, piece_size))
    response = Response(Unlimited(), GET.url, raw, Hop(1, "GET", "", 0), REDACTOR)
    response.narrow_to(cut_for(GET, asked, headers))
    body = b"".join([chunk async for chunk in response.chunks(decode=False, on_echo="mask")])
    expected = MASKED[first : last + 1]
    assert (body, int(response.headers["content-length"])) == (expected, len(expected))
    assert response.status == (206 if expected else 416)


@pytest.mark.parametrize(("query", "headers"), [("", []), ("partNumber=2", [("Range", "rows=1-2")])])
def test_only_a_part_as_it_was_uploaded_needs_no_margin(query, headers):
    part = {"content-range": "bytes 5-9/100"}
    assert cut_for(Request("GET", parse_url("https://a.test/k?partNumber=2"), []), None, part) is None
    with pytest.raises(StepError):
        cut_for(Request("GET", parse_url(f"https://a.test/k?{query}"), headers), None, part)


def test_a_server_that_sends_less_loses_the_margin_too():
    cut = cut_for(GET, Range(100, 500, 10), {"content-range": "bytes 90-299/1000"})
    assert (cut.skip, cut.length, cut.content_range) == (10, 190, "bytes 100-289/1000")


@pytest.mark.parametrize("given_range", ["bytes 100-510/1000", "bytes 90-105/1000", "bytes nonsense"])
def test_a_part_without_its_margin_is_refused(given_range):
    with pytest.raises(StepError):
        cut_for(GET, Range(100, 500, 10), {"content-range": given_range})


def test_ranges_of_rows_pass():
    headers = [("Range", "items=0-9")]
    assert widen_range(headers, 10) == (headers, None)
    assert cut_for(GET, None, {"content-range": "items 0-9/50"}) is None
    assert cut_for(GET, None, {"content-range": "0-9/*"}) is None
