"""The step door and the admin port, spoken to byte by byte."""

import json
import socket
import ssl
import time
from contextlib import closing, suppress

import psutil
import pytest

from tests.support.api import reply
from tests.support.ports import eventually
from tests.support.process import make_step
from tests.support.wire import RawClient, chunked, post
from tests.support.world import World

START = b"POST /v1/steps HTTP/1.1\r\nHost: door\r\n"
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
IMPATIENT = """
import stepguard.http.server as client
client.CLIENT_TIMEOUT_SECONDS, client.SLOWEST_BYTES_PER_SECOND = 1, 2**30
"""


@pytest.fixture
def client(gateway):
    with RawClient(gateway.port) as client:
        yield client


def step_for(api, word, **given):
    return json.dumps(make_step(api.on(f"/{word}", reply(word)), **given)).encode()


def word_in(heard):
    return heard.json["output"]["body"]


def test_pipelined_steps_are_answered_in_order(client, api):
    words = [f"word{number}" for number in range(30)]
    client.send(b"".join(post(step_for(api, word, method="POST", body="7" * 20_000)) for word in words))
    assert [word_in(client.hear()) for _ in words] == words


def test_a_step_byte_by_byte(client, api):
    for byte in post(step_for(api, "slow")):
        client.send(bytes([byte]))
        time.sleep(0.001)
    assert word_in(client.hear()) == "slow"


def test_chunks_and_an_offer_of_h2c(client, api):
    step = step_for(api, "hello")
    in_chunks = b"Transfer-Encoding: chunked\r\n\r\n" + chunked(step[:9], step[9:])
    for request in (START + in_chunks, post(step, H2C), START + H2C + in_chunks):
        assert word_in(client.send(request).hear()) == "hello"


def test_expect_is_answered_before_the_body(client, api):
    step = step_for(api, "hello")
    assert client.send(post(step, b"Expect: 100-continue\r\n").removesuffix(step)).hear().status == 100
    assert word_in(client.send(step).hear()) == "hello"


def test_http_1_0_keeps_the_connection_only_when_asked(client, api):
    heard = client.send(post(step_for(api, "kept"), b"Connection: keep-alive\r\n", b"1.0")).hear()
    assert (word_in(heard), heard.headers["connection"]) == ("kept", "keep-alive")
    assert word_in(client.send(post(step_for(api, "last"), version=b"1.0")).hear()) == "last"
    assert client.is_closed()


def test_nothing_after_connection_close_is_carried_out(client, api):
    client.send(post(step_for(api, "last"), b"Connection: close\r\n") + post(step_for(api, "never")))
    assert word_in(client.hear()) == "last"
    assert client.is_closed()
    assert len(api.requests) == 1


def test_a_half_closed_client_gets_every_answer(client, api):
    client.send(post(step_for(api, "one")), post(step_for(api, "two")), post(step_for(api, "cut"))[:-1])
    client.sock.shutdown(socket.SHUT_WR)
    assert [word_in(client.hear()), word_in(client.hear()), client.hear().status] == ["one", "two", 400]
    assert client.is_closed()
    assert len(api.requests) == 2


BAD = {
    "not HTTP": (lambda step: step, 400),
    "not JSON": (lambda step: post(step[:-1]), 400),
    "not UTF-8": (lambda step: post(step.replace(b"never", b"\xff")), 400),
    "empty": (lambda _: post(b""), 400),
    "deep": (lambda step: post(step[:-2] + b', "body": ' + b"[" * 100_000 + b"]" * 100_000 + b"}}"), 422),
    "two lengths": (lambda step: post(step, b"Content-Length: 1\r\n"), 400),
    "browser": (lambda step: post(step, b"Origin: https://a.example\r\n"), 403),
    "path": (lambda step: post(step, path=b"/v1/step"), 404),
    "proxy": (lambda _: b"CONNECT api.test:443 HTTP/1.1\r\nHost: api.test\r\n\r\n", 404),
    "method": (lambda step: post(step).replace(b"POST", b"PUT"), 405),
    "declared oversize": (
        lambda _: START + b"Expect: 100-continue\r\nContent-Length: 9999999999\r\n\r\n",
        413,
    ),
    "sent oversize": (lambda step: post(step + b" " * 40 * 2**20), 413),
    "chunked oversize": (
        lambda _: START + b"Transfer-Encoding: chunked\r\n\r\n" + chunked(b" " * 40 * 2**20),
        413,
    ),
    "wrong types": (lambda _: post({"parameters": {"url": 7}}), 422),
    "headers": (lambda step: post(step, b"A: %s\r\n" % (b"x" * 2**20)), 431),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_gets_a_problem_sends_nothing_and_leaves_the_door_open(gateway, client, api, name):
    build, status = BAD[name]
    heard = client.send(build(step_for(api, "never"))).hear()
    assert (heard.status, heard.headers["content-type"]) == (status, "application/problem+json")
    assert gateway.record(heard.json)["problem_status"] == status
    assert api.connections == 0
    assert gateway.step(api.url)["ok"]
    assert (gateway.metric("in_flight"), gateway.metric("buffered_bytes")) == (0, 0)


def test_the_admin_port_serves_its_three_paths_and_nothing_else(gateway, api):
    with RawClient(gateway.admin_port) as client:
        for method, path, status in (
            ("HEAD", "/metrics", 200),
            ("GET", "/healthz", 200),
            ("GET", "/readyz?verbose", 200),
            ("DELETE", "/metrics", 405),
            ("GET", "/openapi.json", 404),
        ):
            client.send(f"{method} {path} HTTP/1.1\r\nHost: admin\r\n\r\n".encode())
            assert client.hear(method).status == status
        assert client.send(post(step_for(api, "never"))).hear().status == 404
    assert gateway.request("GET", "/metrics")[0] == 404


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    with closing(World(tmp_path_factory.mktemp("impatient"))) as world:
        world.running = world.gateway(prelude=IMPATIENT)
        yield world


def test_slow_clients_time_out_and_slow_steps_do_not(impatient):
    gateway, api = impatient.running, impatient.api
    request, slow = (
        post(step_for(api, "never")),
        post(make_step(api.on("/slow", lambda _: time.sleep(2.5) or reply()))),
    )
    with RawClient(gateway.port) as head, RawClient(gateway.port) as body, RawClient(gateway.port) as waiting:
        head.send(request[:30]), body.send(request[:-1]), waiting.send(slow[:-1])
        time.sleep(0.1)
        waiting.send(slow[-1:])
        for client in (head, body):
            assert client.hear().status == 408
            assert client.is_closed()
        assert waiting.hear().json["ok"]
    assert [seen.path for seen in api.requests] == ["/slow"]


def test_a_client_that_does_not_read_holds_up_its_own_steps_and_is_dropped(impatient):
    gateway, api = impatient.running, impatient.api
    api.reset()
    step = post(make_step(api.on("/", reply(b"x" * 16 * 2**20)), profile="flowrunner"))
    with RawClient(gateway.port) as client:
        client.send(step * 3)
        eventually(
            lambda: gateway.metric("requests_total", outcome="ok") and gateway.metric("buffered_bytes")
        )
        eventually(lambda: gateway.metric("in_flight") == 0, 20)
    assert (len(api.requests), gateway.metric("buffered_bytes")) == (1, 0)


@pytest.mark.parametrize("host", ["serve", "mitmdump"])
def test_the_door_speaks_tls(world, host):
    leaf, context = world.authority.issue_cert("door.test"), ssl.create_default_context(cafile=world.ca_file)
    leaf.cert_chain_pems[0].write_to_path(world.folder / "door.pem")
    leaf.private_key_pem.write_to_path(world.folder / "door.key")
    gateway = world.gateway(world.policy(tls={"cert_file": "door.pem", "key_file": "door.key"}), host=host)
    logged, step = gateway.stderr, step_for(world.api, "hello")
    with RawClient(gateway.port):
        pass  # as a TCP probe does
    with RawClient(gateway.port) as plain, suppress(ConnectionResetError):
        assert not plain.send(post(step)).sock.recv(4096).startswith(b"HTTP")
    for _ in range(20):  # the request may arrive together with the end of the handshake
        with RawClient(gateway.port, context) as client:
            assert word_in(client.send(post(step)).hear()) == "hello"
    large = make_step(
        world.api.on("/echo", lambda seen: reply(seen.body)), profile="flowrunner", body="7" * 2**23
    )
    with RawClient(gateway.port, context) as client:
        assert client.send(post(large)).hear().json["output"] == "7" * 2**23
        assert client.send(post(step + b" " * 40 * 2**20)).hear().status == 413
    assert gateway.stderr == logged


def test_out_of_descriptors_the_door_waits_quietly_and_recovers(world):
    gateway = world.gateway()
    assert gateway.step(world.api.url)["ok"]
    process, logged = psutil.Process(gateway.process.pid), gateway.stderr
    most = process.num_fds() + 10
    process.rlimit(psutil.RLIMIT_NOFILE, (most, most))
    *others, last = clients = [RawClient(gateway.port) for _ in range(30)]
    eventually(lambda: gateway.stderr != logged)
    time.sleep(0.3)  # for the door to take up a descriptor that was freed meanwhile
    result = clients[0].send(post(make_step(world.other.url, method="POST"))).hear().json
    assert (result["delivery"], result["error"]["retryable"]) == ("not_sent", True)
    last.send(post(step_for(world.api, "patient")))
    for client in others:
        client.sock.close()
    with last:
        assert word_in(last.hear()) == "patient"
    assert gateway.stderr.count("have to wait") == 1


def test_an_old_connection_ends_with_a_result(world):
    gateway = world.gateway(prelude="import stepguard.runtime.deadlines as d; d._MAX_CONNECTION_SECONDS = 0")
    status, headers, _ = gateway.request("POST", "/v1/steps", json.dumps(make_step(world.api.url)))
    assert (status, headers["Connection"]) == (200, "close")
