"""The API that every contender calls: nginx behind TLS, which answers 401 unless it is given a credential."""

import base64
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from pathlib import Path

import trustme

from bench.documents import document
from bench.programs import LOAD_CORE, configure, find, serving
from tests.support.ports import free_ports

TOKEN = "bench-7Qm2xKd93mWf5hT9sLp20vB6Nn47cXw0"
USER = "robot"
DOMAIN = "api.test"
"""The certificate is for every name directly under it."""
IMPOSTOR = "impostor.test"
"""Reaches the API too, but is not in its certificate."""


@dataclass
class Api:
    """Its paths are in configs/api.conf: `/get/FILE/...`, and likewise `post`, `redirect` and `held`."""

    port: int
    inside_port: int
    gate_port: int
    files: Path
    _polls: int = 0

    def publish(self, kind: str, size: int) -> str:
        """The FILE name of a document."""
        path = self.files / f"{size}.{kind}"
        if not path.exists():
            path.write_bytes(document(kind, size))
        return path.name

    def requests(self) -> int:
        return self._status(r"requests\s+\d+ \d+ (\d+)") - self._polls

    def unanswered(self) -> int:
        return self._status(r"Writing: (\d+)") - 1

    def _status(self, pattern: str) -> int:
        self._polls += 1
        with closing(HTTPConnection("127.0.0.1", self.inside_port, timeout=30)) as connection:
            connection.request("GET", "/status")
            return int(re.findall(pattern, connection.getresponse().read().decode())[0])


def nginx_command(site: Path) -> list[object]:
    return [find("nginx"), "-e", "stderr", "-c", configure("nginx.conf", site.parent, site=site)]


@contextmanager
def running_api(folder: Path, authority: trustme.CA, ca_file: Path) -> Iterator[Api]:
    port, inside_port, gate_port = free_ports(3)
    api = Api(port, inside_port, gate_port, folder / "files")
    api.files.mkdir()
    authority.issue_cert(f"*.{DOMAIN}").private_key_and_cert_chain_pem.write_to_path(folder / "api.pem")
    site = configure(
        "api.conf",
        folder,
        **vars(api),
        ca_file=ca_file,
        token=TOKEN,
        basic=base64.b64encode(f"{USER}:{TOKEN}".encode()).decode(),
        expiry=f"{datetime.now(UTC) + timedelta(hours=1):%Y-%m-%dT%H:%M:%SZ}",
    )
    with serving(nginx_command(site), api.port, LOAD_CORE, folder / "output.log"):
        yield api
