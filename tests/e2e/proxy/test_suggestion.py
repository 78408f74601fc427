"""`stepguard suggest` on the proxy door's records."""

import ssl

import pytest
import yaml

from tests.e2e.proxy.rig import Door
from tests.support.process import stepguard


def test_only_a_tunnel_that_was_opened_is_suggested(world):
    api, other = world.api, world.other
    rules = [
        {"name": "pinned", "action": "allow", "hosts": ["other.test"], "tunnel": True},
        {"name": "not-its-origin", "action": "allow", "hosts": ["a.api.test"], "credential": "crm"},
    ]
    door = Door(world, world.policy(rules=rules))
    with pytest.raises(ssl.SSLError):
        door.secure(api, ca=str(world.ca_file))  # a program that does not trust the door yet
    door.record_with(outcome="tls_failed")
    door.secure(other, ca=str(world.ca_file)).close()
    door.record_with(rule="pinned")
    assert door.get(f"https://a.api.test:{api.port}").status_code == 403
    door.record(door.get(api.url))

    suggested = yaml.safe_load(stepguard("suggest", "-", input=door.gateway.stdout).stdout)["rules"]
    uses = {rule["hosts"][0]: rule.get("methods") or rule["tunnel"] for rule in suggested}
    assert uses == {"api.test": ["GET"], "other.test": True}
