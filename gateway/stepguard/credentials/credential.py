"""Put a credential on a request, and know which secrets to remove from the response."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from functools import cached_property

from stepguard.credentials.placement import Hash, Placement, without_headers
from stepguard.credentials.spec import CredentialSpec, Secrets
from stepguard.errors import Code, StepError
from stepguard.messages import ClientCertificate, Content, Request, Send
from stepguard.redaction.patterns import MIN_SIZE
from stepguard.redaction.redactor import Redactor

type Retired = Mapping[str, float]  # secrets no longer sent, oldest first, and when each may be forgotten

_REMEMBER_SECONDS = 900  # longer than any attempt
_MAX_RETIRED = 64
_HASH_SLICE_BYTES = 256 * 1024


class CallerRefusedError(StepError):
    """The guard refused a token request, unsent, and might allow it for another caller."""


class Credential:
    """A credential that is ready to use. This class sends the same secret on every request.

    For each hop: `fetch_token_if_due`, then `placement.put_on`, then `sign`.
    """

    has_token = False  # whether its secret is a fetched token
    has_foreign_token_url = False  # a tenant or a connection chose it, so it must pass the rules
    stale_when: str | None = None  # true of a response, other than a 401, that refuses the token
    client_certificate: ClientCertificate | None = None
    certificate_expiry: float | None = None

    def __init__(self, name: str, spec: CredentialSpec, secrets: Secrets, placement: Placement) -> None:
        """Raises UnusableError."""
        self.id = name
        self.spec = spec
        self.secrets = secrets
        self.needs_body = spec.needs_body
        self.retired: Retired = {}
        self.placement = placement
        if spec.client_certificate:
            from stepguard.credentials.keys import load_client_certificate

            self.client_certificate, self.certificate_expiry = load_client_certificate(
                secrets["client_certificate.certificate"], secrets["client_certificate.key"]
            )

    def __repr__(self) -> str:
        return f"Credential({self.id})"

    async def fetch_token_if_due(self, send: Send) -> None:
        """Make sure that `placement` has a usable token. `send` makes token requests. Raises StepError."""

    async def sign(self, placed: Request) -> Request:
        """Add the signature to a request that has the rest of the credential on it."""
        if (signer := self.placement.signer) is None:
            return placed
        signature = await signer.sign(placed, _digest_body)
        kept = without_headers(placed.headers, frozenset(name.lower() for name, _ in signature))
        return Request(placed.method, placed.url, kept + signature, placed.body)

    def rejected(self, sent: Request, caller: str) -> bool:
        """Note that `sent` got a 401 or a stale response. Return True if another try has another token."""
        return False

    def exposed(self) -> list[str]:
        """List the secrets in use that a response could echo. Private keys are never sent."""
        return [*self.placement.exposed, *_short_secrets_as_sent(self.placement)]

    @cached_property
    def redactor(self) -> Redactor:
        return Redactor([*self.exposed(), *self.retired])

    def retire(self, secrets: Iterable[str], valid_seconds: float = 0) -> None:
        """Go on redacting `secrets` until well after they expire. Call it whenever `exposed` changes."""
        self.retired = with_retired(self.retired, secrets, valid_seconds)
        self.__dict__.pop("redactor", None)


def unavailable(cause: str, *, is_transient: bool = False) -> StepError:
    """Make the error of a step whose credential has no secret. Only the audit log shows `cause`."""
    state = "cannot be fetched at the moment" if is_transient else "is missing or unusable"
    message = f"The credential's secret {state}. The audit log has the cause."
    return StepError(Code.CREDENTIAL_UNAVAILABLE, message, cause=cause, is_transient=is_transient)


def with_retired(retired: Retired, secrets: Iterable[str], valid_seconds: float = 0) -> Retired:
    """Add `secrets` to `retired`, and drop those that may be forgotten."""
    now = time.monotonic()
    added = dict.fromkeys(secrets, now + max(valid_seconds, 0) + _REMEMBER_SECONDS)
    kept = [(secret, until) for secret, until in retired.items() if until > now and secret not in added]
    return dict([*kept, *added.items()][-_MAX_RETIRED:])


def _short_secrets_as_sent(placement: Placement) -> list[str]:
    """List a secret that is too short to search for with the text around it, such as `key=abc`."""
    short = [secret for secret in placement.exposed if 0 < len(secret) < MIN_SIZE]
    if not short:
        return []
    long = [secret for secret in placement.exposed if len(secret) >= MIN_SIZE]
    forms = [
        placement.path,
        *(text for name, value in placement.headers for text in (value, f"{name}: {value}")),
        *map("=".join, (*placement.query, *placement.body)),
        *(
            f'"{name.rpartition(".")[2]}":{gap}"{value}"'
            for name, value in placement.body
            for gap in ("", " ")
        ),
    ]
    return [form for form in forms if any(s in form for s in short) and not any(s in form for s in long)]


async def _digest_body(state: Hash, body: Content) -> bytes:
    """Hash a body in slices, and let other requests run between them."""
    if not isinstance(body, bytes):
        async for chunk in body.chunks():
            state.update(chunk)
        return state.digest()
    for start in range(0, len(body), _HASH_SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        state.update(body[start : start + _HASH_SLICE_BYTES])
    return state.digest()
