"""The CA in a running gateway, and `stepguard env`."""

import os
import shlex

import trustme

from tests.e2e.proxy.rig import Door
from tests.support.ports import eventually
from tests.support.process import stepguard, write_policy


def mount(folder, version, authority):
    """As the kubelet does."""
    (data := folder / version).mkdir(parents=True)
    authority.cert_pem.write_to_path(data / "tls.crt")
    authority.private_key_pem.write_to_path(data / "tls.key")
    (folder / "..next").symlink_to(version)
    (folder / "..next").replace(folder / "..data")
    for name in ("tls.crt", "tls.key"):
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    return str(data / "tls.crt")


def env(folder, policy, *arguments, **variables):
    done = stepguard(
        "env", "--policy", write_policy(folder, policy), *arguments, env={"PATH": os.defpath, **variables}
    )
    return dict(word.split("=", 1) for word in shlex.split(done.stdout) if word != "export"), done


def test_a_mounted_ca_is_renewed_in_place(world):
    first = mount(world.folder / "ca", "..1", trustme.CA())
    door = Door(world)
    door.ca = first
    assert door.get(world.api.url).ok
    assert door.gateway.metric("certificate_expiry_timestamp_seconds", certificate="proxy_ca") > 2e9
    second = mount(world.folder / "ca", "..2", trustme.CA())
    eventually(lambda: door.curl(world.api.url).returncode == 60)
    assert "may not trust" in door.record_with(outcome="tls_failed")["cause"]
    door.ca = second
    (world.folder / "ca/tls.key").write_text("damaged")
    eventually(lambda: "keeps its last good CA" in door.gateway.stderr)
    assert door.get(world.api.url).ok


def test_an_unusable_folder_stops_start_up(world):
    gateway = world.gateway(world.policy(proxy={"ca_dir": "crm-token/ca"}), proxy=True, wait=False)
    assert gateway.process.wait(60) == 2
    assert "proxy.ca_dir: " in gateway.stderr
    assert "Not a directory" in gateway.stderr


def test_env_finds_the_ca_that_the_gateway_made_by_default(world):
    state = {"XDG_STATE_HOME": str(world.folder / "state")}
    door = Door(world, world.policy(proxy={}), env=state)
    variables, _ = env(world.folder, world.policy(), STEPGUARD_PROXY=f":{door.address[1]}", **state)
    door.url, door.ca = variables["HTTPS_PROXY"], variables["SSL_CERT_FILE"]
    assert door.get(world.api.url).ok


def test_env_puts_a_callers_token_in_the_url(tmp_path):
    policy = {"callers": {"acme": {"token": {"env": "ACME"}}}, "proxy": {"ca_dir": "my ca"}}
    variables, _ = env(tmp_path, policy, "--proxy", "gateway.test:8472", STEPGUARD_TOKEN="a@b/$c'")
    assert variables["https_proxy"] == "http://stepguard:a%40b%2F%24c%27@gateway.test:8472"
    assert variables["NODE_EXTRA_CA_CERTS"] == str(tmp_path / "my ca" / "ca.pem")
    for address, advice in (
        ("gateway.test:8472", "Set STEPGUARD_TOKEN"),
        ("gateway.test", "a host and a port"),
    ):
        _, done = env(tmp_path, policy, "--proxy", address)
        assert (done.returncode, done.stdout) == (2, "")
        assert advice in done.stderr
