"""Which connection a write may use: first the decision, and then on real sockets."""

import asyncio
import socket
import ssl
import threading
from contextlib import closing, suppress
from math import inf
from time import monotonic
from unittest.mock import Mock

import pytest
import trustme

from stepguard.errors import Code, StepError
from stepguard.http import client, idle
from stepguard.http.client import Http1Transport
from stepguard.http.idle import IdleHistory
from stepguard.http.transport import TransportOptions
from stepguard.messages import ClientCertificate, Request
from stepguard.net import sessions
from stepguard.net.tls import TlsSettings, TrustStore
from tests.http.test_connection import Port
from tests.support.api import CLOSE, reply, server_context


@pytest.mark.parametrize(
    ("header", "tolerated", "closed_after", "safe"),
    [
        ("", 0, inf, 1),
        ("timeout=5, max=100", 0, inf, 2.5),
        ('max=100,Timeout = "5"', 60, inf, 2.5),
        ("timeout=1", 0, inf, 0.5),
        ("timeout=75, timeout=4", 0, inf, 2),
        ("timeout=3600", 0, inf, 10),
        ("timeout=75", 60, inf, 30),
        ("timeout=75", 5, 5, 2.5),
        ("timeout=75", 60, 0, 1),
        ("timeout=0, x-timeout=60, timeout=-4, timeout=soon", 0, inf, 1),
        ("", 2, 2, 1),
        ("", 60, 60, 30),
        ("", 60, 5, 2.5),
    ],
)
def test_a_write_stays_within_half_of_what_is_known(header, tolerated, closed_after, safe):
    assert IdleHistory(inf, tolerated, closed_after).safe_seconds(header) == safe


def test_a_probe_is_made_only_if_it_could_help():
    assert IdleHistory(inf).probe_seconds(5) == 12.5
    assert IdleHistory(inf).probe_seconds(40) is None
    assert IdleHistory(inf, closed_after=8).probe_seconds(5) is None
    assert IdleHistory(inf, is_probing=True).probe_seconds(5) is None


class Writer:
    """Sends writes to one port of api.test."""

    def __init__(self, world, port):
        self.port = Port(world, port)
        self.trust = TrustStore(world.ca_file.read_text())
        self.transport = Http1Transport()

    async def post(self, certificate=None, redial=False):
        request = Request("POST", self.port.url, [], b"x")
        tls = TlsSettings(self.trust, certificate)
        addresses = await self.port.addresses()
        async with asyncio.timeout(10):
            raw = await self.transport.request(
                request, addresses, tls, False, TransportOptions(8192), Mock(), is_redial=redial
            )
        assert raw.status == 200

    async def until_probes_end(self):
        async with asyncio.timeout(10):
            while self.transport.pool._probes:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    def age(self, seconds):
        """Make the pooled connections seem idle for longer."""
        for connections in self.transport.pool._idle.values():
            for connection in connections:
                connection.idle_since -= seconds


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr(idle, "_UNPROVEN_SECONDS", 0.01)
    monkeypatch.setattr(client, "FRESH_SECONDS", 0.01)


async def test_a_declared_timeout_is_used_at_once(world):
    world.api.on("/", reply(headers={"Keep-Alive": "timeout=15"}))
    writer = Writer(world, world.api.port)
    for gap in (5, 5, 8, 0):
        await writer.post()
        writer.age(gap)
    writer.transport.pool.close()
    assert [seen.connection for seen in world.api.requests] == [1, 1, 1, 2]


async def test_writes_alone_learn_what_a_silent_server_tolerates(world, quick_probes):
    writer = Writer(world, world.api.port)
    await writer.post()
    await asyncio.sleep(0.4)
    await writer.post()
    await writer.until_probes_end()
    await writer.post(redial=True)
    await asyncio.sleep(0.1)
    await writer.post()
    writer.age(5)
    await writer.post()
    writer.transport.pool.close()
    assert [seen.connection for seen in world.api.requests] == [1, 2, 3, 3, 4]


async def test_a_server_that_closes_sooner_than_it_declared_is_believed(world):
    world.api.on(
        "/", [reply(headers={"Keep-Alive": "timeout=60"}), CLOSE], reply(headers={"Keep-Alive": "timeout=60"})
    )
    writer = Writer(world, world.api.port)
    await writer.post()
    async with asyncio.timeout(10):
        while not writer.transport.pool._histories:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    await writer.post()
    writer.age(5)
    await writer.post()
    writer.transport.pool.close()
    assert [seen.connection for seen in world.api.requests] == [1, 2, 3]


class ForgetfulNat:
    """A relay that silently drops all that follows a pause."""

    def __init__(self, target_port, seconds):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.seconds = seconds
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, args=(target_port,), daemon=True).start()

    def _accept(self, target_port):
        with suppress(OSError):
            while True:
                pair = self._listener.accept()[0], socket.create_connection(("127.0.0.1", target_port))
                self._sockets += pair
                last = [monotonic()]
                for source, sink in (pair, pair[::-1]):
                    threading.Thread(target=self._copy, args=(source, sink, last), daemon=True).start()

    def _copy(self, source, sink, last):
        with suppress(OSError):
            while (data := source.recv(2**16)) and monotonic() - last[0] < self.seconds:
                last[0] = monotonic()
                sink.sendall(data)

    def close(self):
        for sock in self._sockets:
            with suppress(OSError), sock:
                sock.shutdown(socket.SHUT_RDWR)


async def test_a_connection_that_only_looks_open_proves_nothing(world, quick_probes):
    with closing(ForgetfulNat(world.api.port, 1)) as nat:
        writer = Writer(world, nat.port)
        await writer.post()
        await asyncio.sleep(1.1)
        await writer.post()
        await writer.until_probes_end()
        await writer.post()
        await asyncio.sleep(1.1)
        await writer.post()
        writer.transport.pool.close()
    assert [seen.connection for seen in world.api.requests] == [1, 2, 3, 4]


async def test_one_lost_write_ends_the_trust(world):
    declared = reply(headers={"Keep-Alive": "timeout=60"})
    world.api.on("/", declared, CLOSE, declared)
    writer = Writer(world, world.api.port)
    await writer.post()
    writer.age(5)
    with pytest.raises(StepError) as error:
        await writer.post()
    assert error.value.code is Code.CONNECTION_LOST
    await writer.post()
    writer.age(5)
    await writer.post()
    writer.transport.pool.close()
    assert [seen.connection for seen in world.api.requests] == [1, 1, 2, 3]


def resumptions(server):
    return server.context.session_stats()["hits"]


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("ending", ["by us", "by header", "by the server"])
async def test_sessions_are_resumed(world, version, ending):
    world.api.context.maximum_version = version
    world.api.on("/", reply(headers={"Connection": "close"} if ending == "by header" else {}))
    writer = Writer(world, world.api.port)
    for _ in range(3):
        await writer.post(redial=True)
        if ending == "by the server":
            world.api.drop_connections()
            await asyncio.sleep(0.05)
    writer.transport.pool.close()
    assert (world.api.connections, resumptions(world.api)) == (3, 2)


async def test_a_session_serves_only_its_certificate_roots_and_name(world):
    context = server_context(world.authority, "api.test")
    context.verify_mode = ssl.CERT_OPTIONAL
    world.authority.configure_trust(context)
    server = world.server("api.test", context)
    leaf = world.authority.issue_cert("robot.test")
    writer = Writer(world, server.port)
    await writer.post(ClientCertificate(leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes()))
    await writer.post()
    assert [bool(seen.client_certificate) for seen in server.requests] == [True, False]

    writer.port = Port(world, server.port, "other.test")
    with pytest.raises(StepError, match="another host"):
        await writer.post()
    writer.port = Port(world, server.port)
    writer.trust = TrustStore(trustme.CA().cert_pem.bytes().decode())
    with pytest.raises(StepError, match="not trusted"):
        await writer.post()
    writer.transport.pool.close()
    assert resumptions(server) == 0


async def test_a_python_that_leaks_sessions_keeps_only_a_few(world, monkeypatch):
    monkeypatch.setattr(sessions, "_MAX_READS", 2)
    writer = Writer(world, world.api.port)
    for _ in range(5):
        await writer.post(redial=True)
    writer.transport.pool.close()
    assert (world.api.connections, resumptions(world.api)) == (5, 2)


async def test_resuming_does_not_put_off_the_next_verification(world, monkeypatch):
    writer = Writer(world, world.api.port)
    now = sessions.time()
    for later in (0, 3000, 3700):
        monkeypatch.setattr(sessions, "time", lambda later=later: now + later)
        await writer.post(redial=True)
    writer.transport.pool.close()
    assert resumptions(world.api) == 1
