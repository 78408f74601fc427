"""Runs a policy's own `tests`. They judge rules, credentials and literal addresses, and resolve no name."""

from collections.abc import Iterator

from gateway.model.diagnosis import Flaw
from gateway.policy.blocklist import OwnEndpoints, why_blocked
from gateway.policy.policy import Policy
from gateway.policy.schema import PolicyTest


def failed_tests(policy: Policy) -> Iterator[Flaw]:
    for index, test in enumerate(policy.file.tests):
        url = test.url.url
        verdict = policy.rules.judge(test.caller, test.method or "GET", url)
        obstacle = _obstacle(policy, test) if verdict.allowed else None
        decision = "allow" if verdict.allowed and obstacle is None else "deny"
        if decision != test.expect or test.rule not in (None, verdict.name):
            expected = f"{test.expect} by rule {test.rule}" if test.rule else test.expect
            reached = f"deny: {obstacle}" if obstacle else f"{decision} by rule {verdict.name}"
            message = f"{test.name or url}: expected {expected}, got {reached}."
            yield Flaw(("tests", index), "test_failed", message)


def _obstacle(policy: Policy, test: PolicyTest) -> str | None:
    origin = test.url.url.origin
    if test.credential and not policy.credential_for(test.credential, test.caller, origin):
        return "the caller may not use that credential at that origin"
    if origin.literal:
        return why_blocked(origin.literal, origin, test.caller, policy.file.network, OwnEndpoints())
    return None
