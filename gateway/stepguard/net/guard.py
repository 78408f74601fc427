"""The address guard. It alone makes a `CheckedAddress`, and nothing else can be dialled."""

import socket
from collections.abc import Iterable
from ipaddress import ip_address
from math import inf
from time import monotonic

import psutil

from stepguard.errors import Code, StepError
from stepguard.net.onward import OnwardProxy, ProxyPassword
from stepguard.net.resolver import Resolution, Resolver
from stepguard.policy.network import Network, OwnEndpoints, why_blocked
from stepguard.url import IPAddress, Origin

# The same for a missing name and a private one: anything more would make a step a network scanner.
_REFUSAL = "The host does not resolve to an address that may be called."
_MAX_REMEMBERED = 10_000
_GUARD_ONLY = object()


class CheckedAddress:
    """An IP address of `origin` that the guard has allowed."""

    __slots__ = ("endpoint", "ip", "origin", "packed", "proxy")

    def __init__(
        self, origin: Origin, address: IPAddress, proof: object, proxy: OnwardProxy | None = None
    ) -> None:
        if proof is not _GUARD_ONLY:
            raise TypeError("only the guard checks addresses")
        self.origin = origin
        self.ip = str(address)
        self.packed = address.packed
        # A connection verified for one name must never serve another that shares its address.
        self.endpoint = f"{origin.authority} {self.ip}"
        self.proxy = proxy
        if proxy is not None:  # a change of proxy retires the pooled connections
            self.endpoint += f" {proxy.url.host} {proxy.url.port}"


type Addresses = tuple[CheckedAddress, ...]


class Guard:
    """Resolves an origin and judges its addresses by the policy's `network` section."""

    def __init__(
        self, network: Network, own: OwnEndpoints, resolver: Resolver, proxy_password: ProxyPassword = None
    ) -> None:
        self._network = network
        self._own = own
        self._resolver = resolver
        self._checked: dict[tuple[Origin, str], tuple[Addresses, float]] = {}
        self._proxy = OnwardProxy(network.proxy, resolver, proxy_password) if network.proxy else None

    def with_proxy_password(self, password: ProxyPassword) -> "Guard":
        if self._proxy is None:
            return self
        return Guard(self._network, self._own, self._resolver, password)

    async def check(self, origin: Origin, caller: str) -> Addresses:
        """Return every address of `origin`. Raises StepError if even one of them is blocked."""
        remembered = self._checked.get((origin, caller))
        if remembered and remembered[1] > monotonic():
            return remembered[0]
        host = origin.host
        known = Resolution((origin.literal,), inf) if origin.literal else self._resolver.cached(host)
        resolution = known or await self._resolver.look_up(host)
        if not resolution.addresses:
            raise StepError(Code.ADDRESS_REFUSED, _REFUSAL, cause="the name has no address")
        for address in resolution.addresses:
            if reason := why_blocked(address, origin, caller, self._network, self._own):
                if known and not origin.literal and host != "localhost":
                    # A missing name always asks DNS. This one must take as long, and fail when DNS does.
                    await self._resolver.look_up(host)
                raise StepError(Code.ADDRESS_REFUSED, _REFUSAL, cause=f"{address}: {reason}")
        addresses = tuple(
            CheckedAddress(origin, address, _GUARD_ONLY, self._proxy) for address in resolution.addresses
        )
        if len(self._checked) >= _MAX_REMEMBERED:
            self._checked.clear()
        self._checked[origin, caller] = addresses, resolution.expires
        self._resolver.keep_fresh(host)
        return addresses


def own_endpoints(ports: Iterable[int]) -> OwnEndpoints:
    """List this machine's addresses, with the ports that the gateway listens on."""
    addresses = (
        ip_address(entry.address.partition("%")[0])
        for interface in psutil.net_if_addrs().values()
        for entry in interface
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    )
    return OwnEndpoints(frozenset(addresses), frozenset(ports))
