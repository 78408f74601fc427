"""Policy, secrets and certificates as they stood at one moment."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gateway.credentials.keyring import Keyring
from gateway.outbound.certificates import Certificates, load_certificates
from gateway.outbound.guard import Guard, own_endpoints
from gateway.outbound.resolver import HOSTS_FILE, Resolver, read_hosts
from gateway.outbound.trust import TrustStore
from gateway.policy.loading import DEFAULT_POLICY, load_policy, refusal
from gateway.policy.policy import Policy
from gateway.policy.watched import WatchedFiles


class Setup(Struct, frozen=True, kw_only=True):
    """What is fixed for the life of the process."""

    policy_path: Path = DEFAULT_POLICY
    own_ports: frozenset[int] = frozenset()
    has_exposed_door: bool = False


class Snapshot(Struct, frozen=True, kw_only=True):
    policy: Policy
    keyring: Keyring
    guard: Guard
    trust: TrustStore
    certificates: Certificates
    files: WatchedFiles

    def with_fresh_secrets(self, files: WatchedFiles) -> "Snapshot":
        return replace(self, keyring=_keyring(self.policy, files, self), files=files)


def load_snapshot(setup: Setup, files: WatchedFiles, previous: Snapshot | None = None) -> Snapshot:
    """Blocks. Raises PolicyError."""
    path = setup.policy_path
    policy = load_policy(files.watch(path), previous.policy if previous else None)
    network = policy.file.network
    if setup.has_exposed_door and not policy.file.callers:
        message = (
            "A door listens beyond loopback, so anyone could use it. Add callers, or listen on 127.0.0.1."
        )
        raise refusal(path, ("callers",), message)
    if previous and policy.file.state != previous.policy.file.state:
        raise refusal(path, ("state",), "The journal cannot move while it is in use. Restart the gateway.")

    certificates = load_certificates(path, policy.file, files)
    roots = certificates.extra_roots_pem
    resolver = Resolver(network.resolvers, read_hosts(files.watch(HOSTS_FILE)))
    return Snapshot(
        policy=policy,
        keyring=_keyring(policy, files, previous),
        guard=Guard(network, own_endpoints(setup.own_ports), resolver),
        # The same store keeps pooled connections in use; another one retires them.
        trust=previous.trust if previous and previous.trust.extra_roots_pem == roots else TrustStore(roots),
        certificates=certificates,
        files=files,
    )


def _keyring(policy: Policy, files: WatchedFiles, previous: Snapshot | None) -> Keyring:
    file = policy.file
    return Keyring(
        file.credentials,
        file.callers,
        file.secrets,
        file.kubernetes,
        files,
        previous.keyring if previous else None,
    )
