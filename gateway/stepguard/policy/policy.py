"""A checked policy, ready to decide: which credentials and request headers a caller may use."""

import copy
import fnmatch
import re
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stepguard.credentials.spec import CredentialSpec
from stepguard.messages import TOKEN, Headers
from stepguard.policy.profile_changes import all_profiles
from stepguard.policy.profiles import DEFAULT_PROFILE, profiles_by_action
from stepguard.policy.rules import NarrowedRulebook, Rulebook
from stepguard.policy.schema import ANONYMOUS, PolicyFile, TenantFile
from stepguard.url import Origin

if TYPE_CHECKING:
    from stepguard.policy.providers import Provider

_AUTHENTICATION = frozenset({"authorization", "proxy-authorization", "cookie"})
_OWNED_BY_TRANSPORT = (
    *("connection", "content-length", "expect", "host", "http2-settings", "keep-alive", "proxy-*"),
    *("te", "trailer", "transfer-encoding", "upgrade"),
)
_INTERNAL = ("forwarded", "stepguard-*", "via", "x-envoy-*", "x-forwarded-*", "x-real-ip")
_MAX_NAME_LENGTH = 256


class Policy:
    """The policy file, with its rules indexed and its changes to profiles applied."""

    def __init__(
        self, file: PolicyFile, digest: str, folder: Path, providers: "Mapping[str, Provider] | None" = None
    ) -> None:
        self.file = file
        self.providers = providers or {}
        self.digest = digest
        self.folder = folder
        self.rules = Rulebook(file.rules, file.default_action, file.observe)
        self.needs_token = bool(file.callers) or file.tenants is not None
        self.headers = HeaderRules(file.headers.strip)
        self.profiles = {
            name: profile
            for name, profile in all_profiles(file.profiles).items()
            if name not in file.profiles or file.profiles[name].enabled
        }
        self.default_profile = file.default_profile or DEFAULT_PROFILE
        own_actions = {each.action: name for name, each in self.profiles.items() if each.action}
        self.profiles_by_action = profiles_by_action() | own_actions
        # Room for the largest body as base64 or escaped JSON, and for the step around it.
        largest_body = max((profile.max_request_bytes for profile in self.profiles.values()), default=0)
        self.max_step_bytes = largest_body * 3 // 2 + 2 * 2**20
        self._may_use = lru_cache(maxsize=16_384)(partial(_may_use, file, self.needs_token))

    def for_tenant(self, name: str, tenant: TenantFile, digest: str) -> "Policy":
        """Make a tenant's view: its own credentials in place of the operator's, and both sets of rules."""
        caller = replace(tenant.caller, credentials=tenant.caller.credentials or ("*",))
        view = copy.copy(self)
        view.file = replace(
            self.file, credentials=tenant.credentials, callers={name: caller}, tests=tenant.tests_for(name)
        )
        view.digest = f"{self.digest}+{digest}"
        view.rules = NarrowedRulebook(self.rules, name, tenant.rules)
        view._may_use = lru_cache(maxsize=1024)(partial(_may_use, view.file, True))
        return view

    def credential_for(self, credential_id: str, caller: str, origin: Origin | None) -> CredentialSpec | None:
        """Return the credential if it exists, is the caller's, and may go to `origin` (None: not known)."""
        spec = self.file.credentials.get(credential_id)
        return spec if spec is not None and self._may_use(credential_id, caller, origin) else None


def _may_use(
    file: PolicyFile, needs_token: bool, credential_id: str, caller: str, origin: Origin | None
) -> bool:
    holder = file.callers.get(caller)
    if holder is None and needs_token and caller != ANONYMOUS:  # it was removed while its request ran
        return False
    if holder is not None and not holder.may_use(credential_id):
        return False
    return origin is None or file.credentials[credential_id].covers(origin)


class Treatment(Enum):
    KEEP = auto()
    STRIP = auto()
    AUTHENTICATION = auto()
    INVALID = auto()


class HeaderRules:
    """Decides which of a caller's request headers may leave."""

    def __init__(self, also_strip: Iterable[str]) -> None:
        patterns = (*_OWNED_BY_TRANSPORT, *_INTERNAL, *also_strip)
        self._stripped = re.compile("|".join(fnmatch.translate(fold(each)) for each in patterns))
        self._cached_judge = lru_cache(maxsize=4096)(self._judge)

    def treatment(self, name: str) -> Treatment:
        return Treatment.INVALID if len(name) > _MAX_NAME_LENGTH else self._cached_judge(name)

    def strip(self, headers: Headers) -> tuple[Headers, list[str]]:
        """Return the headers that may leave, and the lower-case names of the rest."""
        hop_by_hop = {  # RFC 9110, section 7.6.1
            listed.strip().lower()
            for name, value in headers
            if name.lower() == "connection"
            for listed in value.split(",")
        }
        kept = []
        stripped = {}
        for name, value in headers:
            if self.treatment(name) is Treatment.KEEP and name.lower() not in hop_by_hop:
                kept.append((name, value))
            else:
                stripped[name.lower()] = True
        return kept, list(stripped)

    def _judge(self, name: str) -> Treatment:
        if not TOKEN.fullmatch(name):
            return Treatment.INVALID
        if fold(name) in _AUTHENTICATION:
            return Treatment.AUTHENTICATION
        return Treatment.STRIP if self._stripped.match(fold(name)) else Treatment.KEEP


def fold(name: str) -> str:
    """Normalise a name for comparison. CGI, WSGI and Rack servers read `X_Real_IP` as `X-Real-IP`."""
    return name.lower().replace("_", "-")
