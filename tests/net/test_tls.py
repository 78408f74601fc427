import asyncio
import socket
import ssl
import threading

import pytest
import trustme

from stepguard.errors import Code, StepError
from stepguard.messages import ClientCertificate
from stepguard.net.tls import Handshaker, TrustStore


def client_certificate():
    leaf = trustme.CA().issue_cert("client.test")
    return ClientCertificate(leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes())


@pytest.fixture
def builds(monkeypatch):
    """The thread of each build. Those with a client certificate wait for `builds.gate`."""
    build = TrustStore._new_context

    def watched(store, certificate):
        watched.threads.append(threading.current_thread())
        assert certificate is None or watched.gate.wait(30)
        return build(store, certificate)

    watched.threads = []
    watched.gate = threading.Event()
    monkeypatch.setattr(TrustStore, "_new_context", watched)
    return watched


async def test_contexts_are_built_once_off_the_loop_and_the_default_one_does_not_queue(builds):
    store = TrustStore("")
    certificates = [client_certificate() for _ in range(3)]
    waiting = [asyncio.create_task(store.load_context(each)) for each in certificates * 10]
    await asyncio.sleep(0)
    waiting[0].cancel()
    assert await store.load_context(None) is await store.load_context(None)
    assert not any(each.done() for each in waiting[1:])
    builds.gate.set()
    assert set(await asyncio.gather(*waiting[1:])) == {
        await store.load_context(each) for each in certificates
    }
    assert len(builds.threads) == 4
    assert threading.current_thread() not in builds.threads


async def test_a_key_that_is_not_the_certificates_own_is_named():
    mismatched = ClientCertificate(client_certificate().chain_pem, client_certificate().key_pem)
    with pytest.raises(StepError, match="certificate and its key") as error:
        await TrustStore("").load_context(mismatched)
    assert error.value.code is Code.CREDENTIAL_UNAVAILABLE


async def test_a_slow_handshake_holds_up_neither_the_loop_nor_another_host(monkeypatch):
    authority = trustme.CA()
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("slow.test", "quick.test").configure_cert(server_context)
    trust = await TrustStore(authority.cert_pem.bytes().decode()).load_context(None)
    gate = threading.Event()
    do_handshake = ssl.SSLSocket.do_handshake

    def held_up(sock):
        assert sock.server_hostname != "slow.test" or gate.wait(30)
        do_handshake(sock)

    monkeypatch.setattr(ssl.SSLSocket, "do_handshake", held_up)
    client = Handshaker()
    server = Handshaker()

    async def connect(host):
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        theirs.setblocking(False)
        ours, theirs = await asyncio.gather(
            client.start_tls(ours, trust, host), server.start_tls(theirs, server_context, None)
        )
        with ours, theirs:
            return ours.version()

    slow = asyncio.gather(*map(connect, ["slow.test"] * 5))
    assert await asyncio.wait_for(connect("quick.test"), 10) == "TLSv1.3"
    assert not slow.done()
    gate.set()
    assert await slow == ["TLSv1.3"] * 5
