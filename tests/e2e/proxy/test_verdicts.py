"""One table of cases for both doors, and what only this door can be asked."""

import socket
import ssl

import pytest

from tests.e2e.proxy.rig import SELECT, Http2, head, read_answer, read_rest
from tests.support.api import reply
from tests.support.process import make_step
from tests.support.world import HEADER_KEY, TOKEN

CASES = [
    ("GET", "{api}/v2/a", None, "ok"),
    ("DELETE", "{api}/v1/a", None, "ok"),
    ("GET", "{api}/watched", None, "ok"),
    ("GET", "https://API.test.:{port}/a%2Fb?x=%2f", None, "ok"),
    ("DELETE", "{api}/v2/a", None, "policy_denied"),
    ("delete", "{api}/v2/a", None, "policy_denied"),
    ("DELETE", "{api}/v1/../v2/a", None, "policy_denied"),
    ("DELETE", "{api}/v1/%2e%2e/v2/a", None, "policy_denied"),
    ("DELETE", "{api}//v2/a", None, "policy_denied"),
    ("GET", "https://blocked.test:{port}/", None, "policy_denied"),
    ("GET", "https://missing.example:{port}/", None, "address_refused"),
    ("GET", "https://private.example:{port}/", None, "address_refused"),
    ("GET", "https://127.0.0.1:{port}/", None, "address_refused"),
    ("GET", "https://0x7f.1:{port}/", None, "address_refused"),
    ("GET", "https://api.test:{unlisted}/", None, "address_refused"),
    ("GET", "https://api.test:{door}/", None, "address_refused"),
    ("GET", "https://wrong-name.test:{port}/", None, "tls_failed"),
    *(("POST", "{api}/a?q=1", name, "ok") for name in ("crm", "search", "weather", "erp", "chat")),
    ("GET", "{other}/", "crm", "unknown_credential"),
    ("GET", "{api}/", "no-such", "unknown_credential"),
    ("GET", "{api}/", "lost", "credential_unavailable"),
]


@pytest.mark.parametrize(("method", "url", "credential", "verdict"), CASES)
def test_both_doors_agree(door, api, other, dns, method, url, credential, verdict):
    dns.records["private.example"] = ["127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as unlisted:
        ports = {"port": api.port, "unlisted": unlisted.getsockname()[1], "door": door.address[1]}
        url = url.format(api=api.url, other=other.url, **ports)
        step = make_step(url, method=method, **({"connection_id": credential} if credential else {}))
        status, result = door.gateway.post(step)
        answer = door.ask(url, method, f"{SELECT}: {credential}\r\n" if credential else "")
    by_step = result["errors"][0]["code"] if status == 422 else result.get("error", {"code": "ok"})["code"]
    assert (by_step, (answer.problem or {"code": "ok"})["code"]) == (verdict, verdict)
    sent = [
        (s.method, s.target, s.headers.get("authorization"), s.headers.get("x-api-key")) for s in api.requests
    ]
    assert sent == (sent[:1] * 2 if verdict == "ok" else [])
    assert not other.requests
    if status == 200:
        records = door.gateway.record(result), door.record(answer)
        for field in ("outcome", "rule", "observed_denial", "origin", "credential", "delivery"):
            assert records[0].get(field) == records[1].get(field) or (field, verdict) == (
                "rule",
                "credential_unavailable",
            )


def test_address_refusals_look_alike(door, api, dns):
    dns.records["private.example"] = ["127.0.0.1"]
    answers = [door.ask(f"https://{name}.example:{api.port}/") for name in ("missing", "private")]
    assert len({door.record(answer)["cause"] for answer in answers}) == 2
    for answer in answers:
        del answer.headers["Stepguard-Request-Id"], answer.problem["request_id"]
    missing, private = ((each.status, each.headers.items(), each.problem) for each in answers)
    assert missing == private
    assert answers[0].status == 403
    assert answers[0].headers["Proxy-Status"].startswith("stepguard; error=destination_ip_prohibited")


def test_a_denied_name_is_never_looked_up(door, dns):
    assert door.connect("blocked.test:1")[1].status == 403
    assert not dns.queries


def test_plain_http_is_refused(door, api):
    answer = door.get(f"http://api.test:{api.port}/")
    assert (answer.status_code, answer.json()["code"], api.connections) == (403, "https_required", 0)


def test_an_https_url_needs_no_connect(door, api):
    with door.dial() as sock:
        sock.sendall(head(api, f"{api.url}/attached"))
        assert read_answer(sock).status == 200
    assert api.requests[0].headers["authorization"] == f"Bearer {TOKEN}"


@pytest.mark.parametrize("name", ["raw-tcp.other.test", "pinned.other.test"])
def test_what_is_not_tls_is_refused(door, other, name):
    sock, _ = door.connect(f"{name}:{other.port}")
    with sock:
        sock.sendall(head(other))
        assert read_rest(sock) == b""
    assert (
        door.record_with(origin=f"https://{name}:{other.port}", outcome="https_required")["delivery"]
        == "not_sent"
    )


def test_another_server_name_is_refused(door, api):
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        door.secure(api, server_name="other.test")
    assert api.connections == 0


@pytest.mark.parametrize(
    ("request_text", "status"),
    [
        ("TRACE / HTTP/1.1\r\nHost: {api}", 403),
        ("CONNECT {other} HTTP/1.1\r\nHost: {api}", 403),
        ("GET / HTTP/1.1\r\nHost: {other}", 403),
        ("GET / HTTP/1.1\r\nHost: api.test", 403),
        ("GET / HTTP/1.1\r\nHost: {api}\r\nHost: {other}", 403),
        ("GET https://{other}/ HTTP/1.1\r\nHost: {api}", 403),
        ("GET http://{api}/ HTTP/1.1\r\nHost: {api}", 403),
        ("OPTIONS * HTTP/1.1\r\nHost: {api}", 400),
        ("GET / HTTP/1.1\r\nA: pasted-token\r\n folded", 400),
        ("GET / HTTP/1.1\r\nA: pasted-token\rB: 2", 400),
        ("GET / HTTP/1.1\r\nBad Name: pasted-token", 400),
        ("GET / HTTP/1.1\r\npasted-token", 400),
        ("POST / HTTP/1.1\r\nContent-Length: pasted-token", 400),
        ("POST / HTTP/1.1\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0", 400),
        ("POST / HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0", 400),
        ("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nTrailer: pasted-token", 400),
        pytest.param("GET / HTTP/1.1\r\nA: " + "a" * 70_000, 431, id="large head"),
    ],
)
def test_a_misleading_request_is_refused_and_recorded(door, api, other, request_text, status):
    with door.secure(api) as sock:
        text = request_text.format(api=f"api.test:{api.port}", other=f"other.test:{other.port}")
        sock.sendall(f"{text}\r\n\r\n".encode())
        answer = read_answer(sock)
    assert (answer.status, answer.problem["delivery"]) == (status, "not_sent")
    assert door.record(answer)["delivery"] == "not_sent"
    assert api.connections == other.connections == 0
    assert "pasted-token" not in door.gateway.stdout + door.gateway.stderr + answer.body.decode()


def test_http2_is_held_to_the_connect_target(door, api, other):
    client = Http2(door, api)
    assert client.status(client.send(authority=f"other.test:{other.port}")) == 403
    assert client.status(client.send(scheme="http")) == 403
    assert client.status(client.send(method="POST", extra=[("content-length", "5")])) in (400, None)
    client = Http2(door, api)
    assert client.status(client.send(extra=[("host", f"other.test:{other.port}")])) is None
    assert not api.requests
    assert not other.requests


def test_http2_trailers_are_refused_and_not_dropped(door, api):
    client = Http2(door, api)
    stream = client.send(method="POST", extra=[("content-length", "1")], end=False)
    client.h2.send_data(stream, b"1")
    client.h2.send_headers(stream, [("checksum", "1")], end_stream=True)
    client.flush()
    assert (client.status(stream), api.connections) == (400, 0)


def test_headers_are_stripped_and_the_credential_wins(door, api):
    given = {
        "Authorization": "Bearer placeholder",
        "Cookie": "a=1",
        "X_Api_Key": "placeholder",
        "Proxy-Authorization": "Basic eA==",
        "X-Forwarded-For": "inside",
        "X-Internal-Trace": "1",
        "Connection": "x-hop",
        "X-Hop": "1",
        "X-Kept": "1",
        "User-Agent": "sdk",
    }
    door.get(api.url, "search", headers=given)
    assert api.requests[0].headers == {
        "host": f"api.test:{api.port}",
        "user-agent": "sdk",
        "accept": "*/*",
        "accept-encoding": "identity",
        "x-kept": "1",
        "x-api-key": HEADER_KEY,
    }


def test_client_auth_pass_keeps_the_clients_own(door, api):
    own = {"authorization": "Bearer mine", "cookie": "a=1"}
    answer = door.get(
        api.on("/own", reply(headers=[("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")])), headers=own
    )
    assert answer.raw.headers.getlist("Set-Cookie") == ["a=1", "b=2"]
    door.get(f"{api.url}/elsewhere", headers=own)
    assert [own.items() <= seen.headers.items() for seen in api.requests] == [True, False]


def test_a_rule_cannot_attach_a_credential_to_another_origin(door, other):
    assert door.get(f"{other.url}/attached").json()["code"] == "unknown_credential"
    assert not other.requests


def test_the_header_overrides_the_rule_and_may_come_with_the_connect(door, api):
    door.ask(f"{api.url}/attached", login=f"{SELECT}: search\r\n")
    assert api.requests[0].headers["x-api-key"] == HEADER_KEY
    assert "authorization" not in api.requests[0].headers


def test_each_hop_of_a_redirect_is_judged(door, api, other):
    url = api.on("/away", reply(status=302, headers={"Location": f"{other.url}/"}))
    assert door.get(url, "crm").status_code == 403
    assert not other.requests
