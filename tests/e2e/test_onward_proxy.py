"""`network.proxy`, against a real tinyproxy."""

import json
import re
import socket
import subprocess
from base64 import b64encode
from contextlib import contextmanager, suppress

import pytest

from tests.e2e.proxy.rig import Door, head, read_answer
from tests.support.api import reply, server_context
from tests.support.outside import program
from tests.support.ports import eventually, free_port
from tests.support.process import stepguard, write_policy

PASSWORD = "pw-Tq81xKd93mW7f"


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


class Tinyproxy:
    def __init__(self, world):
        self.world = world
        self.port = free_port()
        self._log = world.folder / "tinyproxy.log"

    @contextmanager
    def running(self, *lines):
        config = self.world.folder / "tinyproxy.conf"
        settings = [
            f"Port {self.port}",
            "Listen 127.0.0.1",
            "LogLevel Connect",
            f"BasicAuth robot {PASSWORD}",
        ]
        config.write_text("\n".join([*settings, f'LogFile "{self._log}"', *lines, ""]))
        with subprocess.Popen([program("tinyproxy"), "-d", "-c", config]) as process:
            try:
                eventually(lambda: is_listening(self.port))
                yield
            finally:
                process.kill()

    def policy(self, password=PASSWORD, **sections):
        policy = self.world.policy(**sections)
        source = self.world.secret("proxy-password", password)
        url = f"http://proxy.test:{self.port}"
        policy["network"]["proxy"] = {"url": url, "username": "robot", "password": source}
        return policy

    def targets(self):
        return re.findall(r"CONNECT (\S+) HTTP", self._log.read_text())


@pytest.fixture
def proxy(world):
    return Tinyproxy(world)


def test_steps_tokens_the_door_and_tunnels_all_connect_to_the_checked_address(world, proxy):
    tokens = world.server("tokens.test")
    pinned = world.server("pinned.test")
    policy = proxy.policy(rules=[{"name": "t", "action": "allow", "hosts": ["pinned.test"], "tunnel": True}])
    policy["credentials"]["oauth"] = {
        "type": "oauth2_client_credentials",
        "token_url": tokens.on("/token", reply({"access_token": "t" * 30, "token_type": "Bearer"})),
        "client_id": "flows",
        "client_secret": world.secret("client", "c" * 30),
        "origins": [world.api.url],
    }
    with proxy.running():
        door = Door(world, policy)
        assert door.gateway.step(world.api.url, connection_id="oauth")["ok"]
        assert door.get(world.other.url).status_code == 200
        with door.secure(pinned, ca=world.ca_file) as sock:
            sock.sendall(head(pinned))
            assert read_answer(sock).status == 200
    servers = (tokens, world.api, world.other, pinned)
    assert proxy.targets() == [f"127.0.0.1:{server.port}" for server in servers]
    assert [server.connections for server in servers] == [1] * 4
    assert [server.requests[0].server_name for server in servers] == [server.name for server in servers]
    assert "proxy-authorization" not in world.api.requests[0].headers


def test_the_guard_and_the_certificate_are_still_checked(world, proxy):
    impostor = world.server("api.test", server_context(world.authority, "elsewhere.test"))
    with proxy.running():
        gateway = world.gateway(proxy.policy())
        assert gateway.step(f"https://proxy.test:{proxy.port}/")["error"]["code"] == "address_refused"
        assert gateway.step(impostor.url, method="POST")["error"]["code"] == "tls_failed"
    assert set(proxy.targets()) == {f"127.0.0.1:{impostor.port}"}


def test_the_next_address_is_tried(world, proxy):
    server = world.server("two.test", address="127.0.0.2")
    world.dns.records["two.test"] = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
    with proxy.running():
        gateway = world.gateway(proxy.policy())
        result = gateway.step(server.url, method="POST")
    assert gateway.record(result)["hops"][0]["address"] == "127.0.0.2"
    assert (result["ok"], result["attempts"]) == (True, 1)


def test_a_refusal_names_its_cause_and_no_address_and_nothing_goes_around(world, proxy):
    world.ports.append(free_port())
    gateway = world.gateway(proxy.policy())

    def refusal(url):
        result = gateway.step(url, method="POST", retry={"max_attempts": 1})
        assert result["delivery"] == "not_sent"
        assert "127.0.0" not in json.dumps(result)
        return "{code}: {message}".format(**result["error"])

    assert refusal(world.api.url).startswith("connect_failed: Cannot connect to the onward proxy")
    with proxy.running(f"ConnectPort {world.ports[-1]}"):
        assert refusal(world.api.url).startswith("policy_denied: The onward proxy denies")
        closed = f"https://api.test:{world.ports[-1]}/"
        assert refusal(closed).startswith("connect_failed: The onward proxy cannot connect")
    assert world.api.connections == 0


def test_a_proxy_that_is_down_opens_no_breaker(world, proxy):
    gateway = world.gateway(proxy.policy(rules=[{"name": "all", "action": "allow", "breaker": True}]))
    codes = {gateway.step(world.api.url, retry={"max_attempts": 1})["error"]["code"] for _ in range(8)}
    assert codes == {"connect_failed"}
    with proxy.running():
        assert gateway.step(world.api.url)["ok"]


def test_the_password_rotates_and_never_shows(world, proxy):
    wrong = "old-Zq81xKd93mW7f"
    world.api.on("/", reply(headers={"Connection": "close"}))
    with proxy.running():
        gateway = world.gateway(proxy.policy(wrong))
        results = []

        def outcome():
            results.append(gateway.step(world.api.url, retry={"max_attempts": 1}))
            return results[-1].get("error", {}).get("message", "ok")

        assert "refused the login" in outcome()
        world.secret("proxy-password", PASSWORD)
        eventually(lambda: outcome() == "ok")
        (world.folder / "policy.yaml").write_text("broken: [")
        (world.folder / "proxy-password").unlink()
        eventually(lambda: "password is missing" in outcome())
    shown = json.dumps(results) + gateway.stdout + gateway.stderr + gateway.metrics_text()
    for password in (wrong, PASSWORD):
        assert password not in shown
        assert b64encode(f"robot:{password}".encode()).decode() not in shown


def test_the_password_may_be_sealed_to_its_proxy(world, proxy):
    public_key = world.folder / "public.key"
    public_key.write_text(stepguard("keygen", world.folder / "private.key").stdout)
    policy = proxy.policy(secrets={"sealing_keys": ["private.key"]})
    path = write_policy(world.folder, policy)
    sealed = stepguard("seal", "robot", "--proxy", "--policy", path, "--key", public_key, input=PASSWORD)
    policy["network"]["proxy"]["password"] = {"sealed": sealed.stdout.strip()}
    with proxy.running():
        gateway = world.gateway(policy)
        assert gateway.step(world.api.url)["ok"]
        policy["network"]["proxy"]["url"] = f"http://another.test:{proxy.port}"
        write_policy(world.folder, policy)
        assert gateway.logs("network.proxy.password is unavailable")


def test_start_up_says_that_https_proxy_is_ignored(world):
    gateway = world.gateway(env={"HTTPS_PROXY": f"http://robot:{PASSWORD}@127.0.0.1:{world.other.port}"})
    assert gateway.step(world.api.url)["ok"]
    gateway.logs("HTTPS_PROXY is set, and is ignored")
    assert (world.other.connections, PASSWORD in gateway.stderr) == (0, False)


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"url": "https://proxy.test:3128"}, "Write http://"),
        ({"url": "http://proxy.test"}, "a host and a port"),
        ({"url": f"http://robot:{PASSWORD}@proxy.test:3128"}, "use username and password"),
        ({"username": "robot"}, "both username and password"),
        ({"username": "robot", "password": PASSWORD}, "{file: PATH}"),
    ],
)
def test_a_wrong_setting_names_the_fix(tmp_path, settings, fix):
    path = write_policy(tmp_path, {"network": {"proxy": {"url": "http://proxy.test:3128", **settings}}})
    done = stepguard("check", path)
    assert done.returncode != 0
    assert fix in done.stdout + done.stderr
    assert PASSWORD not in done.stdout + done.stderr
