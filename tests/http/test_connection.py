"""The dial, the connection and the pool, on real sockets."""

import asyncio
import gc
import socket
import ssl
import time
import weakref
from contextlib import suppress

import pytest
import uvloop

from stepguard.errors import Code, StepError
from stepguard.http.client import ConnectionPool
from stepguard.http.connection import Connection, ResponseBody
from stepguard.http.transport import TransportOptions
from stepguard.messages import Request
from stepguard.net.channel import Scheduler
from stepguard.net.dial import Dialer
from stepguard.net.guard import Guard, OwnEndpoints
from stepguard.net.resolver import Resolver
from stepguard.net.tls import TlsSettings, TrustStore
from stepguard.patterns import HostPattern
from stepguard.policy.network import Cidr, Nameserver, Network, PrivateException
from stepguard.url import parse_url
from tests.support.api import CLOSE, RESET, reply, server_context


class Port:
    """One port on loopback."""

    def __init__(self, world, port, host="api.test"):
        opening = PrivateException(host=HostPattern(host), cidr=Cidr("127.0.0.1/32"), ports={port})
        resolver = Resolver([Nameserver(world.dns.address)], {})
        self._guard = Guard(Network(private_exceptions=(opening,)), OwnEndpoints(), resolver)
        self.url = parse_url(f"https://{host}:{port}/")
        self.context = ssl.create_default_context(cafile=world.ca_file)
        self.tls = TlsSettings(TrustStore(world.ca_file.read_text()))

    async def addresses(self):
        return await self._guard.check(self.url.origin, "acme")

    async def send(self, body=b""):
        dialled = await Dialer().connect_tls(await self.addresses(), self.context)
        address = dialled.address
        connection = Connection(dialled.sock, address.ip, (address.endpoint, self.tls), Scheduler())
        connection.send(Request("POST", self.url, [], body), TransportOptions(8192))
        return connection

    async def used(self):
        connection = await self.send()
        while await read(connection):
            pass
        return connection


def read(connection):
    return ResponseBody(connection, None, None).read()


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        sock.settimeout(10)
        yield sock


def accept_tls(world, listener):
    sock = listener.accept()[0]
    sock.settimeout(10)
    return server_context(world.authority, "api.test").wrap_socket(sock, server_side=True)


@pytest.mark.parametrize("size", [200_000, 16 * 2**20])
async def test_an_aborted_request_is_not_delivered_from_any_buffer(world, listener, size):
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sending = Port(world, listener.getsockname()[1]).send(b"x" * size)
    server, connection = await asyncio.gather(asyncio.to_thread(accept_tls, world, listener), sending)
    await asyncio.sleep(0.05)
    connection.abort()
    await asyncio.sleep(0.05)
    with server:
        assert await asyncio.to_thread(bytes_until_the_end, server) < 100_000


def bytes_until_the_end(sock):
    total = 0
    try:
        while data := sock.recv(2**16):
            total += len(data)
    except OSError:
        pass
    return total


async def test_a_handshake_that_is_given_up_leaves_nothing_behind(world, listener, caplog):
    def open_sockets():
        gc.collect()
        return sum(isinstance(each, ssl.SSLSocket) and each.fileno() >= 0 for each in gc.get_objects())

    port, before = Port(world, listener.getsockname()[1]), open_sockets()
    await port.addresses()
    for _ in range(3):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(port.send(), 0.05)
    await asyncio.sleep(0.05)
    assert open_sockets() <= before
    assert not caplog.records


async def test_a_handshake_needs_no_writable_folder(world, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(world.folder / "absent"))
    connection = await asyncio.wait_for(Port(world, world.api.port).used(), 5)
    assert connection.parser.status == 200
    connection.abort()


async def test_a_reader_that_lags_holds_little_and_loses_nothing(world):
    body = bytes(range(256)) * 2**15
    world.api.on("/", reply(body))
    connection, pieces = await Port(world, world.api.port).send(), []
    await asyncio.sleep(0.3)
    assert sum(map(len, connection.parser.chunks)) < 2**20
    while piece := await read(connection):
        pieces.append(piece)
        await asyncio.sleep(0.002)
    assert b"".join(pieces) == body
    connection.abort()


async def test_a_closure_alert_right_behind_a_backlog_ends_the_body(world, listener):
    def serve():
        with accept_tls(world, listener) as sock:
            sock.recv(4096)
            sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 70_000)
            with suppress(OSError):
                sock.unwrap()  # waits for us to close, so no FIN comes to the rescue

    serving = asyncio.create_task(asyncio.to_thread(serve))
    connection, size = await Port(world, listener.getsockname()[1]).send(), 0
    time.sleep(0.2)  # noqa: ASYNC251 (so that it all arrives in one read)
    async with asyncio.timeout(5):
        while piece := await read(connection):
            size += len(piece)
    assert size == 70_000
    await serving


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_reset_behind_unread_bytes_is_noticed(world, run):
    async def exchange():
        connection = await Port(world, world.api.port).send()
        time.sleep(0.2)  # noqa: ASYNC251 (so that the bytes and the reset are found together)
        async with asyncio.timeout(5):
            while await read(connection):
                pass

    world.api.on("/", [reply("hello")[:-1], RESET])
    with pytest.raises(StepError) as error:
        run(exchange())
    assert error.value.code is Code.CONNECTION_LOST


async def test_a_request_on_a_connection_that_has_ended_fails_at_once(world):
    world.api.on("/", [reply(), CLOSE])
    port = Port(world, world.api.port)
    connection = await port.used()
    await asyncio.sleep(0.2)
    connection.send(Request("GET", port.url, []), TransportOptions(8192))
    with pytest.raises(StepError) as error:
        await asyncio.wait_for(read(connection), 5)
    assert error.value.code is Code.CONNECTION_LOST


async def test_the_pool_asks_the_kernel_whether_the_server_has_closed(world):
    port, pool = Port(world, world.api.port), ConnectionPool()
    addresses = await port.addresses()
    pool.release(await port.used())
    world.api.drop_connections()  # and the loop has no turn in which to notice
    assert pool.take(addresses, port.tls, may_repeat=True) is None
    assert pool.idle_count == 0


async def test_a_write_gets_only_a_fresh_connection_and_leaves_the_others_for_reads(world):
    port, pool = Port(world, world.api.port), ConnectionPool()
    connections = [await port.used() for _ in range(3)]
    for connection in connections:
        pool.release(connection)
        connection.idle_since -= 2
    assert pool.take(await port.addresses(), port.tls, may_repeat=False) is None
    assert pool.take(await port.addresses(), TlsSettings(TrustStore("")), may_repeat=True) is None
    assert pool.take(await port.addresses(), port.tls, may_repeat=True) is connections[1]
    connections[1].abort()
    pool.close()
    assert pool.idle_count == 0


async def test_idle_connections_are_swept(world, monkeypatch):
    monkeypatch.setattr("stepguard.http.client.MAX_IDLE_SECONDS", 0.06)
    pool, connection = ConnectionPool(), await Port(world, world.api.port).used()
    pool.release(connection)
    assert pool.idle_count == 1
    await asyncio.sleep(0.3)
    assert (pool.idle_count, connection.is_quiet()) == (0, False)


async def test_a_failed_connection_is_freed_without_the_cycle_collector(world, request):
    world.api.on("/", b"nonsense")
    gc.disable()
    request.addfinalizer(gc.enable)
    connection = await Port(world, world.api.port).send()
    with pytest.raises(StepError):
        await read(connection)
    remains = weakref.ref(connection)
    del connection
    await asyncio.sleep(0.05)
    assert remains() is None
