"""A real Vault in dev mode, whose root token is `root`."""

from contextlib import contextmanager

import httpx

from tests.support.outside import program
from tests.support.ports import eventually, free_port
from tests.support.servers import answers, background


@contextmanager
def running_vault(folder):
    address = f"127.0.0.1:{free_port()}"
    options = ["-dev", "-dev-no-store-token", "-dev-root-token-id=root", f"-dev-listen-address={address}"]
    admin = httpx.Client(base_url=f"http://{address}", headers={"X-Vault-Token": "root"}, trust_env=False)
    with background([program("vault"), "server", *options], folder / "vault.log"), admin:
        eventually(lambda: answers(admin, "/v1/secret/config"), seconds=60)
        yield admin
