"""A bug in any check sends nothing. Each is broken in turn, in a real process, while a file names it."""

from contextlib import closing

import pytest

from tests.support.api import redirect
from tests.support.process import make_step
from tests.support.world import TOKEN, World

BEFORE_SENDING = [
    "stepguard.runtime.deadlines:Watchdog.check_accepting",
    "stepguard.telemetry.audit:AuditLog.check_writable",
    "stepguard.runtime.context:RequestContext.identify",
    "stepguard.runtime.budget:Budget.admit",
    "stepguard.steps.planner:Planner.plan",
    "stepguard.credentials.keyring:Keyring.credential",
    "stepguard.steps.attempts:authorise",
    "stepguard.policy.rules:Rulebook.judge",
    "stepguard.net.resolver:Resolver._query",
    "stepguard.net.guard:why_blocked",
    "stepguard.credentials.placement:Placement.put_on",
    "stepguard.http.client:ConnectionPool.take",
    "stepguard.net.tls:_advance_handshake",
]
AFTER_SENDING = [
    "stepguard.http.response_parser:ResponseParser.feed",
    "stepguard.redaction.redactor:Redactor.may_contain",
    "stepguard.steps.attempts:redirected",
]
PRELUDE = """
import pathlib, pkgutil

def sabotage(name):
    module, _, path = name.partition(":")
    inner, _, attribute = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{inner}")
    original = getattr(owner, attribute)

    def check(*arguments, **options):
        if pathlib.Path(%r).read_text() == name:
            raise RuntimeError("forced")
        return original(*arguments, **options)

    setattr(owner, attribute, check)

for name in %r:
    sabotage(name)
"""


@pytest.fixture(scope="module")
def sabotaged(tmp_path_factory):
    with closing(World(tmp_path_factory.mktemp("sabotaged"))) as world:
        world.switch = world.folder / "broken"
        world.switch.write_text("")
        callers = {"acme": {"token": world.secret("acme", "acme-token-0123456789"), "credentials": ["crm"]}}
        prelude = PRELUDE % (str(world.switch), BEFORE_SENDING + AFTER_SENDING)
        world.running = world.gateway(world.policy(callers=callers), prelude=prelude)
        yield world


def post_with(world, broken):
    world.reset()
    world.dns.ttl = 0
    world.switch.write_text(broken)
    step = make_step(world.api.on("/", redirect(world.other.url, 307)), method="POST", connection_id="crm")
    return world.running.post(step, token="acme-token-0123456789")


@pytest.mark.parametrize("check", BEFORE_SENDING)
def test_a_bug_in_a_check_sends_nothing(sabotaged, check):
    status, answer = post_with(sabotaged, check)
    assert status == 500 or (answer["error"]["code"], answer["delivery"]) == ("internal_error", "not_sent")
    assert sabotaged.running.record(answer)["outcome"] == "internal_error"
    assert sabotaged.api.requests == []
    assert "forced" not in str(answer)
    assert post_with(sabotaged, "")[1]["ok"]


@pytest.mark.parametrize("check", AFTER_SENDING)
def test_a_bug_after_sending_says_so_and_goes_no_further(sabotaged, check):
    status, result = post_with(sabotaged, check)
    assert (status, result["ok"], result["error"]["retryable"]) == (200, False, False)
    assert result["delivery"] != "not_sent"
    assert (len(sabotaged.api.requests), sabotaged.other.connections) == (1, 0)
    assert TOKEN not in sabotaged.running.stderr
    assert sabotaged.running.metric("in_flight") == 0


def test_an_unusable_secret_sends_nothing_and_is_never_shown(world):
    policy = world.policy()
    world.secret("crm-token", "first-half-Qx7\nsecond-half-Zp2")
    gateway = world.gateway(policy)
    result = gateway.step(world.api.url, connection_id="crm")
    gateway.record(result)
    assert (result["error"]["code"], world.api.connections) == ("credential_unavailable", 0)
    assert "-half-" not in f"{result}{gateway.stdout}{gateway.stderr}{gateway.metrics_text()}"
