"""`gateway`, `api`, `other` and `dns` share one process. For another policy, start one in `world`."""

from contextlib import closing

import pytest

from tests.support.world import World


@pytest.fixture(scope="session")
def shared_world(tmp_path_factory):
    with closing(World(tmp_path_factory.mktemp("world"))) as world:
        (world.folder / "volume").mkdir()
        policy = world.policy(files={"root": "volume"}, headers={"strip": ["x-internal-*"]})
        world.running = world.gateway(policy)
        yield world


@pytest.fixture
def gateway(shared_world):
    shared_world.reset()
    return shared_world.running


@pytest.fixture
def api(gateway, shared_world):
    return shared_world.api


@pytest.fixture
def other(gateway, shared_world):
    return shared_world.other


@pytest.fixture
def dns(gateway, shared_world):
    return shared_world.dns


@pytest.fixture
def volume(shared_world):
    return shared_world.folder / "volume"
