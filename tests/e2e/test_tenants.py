import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import yaml

from tests.support.api import redirect, reply
from tests.support.ports import eventually
from tests.support.process import make_step, stepguard, write_policy
from tests.support.world import World

ACME, GLOBEX = "acme-caller-token", "globex-caller-token"


def callers(world, **acme):
    return {
        "acme": {"token": world.secret("acme", ACME), "credentials": ["cr*"], **acme},
        "globex": {"token": world.secret("globex", GLOBEX), "credentials": ["search"]},
    }


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    with closing(World(tmp_path_factory.mktemp("tenants"))) as world:
        rules = [
            {"name": "trial", "action": "deny", "observe": True, "paths": ["/legacy/*"]},
            {
                "name": "no-deletes",
                "action": "deny",
                "hosts": ["api.test"],
                "methods": ["DELETE"],
                "paths": ["/v2/*"],
            },
            {
                "name": "api",
                "action": "allow",
                "hosts": ["api.test", "*.api.test"],
                "ports": [world.api.port],
            },
            {
                "name": "partner",
                "action": "allow",
                "callers": ["acme"],
                "hosts": ["other.test"],
                "paths": ["/ok/*"],
            },
        ]
        policy = world.policy(callers=callers(world), default_action="deny", rules=rules)
        opening = {"cidr": "127.0.0.1/32", "ports": world.ports}
        policy["network"]["private_exceptions"] = [
            *({"host": host, **opening} for host in ("api.test", "other.test")),
            {"host": "acme.api.test", "callers": ["acme"], **opening},
        ]
        world.running = world.gateway(policy)
        yield world


@pytest.fixture
def shared_world(tenants):
    return tenants


@pytest.mark.parametrize("path", ["/v1/steps", "/v1/validate"])
@pytest.mark.parametrize(
    "authorization", [None, "Bearer nobody", f"Basic {ACME}", "Bearer ", f"Bearer {ACME}é"]
)
def test_an_unknown_caller_gets_401(gateway, api, path, authorization):
    headers = {"Authorization": authorization} if authorization else {}
    status, answer, _ = gateway.request("POST", path, f'{{"parameters": {{"url": "{api.url}"}}}}', headers)
    assert (status, answer["WWW-Authenticate"], answer["Content-Type"]) == (
        401,
        "Bearer",
        "application/problem+json",
    )
    assert api.connections == 0


def test_a_callers_token_goes_no_further(gateway, api):
    result = gateway.step(api.url, token=ACME)
    assert gateway.record(result)["caller"] == "acme"
    assert "authorization" not in api.requests[0].headers
    assert ACME not in gateway.stdout + gateway.stderr + gateway.metrics_text()


def test_unknown_foreign_and_misdirected_credentials_look_the_same(gateway, api, other):
    cases = [(api.url, "nothing"), (api.url, "search"), (f"{other.url}/ok/", "crm")]
    answers = [gateway.post(make_step(url, connection_id=name), token=ACME) for url, name in cases]
    assert [status for status, _ in answers] == [422] * 3
    assert answers[0][1]["errors"] == answers[1][1]["errors"] == answers[2][1]["errors"]
    assert api.connections == other.connections == 0
    assert gateway.step(api.url, connection_id="search", token=GLOBEX)["ok"]


def test_rules_and_exceptions_are_for_each_caller(gateway, api, other):
    for url, refusal in [
        (f"{other.url}/ok/1", "policy_denied"),
        (f"https://acme.api.test:{api.port}/", "address_refused"),
    ]:
        assert gateway.step(url, token=ACME)["ok"]
        assert gateway.step(url, token=GLOBEX)["error"]["code"] == refusal
    assert len(api.requests) == len(other.requests) == 1


def test_a_denial_is_not_retried_and_asks_no_resolver(gateway, api, dns):
    result = gateway.step(f"https://stolen-data.other.test:{api.port}/", token=ACME)
    assert (result["error"]["code"], result["delivery"], result["attempts"]) == (
        "policy_denied",
        "not_sent",
        1,
    )
    assert dns.queries == []


def test_every_hop_is_judged(gateway, api, other):
    result = gateway.step(api.on("/v1/x", redirect("/v2/x", 307)), method="DELETE", token=ACME)
    assert (result["error"]["code"], gateway.record(result)["rule"]) == ("policy_denied", "no-deletes")
    result = gateway.step(api.on("/away", redirect(f"{other.url}/ok/%2e%2e/x")), token=ACME)
    assert result["error"]["code"] == "policy_denied"
    assert ([seen.path for seen in api.requests], other.connections) == (["/v1/x", "/away"], 0)
    assert gateway.metric("refusals_total", caller="acme", rule="no-deletes") == 1


def test_an_observed_denial_is_only_audited(gateway, api):
    result = gateway.step(f"{api.url}/legacy/1", token=ACME)
    record = gateway.record(result)
    assert (result["ok"], record["observed_denial"], record["rule"]) == (True, "trial", "api")
    assert gateway.metric("observed_denials_total", caller="acme", rule="trial") == 1


@pytest.mark.parametrize(("acme", "admitted"), [({"max_in_flight": 3}, 3), ({}, 5)])
def test_one_callers_flood_does_not_starve_another(world, acme, admitted):
    gateway = world.gateway(world.policy(callers=callers(world, **acme), limits={"max_in_flight": 10}))
    release = threading.Event()
    slow = make_step(world.api.on("/slow", lambda _: release.wait(30) and reply()))
    with ThreadPoolExecutor(20) as pool:
        flood = [pool.submit(gateway.post, slow, token=ACME) for _ in range(20)]
        try:
            eventually(lambda: sum(each.done() for each in flood) == 20 - admitted)
            assert gateway.step(world.api.url, token=GLOBEX)["ok"]
        finally:
            release.set()
    assert sorted(each.result()[0] for each in flood) == [200] * admitted + [503] * (20 - admitted)


def test_a_door_beyond_loopback_needs_callers(world):
    finished = stepguard(
        "serve", "--policy", write_policy(world.folder, world.policy()), "--listen", "0.0.0.0:1"
    )
    assert finished.returncode == 2
    assert "Add callers, or listen on 127.0.0.1" in finished.stderr


def test_the_suggested_allow_list_admits_the_logged_traffic_and_no_more(world):
    api, other, tenancy = world.api, world.other, callers(world)
    gateway = world.gateway(world.policy(callers=tenancy, default_action="deny", observe=True))
    traffic = [
        (ACME, "GET", api.on("/moved", redirect(other.url))),
        (ACME, "POST", api.url),
        (GLOBEX, "GET", api.url),
    ]
    for token, method, url in traffic:
        assert gateway.step(url, method=method, token=token)["ok"]
    gateway.record(gateway.step("https://missing.example/", token=ACME))
    as_kubectl_shows_it = "".join(
        f"[pod/x] {line}\r\n" for line in (gateway.stderr + gateway.stdout).splitlines()
    )
    suggested = stepguard("suggest", "-", input=f"\ufeff{as_kubectl_shows_it}")
    assert '# Refused, so left out: "acme" GET missing.example' in suggested.stdout

    write_policy(world.folder, world.policy(callers=tenancy, **yaml.safe_load(suggested.stdout)))
    eventually(lambda: not gateway.step(other.url, token=GLOBEX)["ok"])
    for token, method, url in traffic:
        assert gateway.step(url, method=method, token=token)["ok"]
    assert gateway.step(api.url, method="POST", token=GLOBEX)["error"]["code"] == "policy_denied"


def test_suggest_says_when_it_finds_no_records():
    finished = stepguard("suggest", "-", input='{"level": "info"}\n')
    assert (finished.returncode, finished.stdout) == (2, "")
