import itertools
import signal
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPSConnection

import pytest
import trustme
import yaml

from tests.support.api import reply
from tests.support.ports import eventually
from tests.support.process import GatewayProcess, make_step, write_policy
from tests.support.world import TOKEN


def code(result):
    return result.get("error", {}).get("code")


class Mount:
    """A folder that changes as the kubelet changes a mounted ConfigMap or Secret."""

    def __init__(self, folder):
        self.folder, self._versions = folder, itertools.count()
        folder.mkdir()

    def publish(self, files):
        data = self.folder / "..data"
        old = data.resolve() if data.exists() else None
        new = self.folder / f"..{next(self._versions)}"
        new.mkdir()
        for name, text in files.items():
            (new / name).write_text(text)
        (self.folder / "..data_tmp").symlink_to(new.name)
        (self.folder / "..data_tmp").replace(data)
        for name in files:
            if not (self.folder / name).is_symlink():
                (self.folder / name).symlink_to(f"..data/{name}")
        if old:
            for file in old.iterdir():
                file.unlink()
            old.rmdir()


def test_link_swaps_under_load_fail_no_step_and_mix_nothing(world, request):
    mount, network = Mount(world.folder / "mount"), world.policy()["network"]

    def publish(version):
        """Each version names itself in the policy and in both of its secrets."""
        keys = {f"X-One-{version}": {"file": "one"}, "X-Two": {"file": "two"}}
        credential = {"type": "headers", "headers": keys, "origins": [world.api.url]}
        policy = {"version": 1, "network": network, "credentials": {"pair": credential}}
        mount.publish(
            {"one": f"secret-one-{version}", "policy.yaml": yaml.dump(policy), "two": f"secret-two-{version}"}
        )

    publish(0)
    gateway, done = GatewayProcess(mount.folder / "policy.yaml").start(), threading.Event()
    request.addfinalizer(gateway.stop)

    def load():
        steps = itertools.takewhile(lambda _: not done.is_set(), range(20_000))
        return [code(gateway.step(world.api.url, connection_id="pair")) for _ in steps]

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load) for _ in range(3)]
        try:
            for version in range(1, 41):
                publish(version)
                gateway.process.send_signal(signal.SIGHUP)
                done.wait(0.2 if version % 4 == 0 else 0.002)
            eventually(lambda: "x-one-40" in world.api.requests[-1].headers)
        finally:
            done.set()
        assert {outcome for each in loads for outcome in each.result()} == {None}
    versions = set()
    for seen in world.api.requests:
        version = seen.headers["x-two"].removeprefix("secret-two-")
        assert seen.headers.get(f"x-one-{version}") == f"secret-one-{version}"
        versions.add(version)
    assert len(versions) > 2
    assert gateway.metric("policy_reload_ok") == 1


def test_a_bad_policy_keeps_the_last_good_one_and_secrets_still_rotate(world):
    rules = [{"name": "no-other", "action": "deny", "hosts": ["other.test"]}]
    gateway = world.gateway(world.policy(rules=rules))
    (world.folder / "policy.yaml").write_text("version: 1\nrules: oops\n")
    eventually(lambda: gateway.metric("policy_reload_ok") == 0)
    gateway.logs("policy.yaml:2: rules: Expected a list")
    assert code(gateway.step(world.other.url)) == "policy_denied"

    (world.folder / "crm-token").unlink()
    eventually(lambda: code(gateway.step(world.api.url, connection_id="crm")) == "credential_unavailable")
    assert gateway.metric("credential_ready", credential="crm") == 0
    assert gateway.step(world.api.url, connection_id="search")["ok"]

    write_policy(world.folder, world.policy())
    eventually(lambda: gateway.metric("policy_reload_ok") == 1)
    assert gateway.step(world.other.url)["ok"]
    assert gateway.step(world.api.url, connection_id="crm")["ok"]


def test_a_just_rotated_secret_is_still_redacted(world):
    gateway = world.gateway()
    url = world.api.on("/echo", lambda seen: reply({"old": TOKEN, "new": seen.headers["authorization"]}))
    world.secret("crm-token", "the-next-token")

    def rotated():
        result = gateway.step(url, connection_id="crm")
        return world.api.requests[-1].headers["authorization"] == "Bearer the-next-token" and result

    assert eventually(rotated)["output"]["body"] == {"old": "REDACTED", "new": "Bearer REDACTED"}


def test_withdrawn_roots_and_exceptions_retire_pooled_connections(world):
    gateway = world.gateway()
    assert gateway.step(world.api.url)["ok"]
    trustme.CA().cert_pem.write_to_path(world.ca_file)
    eventually(lambda: code(gateway.step(world.api.url)) == "tls_failed")
    policy = world.policy()
    del policy["network"]["private_exceptions"]
    write_policy(world.folder, policy)
    eventually(lambda: code(gateway.step(world.api.url)) == "address_refused")


def test_the_state_store_cannot_move_under_a_running_gateway(world):
    gateway = world.gateway()
    write_policy(world.folder, world.policy(state={"url": "sqlite:///state.db"}))
    eventually(lambda: gateway.metric("policy_reload_ok") == 0)
    gateway.logs("Restart the gateway")


def test_the_door_serves_tls_and_its_certificate_rotates(world):
    def issue():
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            world.folder / "door.pem"
        )
        authority.configure_trust(context)
        return context

    def accepts(context):
        with closing(HTTPSConnection("127.0.0.1", gateway.port, context=context, timeout=10)) as connection:
            try:
                connection.request("POST", "/v1/steps", f'{{"parameters": {{"url": "{world.api.url}"}}}}')
            except ssl.SSLCertVerificationError:
                return False
            return connection.getresponse().read().startswith(b'{"ok":true')

    first = issue()
    gateway = world.gateway(world.policy(tls={"cert_file": "door.pem", "key_file": "door.pem"}))
    assert accepts(first)
    assert gateway.metric("certificate_expiry_timestamp_seconds", certificate="door") > 0
    with pytest.raises(ConnectionError):
        gateway.step(world.api.url)
    second = issue()
    eventually(lambda: accepts(second))
    assert not accepts(first)


@pytest.mark.parametrize("withdrawn", ["secret", "origin"])
def test_a_revoked_credential_goes_out_on_no_further_retry(world, withdrawn):
    gateway, policy = world.gateway(), world.policy()

    def revoke(_):
        if withdrawn == "secret":
            (world.folder / "crm-token").unlink()
        else:
            policy["credentials"]["crm"]["origins"] = [world.other.url]
            write_policy(world.folder, policy)
        gateway.process.send_signal(signal.SIGHUP)
        eventually(lambda: not gateway.post(make_step(world.api.url, connection_id="crm"))[1].get("ok"))
        return reply(status=503)

    url = world.api.on("/x", revoke, reply())
    result = gateway.step(url, connection_id="crm", retry={"on_status": [503], "delay_seconds": 0.01})
    assert (code(result), result["delivery"], result["attempts"]) == ("credential_unavailable", "answered", 1)
