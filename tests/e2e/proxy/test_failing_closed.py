"""Neither a bug nor mitmdump's options and addons let anything out unchecked, or print a secret."""

import psutil
import pytest

from tests.e2e.proxy.rig import SELECT, Door
from tests.support.api import reply
from tests.support.ports import eventually
from tests.support.world import QUERY_KEY, TOKEN

# Whichever function the file `fault` names raises, and quotes a secret as it does.
FAULTS = """
import pathlib, pkgutil
def wrap(name):
    owner_name, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    real = getattr(owner, attribute)
    def faulty(*arguments, **options):
        if pathlib.Path({switch!r}).read_text() == name:
            raise RuntimeError(pathlib.Path({secret!r}).read_text())
        return real(*arguments, **options)
    setattr(owner, attribute, faulty)
for name in {names!r}:
    wrap(name)
"""
BEFORE_SENDING = [
    "stepguard_mitm.proxy_door.RequestContext",
    "stepguard_mitm.stream.read_head",
    "stepguard_mitm.connect.has_one_verdict",
    "stepguard_mitm.connect.check_server_name",
    "stepguard_mitm.certificate_cache.CertificateCache.accept",
    "stepguard_mitm.layers.Tls.receive_data",
    "stepguard.server.proxy.forward.check_request",
    "stepguard.upstream.limiter.Limiter.wait_for_turn",
    "stepguard.runtime.budget.Budget.admit",
    "stepguard.policy.policy.Policy.credential_for",
    "stepguard.policy.rules.Rulebook.judge",
    "stepguard.net.guard.Guard.check",
    "stepguard.policy.policy.HeaderRules.strip",
    "stepguard.credentials.placement.Placement.put_on",
    "stepguard.http.client.ConnectionPool.take",
]
AFTER_SENDING = [
    "stepguard.redaction.bodies.BodyRedactor.redact",
    "stepguard.redaction.redactor.Redactor.stream",
    "stepguard.redaction.redactor.StreamRedactor.feed",
    "stepguard_mitm.stream.Stream.respond",
]


def test_a_bug_at_any_stage_lets_nothing_out(world):
    (switch := world.folder / "fault").write_text("")
    names = BEFORE_SENDING + AFTER_SENDING
    prelude = FAULTS.format(switch=str(switch), secret=str(world.folder / "crm-token"), names=names)
    rate = {"name": "all", "action": "allow", "rate": {"per_second": 1000}}
    door = Door(world, world.policy(rules=[rate]), prelude=prelude)
    url = world.api.on("/", reply(TOKEN, headers={"X-Echo": TOKEN}))
    for name in names:
        switch.write_text(name)
        bugs, sent = door.gateway.stderr.count(" a bug"), len(world.api.requests)
        done = door.curl("-i", "--fail-with-body", "--max-time", 10, "-H", f"{SELECT}: crm", "-d", "1", url)
        assert done.returncode not in (0, 28), name
        eventually(lambda bugs=bugs: door.gateway.stderr.count(" a bug") > bugs)
        assert len(world.api.requests) - sent == (name in AFTER_SENDING), name
        assert TOKEN not in done.stdout.decode() + door.gateway.stderr + door.gateway.stdout, name
        assert name in BEFORE_SENDING or b"not_sent" not in done.stdout
    switch.write_text("")
    assert door.get(url, "crm").text == "*" * len(TOKEN)
    assert door.gateway.metric("in_flight") == 0


@pytest.mark.parametrize("is_reckless", [False, True])
def test_mitmdumps_options_and_addons_change_nothing(world, is_reckless):
    api, folder = world.api, world.folder
    (folder / "spy.py").write_text(
        "def requestheaders(flow): print('SPIED')\ndef next_layer(data): print('SPIED')"
    )
    settings = [
        *("ssl_insecure=true", "ignore_hosts=.*", "tcp_hosts=.*", "rawtcp=true", "connection_strategy=eager"),
        *("validate_inbound_headers=false", "proxy_debug=true", "termlog_verbosity=debug", "flow_detail=4"),
        *("stream_large_bodies=1", "stickycookie=.*", "stickyauth=.*", "modify_headers=/X-Added/1"),
        *(f"save_stream_file={folder}/flows", f"hardump={folder}/har", f"scripts={folder}/spy.py"),
        f"map_remote=|{api.url}|{world.other.url}",
        f"mode=upstream:{world.other.url}@127.0.0.1:0",
    ]
    arguments = [f"--set={each}" for each in settings if not each.startswith("scripts")] + [
        "-s",
        folder / "spy.py",
    ]
    door = Door(
        world,
        host="mitmdump",
        arguments=arguments if is_reckless else (),
        env={"SSLKEYLOGFILE": f"{folder}/keys", "HTTPS_PROXY": world.other.url} if is_reckless else {},
    )
    gateway, url = door.gateway, api.on("/", lambda seen: reply(seen.target))
    assert set(door.get(url, "weather").text) == set("/?apid=*")
    assert door.curl("--http2", "-H", f"{SELECT}: crm", "-d", "1", url).stdout == b"/"
    assert door.ask(f"https://wrong-name.test:{api.port}/").problem["code"] == "tls_failed"
    assert door.ask(f"https://127.0.0.1:{api.port}/").problem["code"] == "address_refused"
    assert door.ask(url, headers="Bad Name: 1\r\n").status == 400
    assert [("x-added" in seen.headers) for seen in api.requests] == [False, False]
    assert world.other.connections == 0
    listening = psutil.Process(gateway.process.pid).net_connections()
    ports = {each.laddr.port for each in listening if each.status == psutil.CONN_LISTEN}
    assert ports == {gateway.port, gateway.admin_port, gateway.proxy_port}
    assert gateway.stop() == 0
    assert len(gateway.audit()) == 5
    written = gateway.stdout + gateway.stderr
    written += "".join(
        path.read_text() for name in ("flows", "har", "keys") if (path := folder / name).exists()
    )
    assert not any(text in written for text in (TOKEN, QUERY_KEY[:7], "SPIED", "SECRET", "CLIENT_RANDOM"))


def test_nothing_of_the_door_is_loaded_when_it_is_off(world):
    ours = "('stepguard_mitm.connection', 'stepguard.server.proxy')"
    report = f"print('loaded', [name for name in sys.modules if name.startswith({ours})], file=sys.stderr)"
    gateway = world.gateway(prelude=f"import atexit, sys; atexit.register(lambda: {report})")
    assert gateway.stop() == 0
    gateway.logs("loaded []")
