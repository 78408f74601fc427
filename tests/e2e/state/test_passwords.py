"""The store's password is rotated under a running gateway."""

from tests.e2e.state.helpers import write
from tests.support.ports import eventually
from tests.support.process import make_step
from tests.support.valkey import Valkey


def test_each_new_connection_uses_the_password_that_is_on_disk(world):
    with Valkey(world.folder, requirepass="first-password") as server:
        state = {"url": server.url, "password": world.secret("valkey-password", "first-password")}
        gateway = world.gateway(world.policy(state=state))
        step = make_step(world.api.url, **write())
        assert gateway.post(step)[1]["ok"]

        world.secret("valkey-password", "second-password")
        server.client.config_set("requirepass", "second-password")
        server.client.client_kill_filter(_type="normal")
        assert gateway.post(step)[1].get("replayed")

        (world.folder / "valkey-password").unlink()
        server.client.client_kill_filter(_type="normal")
        assert gateway.post(step)[0] == 503
        gateway.logs("valkey-password cannot be read")

        world.secret("valkey-password", "second-password")
        eventually(lambda: gateway.post(step)[1].get("replayed"))
    assert len(world.api.requests) == 1
    assert "second-password" not in gateway.stderr
