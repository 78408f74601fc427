"""What every kind of credential has in common: its part of the policy, and what it builds from its secrets.

To add a kind, subclass `CredentialSpec` and list the subclass in `kinds.AnyCredential`, or in a package's
entry points.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol

from msgspec import Meta, json
from msgspec.structs import replace

from stepguard.credentials.placement import Placement
from stepguard.credentials.responses import token_fields
from stepguard.credentials.templates import SendSpec, fill
from stepguard.messages import BufferedResponse, Request
from stepguard.patterns import OriginPattern
from stepguard.section import Section
from stepguard.url import Origin, Url, UrlError, parse_url

type Secrets = Mapping[str, str]  # by field name, as in `CredentialSpec.secret_refs`
type Binding = tuple[str, ...]  # what a sealed value is bound to. A change makes stored values unreadable

Text = Annotated[str, Meta(min_length=1)]

_REDACTED = "REDACTED"


class UnusableError(Exception):
    """A secret cannot be read or used. The text goes to logs, so it quotes no secret and no library."""


class OutageError(UnusableError):
    """The service that has the secret is failing, so a later try may succeed."""


class VaultRef(Section, frozen=True, kw_only=True):
    """One key of a KV version 2 secret. `path` is as `vault kv get -mount=MOUNT PATH` takes it."""

    path: Text
    key: Text
    mount: Text = "secret"


class SecretRef(Section, frozen=True, kw_only=True):
    """Where a secret is read. A policy never holds the secret itself."""

    file: Path | None = None
    env: Text | None = None
    vault: VaultRef | None = None
    sealed: str | None = None
    connection: Text | None = None  # in a provider only: the name under which each connection gives it

    choices: ClassVar[str] = "file, env, vault and sealed"

    def __post_init__(self) -> None:
        if sum(getattr(self, name) is not None for name in self.__struct_fields__) != 1:
            raise ValueError(f"give exactly one of {self.choices}")


if TYPE_CHECKING:
    Secret = SecretRef
else:
    # The decoder accepts a value in clear only so that `refuse_clear` can name the fix.
    _NEVER = Meta(extra_json_schema={"not": {}})
    Secret = SecretRef | Annotated[str, _NEVER] | Annotated[int, _NEVER]


class Grant(ABC):
    """Asks a token server for a token."""

    exposed: Sequence[str] = ()  # the secrets that it sends
    max_status: ClassVar[int] = 299  # of a response that gives a token

    @abstractmethod
    def request(self) -> Request:
        """Build one token request. This runs in a thread, because signing is slow."""

    def read(self, response: BufferedResponse) -> dict[str, Any]:
        """Give a response's `access_token` and `expires_in`, or its `error` (RFC 6749, section 5)."""
        return token_fields(response)


class ClientCertificateSpec(Section, frozen=True, kw_only=True):
    certificate: Secret
    key: Secret


class CredentialSpec(Section, frozen=True, kw_only=True, tag_field="type", dict=True):
    origins: tuple[OriginPattern, ...]
    base_url: str | None = None  # a step's URL that starts with `/` is appended to it
    client_certificate: ClientCertificateSpec | None = None

    secret_fields: ClassVar[tuple[str, ...]] = ()
    text_or_secret_fields: ClassVar[tuple[str, ...]] = ()
    id_header: ClassVar[str | None] = None  # takes the step's stable key, unless the step sets it
    follows_redirects: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not self.origins:
            raise ValueError("list the origins that may receive this credential")
        refuse_clear(self.secret_refs().items())
        if self.base_url is not None:
            url = checked_url("base_url", self.base_url)
            if "?" in self.base_url or "#" in self.base_url or not self.covers(url.origin):
                raise ValueError("write base_url within the credential's origins, and with no query")
        self.check()

    def check(self) -> None:
        """Apply the kind's own rules. Raises a ValueError that is worded as the fix."""

    def build(self, secrets: Secrets) -> Placement | Grant:
        """Say how to authenticate. Raises UnusableError. A policy may have thousands, so do no slow work."""
        return self.place(secrets)

    def place(self, values: Secrets) -> Placement:
        """Fill `template`. Raises UnusableError if a value does not fit its place."""
        template = self.template
        return Placement(
            headers=[(name, fill_line(text, values)) for name, text in template.headers.items()],
            query=[(name, fill_line(text, values)) for name, text in template.query.items()],
            body=[(name, fill(text, values.__getitem__)) for name, text in template.body.items()],
            exposed=[values[name].strip() for name in template.variables()],
        )

    def place_token(self, secrets: Secrets, token: str) -> Placement:
        """Say how to authenticate with the token that the kind's grant fetched."""
        return self.place({**secrets, "token": token})

    def preview(self, request: Request) -> Request:
        """Show a request as it would be sent, with `REDACTED` for each secret, token and signature."""
        shown = self.place(defaultdict(lambda: _REDACTED)).put_on(request, self.header_names)
        signed = sorted(self.header_names.difference(name.lower() for name, _ in shown.headers))
        return replace(shown, headers=[*shown.headers, *((name, _REDACTED) for name in signed)])

    def covers(self, origin: Origin) -> bool:
        return any(pattern.matches(origin) for pattern in self.origins)

    def secret_refs(self) -> dict[str, SecretRef]:
        """List every secret that the credential needs, by its dotted field name."""
        refs = {name: ref for name in self.secret_fields if (ref := getattr(self, name)) is not None}
        for name in self.text_or_secret_fields:
            if isinstance(ref := getattr(self, name), SecretRef):
                refs[name] = ref
        if pair := self.client_certificate:
            refs |= {"client_certificate.certificate": pair.certificate, "client_certificate.key": pair.key}
        return refs

    def text_of(self, field: str, secrets: Secrets) -> str:
        """Return the value of one of `text_or_secret_fields`."""
        return secrets.get(field) or str(getattr(self, field))

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def template(self) -> SendSpec:
        """Where things go. Its variables are `token` and the keys of `secret_refs`."""
        return SendSpec()

    @cached_property
    def header_names(self) -> frozenset[str]:
        """The headers that the credential sets, in lower case."""
        return frozenset(map(str.lower, self.template.headers))

    @cached_property
    def redacted_query(self) -> dict[str, str]:
        """The query parameters that the credential sets, as a step sees them in an echo."""
        return {name: fill(text, lambda _: _REDACTED) for name, text in self.template.query.items()}

    @property
    def needs_body(self) -> bool:
        """Whether the credential signs the body or writes into it, so that it cannot be streamed."""
        return bool(self.template.body)

    @property
    def placeholder(self) -> tuple[str, str] | None:
        """Where one bare secret goes in one header: its lower-case name, and the text before the secret."""
        return None

    @property
    def route(self) -> str:
        """Whatever decides where the secret goes, besides the kind and the origins. Part of the `Binding`."""
        return ""

    @property
    def declared_routes(self) -> tuple[object, ...]:
        """The settings with templates, which can send a secret or a token to more places. Also bound."""
        return ()


class ProviderSpec(Protocol):
    """What the keyring needs to know of a provider."""

    @property
    def sample(self) -> CredentialSpec:
        """The spec of a made-up connection."""

    @property
    def routes(self) -> tuple[str, ...]:
        """Where its secrets go besides what `sample` says, such as `revoke_url`."""


def credential_binding(name: str, spec: CredentialSpec, field: str) -> Binding:
    """Bind a sealed value to its destination, and to the name, which decides the callers that may use it."""
    declared = [json.encode(each, order="sorted").decode() for each in spec.declared_routes]
    return ("credential", name, spec.kind, field, spec.route, *sorted(set(map(str, spec.origins))), *declared)


def provider_binding(name: str, provider: ProviderSpec, field: str) -> Binding:
    return ("provider", *credential_binding(name, provider.sample, field)[1:], *provider.routes)


def caller_binding(name: str) -> Binding:
    return ("caller", name)


def tenant_binding(tenant: str | None, binding: Binding) -> Binding:
    """Bind a sealed value to its tenant too, so that it does not open when pasted into another's file."""
    return binding if tenant is None else ("tenant", tenant, *binding)


def refuse_clear(fields: Iterable[tuple[str, object]]) -> None:
    """Raise ValueError if a field that takes a source holds text."""
    for name, value in fields:
        if not isinstance(value, SecretRef | None):
            raise ValueError(
                f"a policy cannot hold a secret in clear: write {name} as {{file: PATH}}, "
                "{env: NAME}, {vault: {path: PATH, key: KEY}} or {sealed: VALUE}"
            )


def checked_url(field: str, text: str) -> Url:
    """Parse a URL of the policy. Raises a ValueError that is worded as the fix."""
    try:
        return parse_url(text)
    except UrlError:
        raise ValueError(f"write {field} as an https URL with no user name or password") from None


def one_line(field: str, secret: str) -> str:
    """Check that a secret fits in a header or a URL, and remove blanks that were pasted around it."""
    secret = secret.strip(" \t\r\n")
    if not (secret and secret.isascii() and secret.isprintable()):
        raise UnusableError(f"{field} must be one line of printable ASCII")
    return secret


def fill_line(template: str, values: Secrets) -> str:
    """Fill a template for a header or a query."""
    return fill(template, lambda name: one_line(name, values[name]))
