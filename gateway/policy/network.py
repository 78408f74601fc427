"""The policy's `network` section."""

from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from gateway.model.patterns import HostPattern
from gateway.model.url import IPAddress
from gateway.policy.section import Port, Section


class Cidr:
    def __init__(self, text: str) -> None:
        try:
            self.network = ip_network(text)
        except ValueError:
            raise ValueError("write a range such as 10.2.0.0/24, with no bits set after its prefix") from None

    def __contains__(self, address: IPAddress) -> bool:
        return address in self.network


class Nameserver:
    def __init__(self, text: str) -> None:
        has_port = text.count(":") == 1 or "]:" in text
        host, _, port = text.rpartition(":") if has_port else (text, "", "53")
        try:
            self.address, self.port = str(ip_address(host.strip("[]"))), int(port)
        except ValueError:
            raise ValueError("write an IP address and a port, such as 10.96.0.10:53") from None
        if not 0 < self.port < 65_536:
            raise ValueError("a port is a number from 1 to 65535")


class PrivateException(Section, frozen=True, kw_only=True):
    host: HostPattern
    cidr: Cidr
    ports: Annotated[frozenset[Port], Meta(min_length=1)]
    callers: Annotated[frozenset[str], Meta(min_length=1)] | None = None


class Network(Section, frozen=True, kw_only=True):
    resolvers: tuple[Nameserver, ...] = ()
    extra_ca_files: tuple[Path, ...] = ()
    deny_cidrs: tuple[Cidr, ...] = ()
    private_exceptions: tuple[PrivateException, ...] = ()
