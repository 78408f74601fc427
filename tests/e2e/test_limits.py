"""Framing, compression and size limits of an answer. Reading stops at the limit."""

import gzip
import itertools
import time
import zlib

import psutil
import pytest

from tests.support.api import reply

OK = b"HTTP/1.1 200 OK\r\n"
STRICT_LIMIT = 131_072


def coded(body, coding, status=200, **headers):
    return reply(body, status, {"Content-Encoding": coding, **headers})


def test_json_of_no_length_is_null(gateway, api):
    result = gateway.step(api.on("/", reply(status=201, content_type="application/json")))
    assert (result["ok"], result["output"]["body"]) == (True, None)


@pytest.mark.parametrize(("method", "status"), [("GET", 204), ("GET", 304), ("HEAD", 200)])
def test_no_body_is_awaited_where_none_can_come(gateway, api, method, status):
    url = api.on("/", b"HTTP/1.1 %d X\r\nContent-Length: 9999999\r\nContent-Encoding: gzip\r\n\r\n" % status)
    for _ in range(2):
        result = gateway.step(url, method=method, fail_on_error_status=False, timeout_seconds=5)
        assert (result["output"]["status"], result["output"]["body"]) == (status, None)
    assert api.connections == 1


@pytest.mark.parametrize(
    "answer",
    [
        coded(gzip.compress(b"hel") + gzip.compress(b"lo"), "gzip"),
        coded(zlib.compress(b"hello"), "deflate"),
        coded(zlib.compress(b"hello", wbits=-15), "deflate"),
        coded(b"hello", "identity"),
    ],
    ids=["two members", "zlib", "bare deflate", "identity"],
)
def test_codings_are_undone(gateway, api, answer):
    assert gateway.step(api.on("/", answer))["output"]["body"] == "hello"


def test_gzip_without_its_end_is_an_error(gateway, api):
    assert (
        gateway.step(api.on("/", coded(gzip.compress(b"hello")[:-4], "gzip")))["error"]["code"]
        == "bad_response"
    )


def test_large_headers_fail_only_in_strict(gateway, api):
    url = api.on("/", reply("hello", headers={"X-Padding": "x" * 12_000}))
    error = gateway.step(url)["error"]
    assert (error["code"], "8,192" in error["message"]) == ("response_headers_too_large", True)
    assert gateway.step(url, profile="flowrunner")["output"] == "hello"


@pytest.mark.parametrize(
    "wrap", [reply, lambda body: coded(gzip.compress(body), "gzip")], ids=["plain", "gzip"]
)
def test_a_body_may_fill_its_limit_and_no_more(gateway, api, wrap):
    assert len(gateway.step(api.on("/", wrap(b"x" * STRICT_LIMIT)))["output"]["body"]) == STRICT_LIMIT
    error = gateway.step(api.on("/", wrap(b"x" * (STRICT_LIMIT + 1))))["error"]
    assert (error["code"], "131,072" in error["message"]) == ("response_too_large", True)


def test_a_declared_length_is_refused_without_waiting_for_the_body(gateway, api):
    result = gateway.step(api.on("/", OK + b"Content-Length: 999999999999\r\n\r\n"), timeout_seconds=5)
    assert result["error"]["code"] == "response_too_large"


@pytest.mark.parametrize(
    ("start", "again", "code"),
    [
        (OK, b"A: b\r\n", "response_headers_too_large"),
        (OK + b"\r\n", b"x", "response_too_large"),
        (OK + b"Content-Encoding: gzip\r\n\r\n", gzip.compress(b""), "response_too_large"),
        (b"HTTP/1.1 500 Oops\r\n\r\n", b"x", "error_status"),
    ],
    ids=["headers", "body", "empty gzip members", "error body"],
)
def test_an_endless_answer_is_cut_off(gateway, api, start, again, code):
    count, piece = itertools.count(), again * (2**16 // len(again))
    url = api.on(
        "/", lambda _: itertools.chain([start], (piece for _ in zip(range(2**12), count, strict=False)))
    )
    assert gateway.step(url)["error"]["code"] == code
    assert next(count) < 2**9  # what the sockets' buffers hold


def test_the_timeout_covers_a_slow_drip(gateway, api):
    def drip(_):
        yield OK + b"\r\n"
        for _ in range(200):
            time.sleep(0.05)
            yield b"x"

    assert gateway.step(api.on("/", drip), timeout_seconds=1)["error"]["code"] == "timeout"


def test_bombs_stop_at_the_cap_and_memory_stays_flat(gateway, api):
    bomb = gzip.compress(bytes(2**24)) * 32
    process = psutil.Process(gateway.process.pid)
    gateway.step(api.url)
    before = process.memory_info().rss
    for answer in (coded(bomb, "gzip"), coded(gzip.compress(bomb), "gzip, gzip")) * 5:
        assert gateway.step(api.on("/", answer))["error"]["code"] == "response_too_large"
    assert gateway.step(api.on("/", coded(bomb, "gzip", 302, Location="/next")))["ok"]
    assert process.memory_info().rss - before < 32 * 2**20
