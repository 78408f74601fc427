"""One snapshot of every secret that a policy names."""

import logging
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import ModuleType

from gateway.credentials.callers import by_fingerprint, fingerprint, unknown_caller
from gateway.credentials.credential import Credential, one_line
from gateway.credentials.errors import UnusableError, unavailable
from gateway.credentials.sources.local import read_local
from gateway.policy.callers import CallerSpec, KubernetesSpec
from gateway.policy.credentials import CredentialSpec
from gateway.policy.secrets import SecretSources
from gateway.policy.watched import WatchedFiles

log = logging.getLogger(__name__)


class Keyring:
    def __init__(
        self,
        credentials: Mapping[str, CredentialSpec],
        callers: Mapping[str, CallerSpec],
        secrets: SecretSources,
        kubernetes: KubernetesSpec | None,
        files: WatchedFiles,
        previous: "Keyring | None" = None,
    ) -> None:
        self._ready: dict[str, Credential] = {}
        self._causes: dict[str, str] = {}
        for name, spec in credentials.items():
            try:
                values = {field: read_local(ref, files) for field, ref in spec.secret_refs().items()}
                self._ready[name] = _kind(spec.kind).build(name, spec, values)
            except UnusableError as error:
                self._causes[name] = str(error)
        tokens = {}
        for name, caller in callers.items():
            try:
                if caller.token:
                    tokens[name] = one_line("token", read_local(caller.token, files))
            except UnusableError as error:
                log.warning("The caller %s cannot use its token: %s", name, error)
        self._callers = by_fingerprint(tokens)

    def credential(self, name: str) -> Credential:
        try:
            return self._ready[name]
        except KeyError:
            raise unavailable(self._causes[name]) from None

    def readiness(self) -> dict[str, bool]:
        return dict.fromkeys(self._ready, True) | dict.fromkeys(self._causes, False)

    def certificate_expiries(self) -> dict[str, float]:
        return {name: at for name, each in self._ready.items() if (at := each.certificate_expiry)}

    def stale(self) -> bool:
        return False

    async def identify(self, token: str) -> str:
        if (name := self._callers.get(fingerprint(token))) is None:
            raise unknown_caller()
        return name


@cache
def _kind(name: str) -> ModuleType:
    return import_module(f"gateway.credentials.kinds.{name}")
