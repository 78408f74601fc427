"""What every suite is given: the run's settings, a CA, a DNS server and the API, all on loopback."""

import resource
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import trustme

from bench.api import DOMAIN, IMPOSTOR, TOKEN, Api, running_api
from bench.programs import LOAD_CORE, pinned
from tests.support.nameserver import Nameserver


@dataclass(frozen=True)
class Settings:
    rounds: int = 5
    seconds: float = 0.5
    only: str = ""
    profiler: str | None = None

    def wants(self, scenario: str) -> bool:
        return self.only.lower() in scenario.lower()


@dataclass
class Rig:
    settings: Settings
    root: Path
    authority: trustme.CA
    ca_file: Path
    dns: Nameserver
    api: Api

    def folder(self) -> Path:
        """A new one, removed with the rig."""
        return Path(mkdtemp(dir=self.root))

    def secret(self, value: str | bytes) -> dict[str, str]:
        path = self.folder() / "secret"
        path.write_bytes(value.encode() if isinstance(value, str) else value)
        return {"file": str(path)}

    def credential(self, kind: str, **fields: Any) -> dict[str, Any]:
        origins = [f"https://{host}:{self.api.port}" for host in (f"*.{DOMAIN}", IMPOSTOR)]
        return {"type": kind, "origins": origins, **fields}

    def policy(self, **sections: Any) -> dict[str, Any]:
        """Opens the API, with the credential `bearer` for it. `sections` replace its own."""
        network = {
            "resolvers": [self.dns.address],
            "extra_ca_files": [str(self.ca_file)],
            "private_exceptions": [{"host": "*.test", "cidr": "127.0.0.1/32", "ports": [self.api.port]}],
        }
        credentials = {"bearer": self.credential("bearer", secret=self.secret(TOKEN))}
        return {"network": network, "credentials": credentials, **sections}


@contextmanager
def running_rig(settings: Settings) -> Iterator[Rig]:
    """The harness itself stays on the load's core for as long as the rig runs."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with pinned(LOAD_CORE), TemporaryDirectory(prefix="bench-") as name, closing(Nameserver()) as dns:
        root, authority = Path(name), trustme.CA()
        authority.cert_pem.write_to_path(root / "ca.pem")
        dns.ttl = 3600
        with running_api(root, authority, root / "ca.pem") as api:
            yield Rig(settings, root, authority, root / "ca.pem", dns, api)
