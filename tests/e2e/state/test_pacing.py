"""A rule's `rate`, through real gateways. Times are checked from below only, so load cannot fail a test."""

import time

from tests.e2e.state.helpers import fate, write
from tests.support.api import reply
from tests.support.ports import eventually

SHORT = {"timeout_seconds": 5}


def paced(world, state, **rate):
    rule = {"name": "partner", "action": "allow", "hosts": ["api.test"], "rate": rate}
    return world.policy(state=state, rules=[rule])


def test_steps_of_all_pods_wait_for_their_turns(world, valkey, background):
    policy = paced(world, {"url": valkey.url}, per_second=10, burst=2)
    pods = [world.gateway(policy), world.gateway(policy)]
    for pod in pods:
        assert pod.step(world.api.url)["ok"]
    began = time.monotonic()
    assert all(each["ok"] for each in background.map(lambda pod: pod.step(world.api.url), pods * 6))
    assert time.monotonic() - began >= (12 - 2) / 10 - 0.01


def test_a_step_whose_turn_is_too_far_off_fails_unsent_and_others_are_not_paced(world):
    gateway = world.gateway(paced(world, {}, per_second=0.01))
    assert gateway.step(world.api.url)["ok"]
    for _ in range(2):  # a refusal uses no turn
        refused = gateway.step(world.api.url, **write())
        assert fate(refused) == ("rate_limited", "not_sent", True)
        assert 60 < refused["error"]["retry_after_seconds"] <= 100
    assert len(world.api.requests) == 1
    assert all(gateway.step(world.other.url)["ok"] for _ in range(3))


def test_each_credential_can_have_its_own_bucket_and_a_replay_needs_no_turn(world):
    gateway = world.gateway(paced(world, {}, per_second=0.01, per="credential"))
    steps = [write(connection_id=name, operation_id=name) for name in ("crm", "erp")]
    assert [gateway.step(world.api.url, **step)["ok"] for step in steps * 2] == [True] * 4
    assert fate(gateway.step(world.api.url, connection_id="crm"))[0] == "rate_limited"


def test_a_429_pauses_every_pod(world, valkey):
    policy = paced(world, {"url": valkey.url}, per_second=100, burst=100)
    told, other = world.gateway(policy), world.gateway(policy)
    assert other.step(world.api.url)["ok"]
    told.step(world.api.on("/busy", reply(status=429, headers={"Retry-After": 120})))
    refused = other.step(world.api.url, **SHORT)
    assert fate(refused) == ("rate_limited", "not_sent", True)
    assert 90 < refused["error"]["retry_after_seconds"] <= 120.01
    assert len(world.api.requests) == 2


def test_a_pod_keeps_the_rate_alone_while_the_store_is_down(world, valkey):
    gateway = world.gateway(paced(world, {"url": valkey.url}, per_second=0.01, burst=2))
    assert gateway.step(world.api.url)["ok"]
    assert gateway.metric("rate_local_fallback") == 0
    valkey.kill()
    assert [fate(gateway.step(world.api.url, **SHORT))[0] for _ in range(2)] == [None, "rate_limited"]
    assert gateway.metric("rate_local_fallback") == 1
    valkey.start()
    eventually(lambda: gateway.metric("rate_local_fallback") == 0)
    assert fate(gateway.step(world.api.url, **SHORT))[0] == "rate_limited"
