"""Whatever a broken client sends, and wherever it stops, the door meets no bug and keeps nothing."""

import random
import socket
import ssl
from contextlib import suppress

import h2.connection
import pytest

from tests.e2e.proxy.rig import SELECT, head
from tests.support.ports import eventually

ROUNDS = 120


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([0, 1, 1, 3])):
        data[chance.randrange(len(data))] = chance.choice([*b"\r\n :0\x00\xff", chance.randrange(256)])
    return bytes(data[: chance.choice([None, chance.randrange(1, len(data))])])


def connect_line(door, api):
    sock = door.dial()
    sock.sendall(f"CONNECT api.test:{api.port} ".encode())  # the target stays whole, and so our own server's
    return sock, b"HTTP/1.1\r\nHost: api.test\r\nProxy-Authorization: Basic eDp5\r\n\r\n"


def hello(door, api):
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="api.test").do_handshake()
    return door.connect(f"api.test:{api.port}")[0], outgoing.read()


def http1(door, api):
    chunked = head(api, "/a?b=c", "POST", f"{SELECT}: crm\r\nTransfer-Encoding: chunked\r\n")
    sized = head(api, "/v2/a", "DELETE", "Expect: 100-continue\r\nContent-Length: 2\r\n")
    return door.secure(api), chunked + b"2\r\nab\r\n0\r\n\r\n" + sized + b"ab" + head(api)


def http2(door, api):
    client = h2.connection.H2Connection()
    client.initiate_connection()
    fields = [
        (":method", "POST"),
        (":scheme", "https"),
        (":authority", f"api.test:{api.port}"),
        (":path", "/"),
    ]
    for stream in (1, 3):
        client.send_headers(stream, [*fields, (SELECT.lower(), "crm")])
        client.send_data(stream, b"ab", end_stream=stream == 1, pad_length=3)
    client.reset_stream(3)
    return door.secure(api, alpn="h2"), client.data_to_send()


@pytest.mark.parametrize("stage", [connect_line, hello, http1, http2])
def test_damaged_bytes(door, api, stage):
    chance, before = random.Random(5), len(door.gateway.stderr)
    for _ in range(ROUNDS):
        sock, data = stage(door, api)
        with sock, suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.sendall(damaged(data, chance))
            sock.settimeout(chance.choice([0, 0.001, 0.005]))
            while sock.recv(2**16):
                pass
    eventually(lambda: door.gateway.metric("in_flight") == 0)
    assert door.gateway.stderr[before:] == ""
    assert door.get(api.url).ok
