"""Both clients against a real gateway, behind a relay that loses responses."""

import asyncio
import json
import logging
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from stepguard.steps.result import Result as GatewayResult
from stepguard_client import AsyncClient, Client, Result, StepguardError
from tests.support.api import CLOSE, reply
from tests.support.manual import blocks
from tests.support.outside import ROOT
from tests.support.ports import eventually, free_port
from tests.support.process import make_step, stepguard
from tests.support.world import World

CALLER_TOKEN = "runner-token-Xk29dLq07Pz4"
OVERLOADED = {"status": 503, "code": "overloaded", "detail": "Retry later.", "request_id": "1"}


class Relay:
    """Passes connections on. Each of `faults` gives the bytes to send in place of one response."""

    def __init__(self, port):
        self.port = port
        self.faults = []
        self.submissions = 0
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self.listener.accept()[:1], daemon=True).start()

    def _serve(self, runner):
        with suppress(OSError), runner, socket.create_connection(("127.0.0.1", self.port)) as gateway:
            threading.Thread(target=self._forward, args=(runner, gateway), daemon=True).start()
            while data := gateway.recv(2**16):
                if self.faults:
                    runner.sendall(self.faults.pop(0)(data))
                    break
                runner.sendall(data)
            runner.shutdown(socket.SHUT_RDWR)

    def _forward(self, runner, gateway):
        with suppress(OSError):
            while data := runner.recv(2**16):
                self.submissions += data.count(b"POST /v1/steps")
                gateway.sendall(data)


def cut(_):
    return b""


@pytest.fixture
def own_world(tmp_path):
    world = World(tmp_path)
    yield world
    world.close()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("client"))
    yield world, world.gateway()
    world.close()


@pytest.fixture
def api(shared):
    shared[0].reset()
    return shared[0].api


@pytest.fixture
def relay(shared):
    relay = Relay(shared[1].port)
    yield relay
    relay.listener.shutdown(socket.SHUT_RDWR)
    relay.listener.close()


@pytest.fixture(params=["sync", "async"])
def run(request):
    def run_sync(url, step, timeout=None, **settings):
        with Client(url, **settings) as client:
            return client.run(step, timeout=timeout)

    async def run_async(url, step, timeout=None, **settings):
        async with AsyncClient(url, **settings) as client:
            return await client.run(step, timeout=timeout)

    return run_sync if request.param == "sync" else lambda *a, **k: asyncio.run(run_async(*a, **k))


@pytest.fixture
def payment(api, request):
    return make_step(f"{api.url}/pay", method="POST", operation_id=request.node.name)


def error_of(call, *arguments, **options):
    with pytest.raises(StepguardError) as raised:
        call(*arguments, **options)
    return raised.value


def verdict(error):
    return error.code, error.delivery, error.retryable


def test_a_number_too_long_for_int_does_not_lose_the_result(run, relay, api):
    url = api.on("/n", reply(f"[{'7' * 5000}, 7]", content_type="application/json"))
    long, short = run(relay.url, make_step(url))["output"]["body"]
    assert (str(long), type(short)) == ("7" * 5000, int)


def test_a_step_ignores_proxy_variables(run, relay, api, monkeypatch):
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("STEPGUARD_URL", relay.url)
    assert run(None, make_step(api.url), retry_seconds=0)["output"]["body"] == {"ok": True}


@pytest.mark.parametrize(
    "fault",
    [
        cut,
        lambda data: data[:-5],
        lambda _: reply("upstream reset", 503, {"Retry-After": 0}),
        lambda _: reply({"status": 503, "detail": "gone"}, 503, content_type="application/problem+json"),
        lambda _: reply({"ok": True}),
        lambda _: reply(status=307, headers={"Location": "/v1/steps"}),
    ],
    ids=["cut", "half", "proxy's 503", "proxy's problem", "another 200", "redirect"],
)
def test_a_lost_write_is_not_submitted_again(run, relay, api, fault):
    relay.faults = [fault]
    error = error_of(run, relay.url, make_step(api.url, method="POST"), durable_journal=True)
    assert verdict(error) == ("gateway_lost", "unknown", False)
    assert (relay.submissions, len(api.requests)) == (1, 1)


def test_the_command_submits_once(relay, api, payment):
    relay.faults = [cut]
    done = stepguard("run", "-", "--gateway", relay.url, input=json.dumps(payment))
    assert (done.returncode, relay.submissions) == (1, 1)
    assert "may have been carried out" in done.stderr


def test_a_lost_read_is_submitted_again(run, relay, api):
    relay.faults = [cut]
    assert run(relay.url, make_step(api.url, method="get"))["ok"]
    assert len(api.requests) == 2


def test_a_lost_idempotent_write_keeps_its_key(run, relay, api, payment):
    payment["parameters"] |= {"idempotent": True, "idempotency_key_header": "Idempotency-Key"}
    relay.faults = [cut]
    assert run(relay.url, payment)["replayed"]
    del payment["operation_id"]
    relay.faults = [cut]
    assert not error_of(run, relay.url, payment).retryable
    assert len(api.requests) == 2


@pytest.mark.parametrize("durable", [True, False])
def test_a_write_is_carried_out_once_across_a_crash(run, own_world, relay, durable):
    gateway = own_world.gateway(own_world.policy(**{} if durable else {"state": {"url": "memory:"}}))
    relay.port = gateway.port
    restarted = threading.Event()

    def crash(_):
        gateway.process.kill()
        gateway.process.wait()
        gateway.start()
        restarted.set()
        return b""

    relay.faults = [crash]
    step = make_step(own_world.api.url, method="POST", operation_id="pay-1")
    if durable:
        assert run(relay.url, step, durable_journal=True)["replayed"]
    else:
        assert verdict(error_of(run, relay.url, step)) == ("gateway_lost", "unknown", False)
    assert restarted.is_set()
    assert len(own_world.api.requests) == 1


@pytest.mark.parametrize("durable", [True, False])
def test_a_job_is_started_once_across_a_drain(own_world, durable):
    api = own_world.api
    gateway = own_world.gateway(own_world.policy(**{} if durable else {"state": {"url": "memory:"}}))
    api.on("/job", reply(status=202))
    url = api.on("/start", reply(status=202, headers={"Location": "/job"}))
    step = make_step(url, method="POST", operation_id="export", poll={"interval_seconds": 0.1})
    with (
        Client(gateway.url, durable_journal=durable, retry_seconds=90) as client,
        ThreadPoolExecutor() as pool,
    ):
        running = pool.submit(client.run, step)
        eventually(lambda: len(api.requests) > 1)
        gateway.process.terminate()
        gateway.process.wait(60)
        if durable:
            api.on("/job", reply({"done": True}))
            gateway.start()
            assert running.result()["output"]["body"] == {"done": True}
        else:
            assert verdict(running.exception()) == ("shutting_down", "answered", False)
    assert [seen.method for seen in api.requests].count("POST") == 1


def test_a_refusal_does_not_hide_an_earlier_lost_write(run, relay, payment):
    refusal = reply(OVERLOADED, 503, {"Retry-After": 3600}, "application/problem+json")
    relay.faults = [cut, lambda _: refusal]
    error = error_of(run, relay.url, payment, durable_journal=True)
    assert verdict(error) == ("overloaded", "unknown", True)
    assert error.retry_after_seconds == 3600
    assert "An earlier one may have been carried out" in str(error)


def test_a_write_waits_for_a_gateway_that_is_starting(own_world):
    gateway = own_world.gateway(wait=False)
    with Client(gateway.url, retry_seconds=90) as client:
        assert client.run(make_step(own_world.api.url, method="POST"))["ok"]
    assert len(own_world.api.requests) == 1


def test_a_gateway_that_stays_away_is_left_to_the_engine(run, payment):
    error = error_of(run, f"http://127.0.0.1:{free_port()}", payment, retry_seconds=0.5)
    assert verdict(error) == ("gateway_unreachable", "not_sent", True)


def test_a_gateway_without_a_journal_sends_nothing(own_world):
    gateway = own_world.gateway(env={"STEPGUARD_EPHEMERAL_DISK": "true"})
    step = make_step(own_world.api.url, method="POST", operation_id="pay-1")
    with Client(gateway.url, retry_seconds=2) as client:
        error = error_of(client.run, step)
    assert (error.problem["status"], error.delivery, error.retryable) == (503, "not_sent", True)
    assert own_world.api.requests == []


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (CLOSE, ("connection_lost", "unknown", False)),
        (reply(status=500), ("error_status", "answered", False)),
        (reply(status=429), ("error_status", "answered", True)),
    ],
    ids=["lost", "failed", "declined"],
)
def test_a_providers_failure_is_left_to_the_engine(run, relay, api, payment, response, expected):
    api.on("/pay", response)
    error = error_of(run, relay.url, payment, durable_journal=True)
    assert verdict(pickle.loads(pickle.dumps(error))) == expected
    assert (relay.submissions, len(api.requests)) == (1, 1)


def test_a_timeout_is_an_unknown_write(run, relay, api, payment):
    release = threading.Event()
    api.on("/pay", lambda _: release.wait(30) and reply())
    error = error_of(run, relay.url, payment, timeout=0.3)
    release.set()
    assert verdict(error) == ("gateway_timeout", "unknown", False)
    assert run(relay.url, payment)["ok"]
    assert len(api.requests) == 1


def test_wrong_arguments_send_nothing(run, relay, payment):
    with pytest.raises(TypeError, match="as a dict"):
        run(relay.url, json.dumps(payment))
    with pytest.raises(ValueError, match="above 0"):
        run(relay.url, payment, timeout=0)
    assert relay.submissions == 0
    assert run(relay.url, payment, timeout=float("inf"))["ok"]


def test_an_invalid_step_names_its_faults(run, relay, api):
    error = error_of(run, relay.url, make_step(api.url, timeout_seconds="soon", retry=3, poll=1))
    assert (error.problem["status"], error.delivery, error.retryable) == (422, "not_sent", False)
    assert "timeout_seconds" in str(error)


async def test_preview_and_validate_send_nothing(relay, api, payment):
    async with AsyncClient(f"{relay.url}/v1/steps/") as client:
        assert (await client.preview(payment))["request"]["method"] == "POST"
        assert (await client.validate([payment]))["origins"] == [api.url]
    assert api.requests == []


def test_tls_a_rotating_token_and_connections(own_world, caplog):
    caplog.set_level(logging.DEBUG)
    world = own_world
    certificate = world.authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(world.folder / "door.pem")
    certificate.private_key_pem.write_to_path(world.folder / "door.key")
    mailer = {"type": "bearer", "secret": {"connection": "key"}, "origins": [world.api.url]}
    policy = world.policy(
        tls={"cert_file": "door.pem", "key_file": "door.key"},
        callers={"runner": {"token": world.secret("runner", CALLER_TOKEN), "manages": ["runner"]}},
        providers={"mailer": mailer},
        state={"url": "sqlite:///state.db", "key": world.secret("state-key", "k3" * 24)},
    )
    url = world.gateway(policy).url.replace("http:", "https:")
    step = make_step(world.api.url, connection_id="a@b")
    with Client(url, token=CALLER_TOKEN, retry_seconds=0) as client:
        assert "CERTIFICATE_VERIFY_FAILED" in str(error_of(client.run, step))

    token_file = world.folder / "projected"
    token_file.write_text("expired")
    with Client(url, token_file=token_file, ca_file=world.ca_file) as client:
        assert error_of(client.run, step).problem["status"] == 401
        token_file.write_text(f"{CALLER_TOKEN}\nsecond line")
        with pytest.raises(ValueError, match=r"^The caller's token must be one line of printable ASCII\.$"):
            client.run(step)
        token_file.write_bytes(f"\ufeff{CALLER_TOKEN}\r\n".encode())

        for name in ("a@b", "c"):
            client.put_connection("runner", name, provider="mailer", secrets={"key": "mail-key-81Hd0s"})
        assert client.run(step)["ok"]
        assert client.get_connection("runner", "a@b")["status"] == "ready"
        first = client.list_connections("runner", limit=1)
        assert client.list_connections("runner", after=first["next"])["connections"][0]["id"] == "c"
        consent = error_of(client.authorize_connection, "runner", "c", provider="no", redirect_uri=url)
        assert [fault["code"] for fault in consent.problem["errors"]] == ["unknown_provider"]
        assert "state" in str(error_of(client.complete_connection, "runner", "c", state="s", code="c"))
        assert client.delete_connection("runner", "c")["id"] == "c"
        assert error_of(client.get_connection, "runner", "c").problem["status"] == 404
        assert error_of(client.delete_connection, "runner", "a@b?x").problem["status"] == 422
        with pytest.raises(ValueError, match="cannot be empty"):
            client.get_connection("runner", "")
    assert "/v1/steps" in caplog.text
    assert CALLER_TOKEN not in caplog.text


@pytest.mark.parametrize("url", ["127.0.0.1:8470", "ftp://127.0.0.1", "http://me:secret@127.0.0.1"])
def test_a_wrong_url_is_refused(url):
    with pytest.raises(ValueError, match="Write the gateway's URL"):
        Client(url)


def test_the_result_type_has_the_gateways_keys():
    assert set(Result.__annotations__) == set(GatewayResult.__struct_fields__)


def test_the_manuals_examples_run(relay, api, monkeypatch, capsys):
    monkeypatch.setenv("STEPGUARD_URL", relay.url)
    for example in blocks((ROOT / "docs/python-client.md").read_text(), "python"):
        exec(example.replace("https://api.example.com", api.url), {})
    assert capsys.readouterr().out == "200\n"
