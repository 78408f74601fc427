"""`door`, `api`, `other`, `raw` and `dns` share one process. For another policy, make a `Door` in `world`."""

from contextlib import closing

import pytest

from tests.e2e.proxy.rig import Door, RawServer
from tests.support.world import TOKEN, World

_RULES = [
    {"name": "blocked", "action": "deny", "hosts": ["blocked.test"]},
    {
        "name": "no-deletes",
        "action": "deny",
        "hosts": ["api.test"],
        "methods": ["DELETE"],
        "paths": ["/v2/*"],
    },
    {"name": "watch", "action": "deny", "observe": True, "hosts": ["api.test"], "paths": ["/watched"]},
    {
        "name": "attach",
        "action": "allow",
        "paths": ["/attached"],
        "credential": "crm",
        "hosts": ["api.test", "other.test"],
    },
    {"name": "own", "action": "allow", "hosts": ["api.test"], "paths": ["/own"], "client_auth": "pass"},
    {"name": "pinned", "action": "allow", "hosts": ["pinned.other.test", "api.test"], "tunnel": True},
]


@pytest.fixture(scope="session")
def door_world(tmp_path_factory):
    with closing(World(tmp_path_factory.mktemp("door"))) as world:
        world.raw = RawServer(world, None)
        policy = world.policy(rules=_RULES, headers={"strip": ["x-internal-*"]})
        secret, origins = world.secret("crm-token", TOKEN), [world.api.url]
        policy["credentials"] |= {
            "raw": {"type": "bearer", "secret": secret, "origins": [world.raw.url]},
            "chat": {
                "type": "path",
                "path": "/bot{secret}",
                "secret": world.secret("bot", "12345:abcdefgh"),
                "origins": origins,
            },
            "lost": {"type": "bearer", "secret": {"file": "no-such-file"}, "origins": origins},
            "hook": {
                "type": "standard_webhooks",
                "secret": world.secret("hook", "whsec_" + "c2VjcmV0" * 4),
                "origins": origins,
            },
            "aws": {
                "type": "aws_sigv4",
                "access_key_id": "AKIDEXAMPLE",
                "secret_access_key": secret,
                "region": "eu-west-1",
                "service": "s3",
                "origins": origins,
            },
        }
        world.door = Door(world, policy)
        with closing(world.raw):
            yield world


@pytest.fixture
def door(door_world):
    door_world.reset()
    return door_world.door


@pytest.fixture
def api(door):
    return door.world.api


@pytest.fixture
def other(door):
    return door.world.other


@pytest.fixture
def raw(door):
    return door.world.raw


@pytest.fixture
def dns(door):
    return door.world.dns
