"""Everything that a gateway under test can reach: a CA, a DNS server and HTTPS servers, all on loopback."""

import trustme

from tests.support.api import Api, server_context
from tests.support.nameserver import Nameserver
from tests.support.process import GatewayProcess, write_policy

TOKEN = "tok-Zq81/x+Kd93mW=7f"
QUERY_KEY = "key-5hT+9s/Lp20vB6"
HEADER_KEY = "hdr-Nn47cXw01QeR"
PASSWORD = "pw-8Jm2:uY&<é>51"


class World:
    """Names under `.test` resolve to 127.0.0.1, and may be called on the ports of servers made here."""

    def __init__(self, folder):
        self.folder = folder
        self.authority = trustme.CA()
        self.ca_file = folder / "roots.pem"
        self.authority.cert_pem.write_to_path(self.ca_file)
        self.dns = Nameserver()
        self.ports, self._servers, self._gateways = [], [], []
        self.api, self.other = self.server("api.test"), self.server("other.test")

    def server(self, name, context=None, **options):
        server = Api(context or server_context(self.authority, name, f"*.{name}"), name, **options)
        self._servers.append(server)
        self.ports.append(server.port)
        return server

    def secret(self, name, value):
        (self.folder / name).write_text(f"{value}\n")
        return {"file": name}

    def policy(self, **sections):
        """A policy with one credential of each plain kind for `api`. `sections` replace its own."""
        origins = [self.api.url]
        network = {
            "resolvers": [self.dns.address],
            "extra_ca_files": [str(self.ca_file)],
            "private_exceptions": [{"host": "*.test", "cidr": "127.0.0.0/30", "ports": self.ports}],
        }
        credentials = {
            "crm": {"type": "bearer", "secret": self.secret("crm-token", TOKEN)},
            "search": {
                "type": "api_key",
                "header": "X-Api-Key",
                "secret": self.secret("search-key", HEADER_KEY),
            },
            "weather": {"type": "api_key", "query": "appid", "secret": self.secret("weather-key", QUERY_KEY)},
            "erp": {"type": "basic", "username": "robot", "password": self.secret("erp-password", PASSWORD)},
        }
        credentials = {name: {**spec, "origins": origins} for name, spec in credentials.items()}
        return {"network": network, "credentials": credentials, **sections}

    def gateway(self, policy=None, *, wait=True, **options):
        """Starts a gateway, which is ended with the world. `options` are those of GatewayProcess."""
        gateway = GatewayProcess(write_policy(self.folder, policy or self.policy()), **options)
        self._gateways.append(gateway)
        return gateway.start() if wait else gateway.launch()

    def reset(self):
        self.dns.reset()
        for server in self._servers:
            server.reset()

    def close(self):
        for gateway in self._gateways:
            gateway.process.kill()
            gateway.process.wait()
        for server in (*self._servers, self.dns):
            server.close()
