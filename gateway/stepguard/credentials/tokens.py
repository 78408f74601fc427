"""Fetch and cache short-lived tokens.

One request serves every waiting step, and a token is replaced before it expires. Two limits protect the
token server: a pause after each request that it fails, and an allowance of evictions after a 401 or
a stale response.
"""

import asyncio
import logging
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from stepguard.credentials.credential import CallerRefusedError, Credential, unavailable
from stepguard.credentials.kinds.custom import DeclaredSpec
from stepguard.credentials.placement import Placement
from stepguard.credentials.responses import stated_lifetime
from stepguard.credentials.spec import CredentialSpec, Grant, Secrets, UnusableError, one_line
from stepguard.errors import Code, StepError
from stepguard.messages import BufferedResponse, Request, Send, retry_after

log = logging.getLogger(__name__)

type TokenRequest = asyncio.Task[StepError | None]

_DEFAULT_LIFETIME_SECONDS = 300
_MAX_LIFETIME_SECONDS = 86_400
_MAX_TOKEN_LENGTH = 16_384
_NO_TOKEN = "?"
_EARLY_RETRY_SECONDS = 5
_FIRST_PAUSE_SECONDS = 1
_MAX_PAUSE_SECONDS = 60
_MAX_RETRY_AFTER_SECONDS = 3600
_BROKEN_OFF = frozenset({Code.TIMEOUT, Code.CONNECTION_LOST})
_UNREADABLE = frozenset({Code.BAD_RESPONSE, Code.RESPONSE_TOO_LARGE, Code.RESPONSE_HEADERS_TOO_LARGE})

_TRANSIENT_CODES = frozenset({"temporarily_unavailable", "server_error", "slow_down", "ratelimited"})
_ENDED_GRANT_CODES = frozenset(
    {
        "invalid_grant",
        "bad_refresh_token",  # GitHub
        "interaction_required",  # Microsoft
        "invalid_refresh_token",  # Slack
    }
)
# Atlassian's and Shopify's `error_description`, beside a code that has other meanings too.
_ENDED_GRANT_TEXTS = ("refresh_token is invalid", "requires an active refresh_token")
_KNOWN_CODES = (_TRANSIENT_CODES | _ENDED_GRANT_CODES) | {
    "access_denied",
    "bad_verification_code",  # GitHub
    "incorrect_client_credentials",  # GitHub
    "invalid_client",
    "invalid_code",  # Slack
    "invalid_request",
    "invalid_scope",
    "redirect_uri_mismatch",  # GitHub and Google
    "unauthorized_client",
    "unsupported_grant_type",
}
_WORD = r"(?:[a-z]{1,15}|[A-Z]{1,15}|(?:[A-Z][a-z]{2,14}){1,6})"
_WORDS = re.compile(rf"{_WORD}(?:[_. -]{_WORD}){{0,7}}")
_ECHO_LENGTH = 6


class Token(msgspec.Struct, frozen=True):
    value: str
    lifetime: float

    def __repr__(self) -> str:
        return "Token()"


class TokenServerError(StepError):
    """The token server got a request and gave no token, so the next request must wait."""

    has_grant_ended = False  # only a new consent or secret will help


class EvictionLimit:
    """Limits how often a 401 may evict a token.

    An eviction uses three allowances: of the caller at that URL, of the caller, and of the credential. Each
    is larger and refills faster than the one before. So a URL that always answers 401 leaves evictions for
    the caller's other URLs, and one caller leaves evictions for the others.
    """

    _ALLOWANCES = ((2, 30), (4, 15), (6, 5))  # the size, and the seconds in which one eviction comes back

    def __init__(self) -> None:
        self._full_at: dict[tuple[str, ...], float] = {}

    def take(self, caller: str, request: Request, now: float) -> bool:
        """Use one eviction, if there is one."""
        keys = (caller, request.method, request.url.origin.text, request.url.path), (caller,), ()
        full_at = {key: at for key, at in self._full_at.items() if at > now}
        for key, (size, seconds) in zip(keys, self._ALLOWANCES, strict=True):
            used_seconds = full_at.get(key, now) - now + seconds
            if used_seconds > size * seconds:
                return False
            full_at[key] = now + used_seconds
        self._full_at = full_at
        return True


class TokenCredential(Credential):
    """A credential that sends a fetched token."""

    has_token = True

    def __init__(self, name: str, spec: CredentialSpec, secrets: Secrets, grant: Grant) -> None:
        # A secret that does not fit its place in `send` fails now, and not after a token request.
        blanks = dict.fromkeys(spec.template.variables() - secrets.keys(), _NO_TOKEN)
        exposed = [each for each in spec.place({**secrets, **blanks}).exposed if each != _NO_TOKEN]
        super().__init__(name, spec, secrets, Placement(exposed=[*exposed, *grant.exposed]))
        self.stale_when = spec.stale_when if isinstance(spec, DeclaredSpec) else None
        self._grant = grant
        self._token = ""
        self._refresh_at = 0.0
        self._usable_until = 0.0
        self._expires_at = 0.0  # at the provider, which may still accept an evicted token
        self._request: TokenRequest | None = None
        self._waiting: list[Send] = []
        self._pause_seconds = 0
        self._paused_until = 0.0
        self._evictions = EvictionLimit()

    async def fetch_token_if_due(self, send: Send) -> None:
        now = time.monotonic()
        if now >= self._refresh_at:
            if self._request is None or (self._request.done() and now >= self._paused_until):
                self._request = asyncio.create_task(self._refresh(send))
            if now >= self._usable_until:
                await self._wait_for(self._request, send)

    def rejected(self, sent: Request, caller: str) -> bool:
        now = time.monotonic()
        if now < self._usable_until and not self.placement.is_on(sent):
            return True  # it has been replaced already
        if now < self._paused_until:
            return False
        if now < self._usable_until and not self._evictions.take(caller, sent, now):
            return False
        self._evict()
        return True

    def _evict(self) -> None:
        self._refresh_at = 0.0
        self._usable_until = 0.0

    async def _fetch(self, send: Send) -> Token:
        """Get a token. This never runs twice at once, and no step can cancel it."""
        request = await asyncio.to_thread(self._grant.request)
        return self._read(await self._send(request, send))

    def _read(self, response: BufferedResponse) -> Token:
        fields = self._grant.read(response)
        value = fields.get("access_token")
        lifetime = stated_lifetime(fields) or _DEFAULT_LIFETIME_SECONDS
        is_granted = response.status <= self._grant.max_status
        if is_granted and isinstance(value, str) and len(value) <= _MAX_TOKEN_LENGTH:
            with suppress(UnusableError):
                token = Token(one_line("token", value), min(lifetime, _MAX_LIFETIME_SECONDS))
                self.spec.place_token(self.secrets, token.value)  # it must fit where it goes
                return token
        secrets = [*self.secrets.values(), *self.exposed(), *self.retired]
        raise _refusal(response, _error_code(fields, secrets), str(fields.get("error_description")))

    async def _send(self, request: Request, first: Send) -> BufferedResponse:
        """Send a token request. If the guard refuses it for one caller, try the others that are waiting."""
        try:
            try:
                return await first(request, self.client_certificate)
            except CallerRefusedError:
                for other in [each for each in self._waiting if each != first]:
                    with suppress(CallerRefusedError):
                        return await other(request, self.client_certificate)
                raise
        except StepError as error:
            kind = TokenServerError if error.code in _BROKEN_OFF | _UNREADABLE else StepError
            message = f"The token request failed. {error.message}"
            is_transient = error.is_transient or error.code in _BROKEN_OFF
            raise kind(error.code, message, cause=error.cause, is_transient=is_transient) from None

    async def _wait_for(self, request: TokenRequest, send: Send) -> None:
        """Wait for a token request, and raise its failure. During a pause, that is the last one's."""
        self._waiting.append(send)
        try:
            failure = await asyncio.shield(request)
        finally:
            self._waiting.remove(send)
        if failure:
            pause = round(self._paused_until - time.monotonic() + 0.005, 2)
            raise StepError(  # a copy, because each step adds to the error that it catches
                failure.code,
                failure.message,
                cause=failure.cause,
                is_transient=failure.is_transient,
                retry_after_seconds=pause if failure.is_transient and pause > 0 else None,
            )

    async def _refresh(self, send: Send) -> StepError | None:
        """Replace the token, or return why that failed."""
        asked_at = time.monotonic()
        try:
            self._use(await self._fetch(send), asked_at)
        except UnusableError as error:
            failure = unavailable(str(error))
        except StepError as error:
            failure = error
        except Exception as error:  # nobody may be waiting, and asyncio would log the exception's text
            failure = StepError(Code.INTERNAL_ERROR, "The token request failed.", cause=type(error).__name__)
        else:
            return None
        now = time.monotonic()
        if isinstance(failure, TokenServerError):
            self._pause_seconds = min(self._pause_seconds * 2 or _FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS)
            asked_for = min(failure.retry_after_seconds or 0, _MAX_RETRY_AFTER_SECONDS)
            self._paused_until = now + max(self._pause_seconds, asked_for)
        if now < self._usable_until:
            self._refresh_at = min(now + _EARLY_RETRY_SECONDS, self._usable_until)
            log.warning("The token of %s could not be replaced early. %s", self.id, failure.message)
        return failure

    def _use(self, token: Token, asked_at: float) -> None:
        placement = self.spec.place_token(self.secrets, token.value)
        exposed = [*placement.exposed, *self._grant.exposed]
        replaced = [secret for secret in self.placement.exposed if secret not in exposed]
        self.retire(replaced, self._expires_at - time.monotonic())
        self._token = token.value
        self.placement = msgspec.structs.replace(placement, exposed=exposed)
        self._pause_seconds = 0
        self._expires_at = asked_at + token.lifetime
        self._refresh_at = self._expires_at - min(token.lifetime / 4, 300)
        # It must still be valid on arrival.
        self._usable_until = self._expires_at - min(token.lifetime / 10, 30)


def _refusal(response: BufferedResponse, code: str | None, description: str) -> TokenServerError:
    """Describe a response without a token. Callers see only well-known codes."""
    what = f"The token request was refused with status {response.status}"
    if response.is_success and code is None:
        what = "The token request was answered without a usable token"
    cause = f"{what} ({code})." if code else f"{what}."
    wait = retry_after(response.headers, time.time())
    is_busy = response.status in (408, 429) or response.status >= 500 or wait is not None
    error = TokenServerError(
        Code.CREDENTIAL_UNAVAILABLE,
        cause if code in _KNOWN_CODES else f"{what}.",
        cause=cause,
        is_transient=is_busy or code in _TRANSIENT_CODES,
        retry_after_seconds=wait,
    )
    has_ended = code in _ENDED_GRANT_CODES or any(text in description for text in _ENDED_GRANT_TEXTS)
    error.has_grant_ended = has_ended and not error.is_transient
    return error


def _error_code(fields: Mapping[str, Any], secrets: Iterable[str]) -> str | None:
    """Find the provider's error code. Only plain words that share no part with a secret are safe to log."""
    if isinstance(fields.get("error"), dict):
        fields = fields["error"]
    texts = (fields.get(name) for name in ("error", "error_code", "errorCode", "code", "type", "message"))
    code = next((text for text in texts if isinstance(text, str) and text), "")
    if code in _KNOWN_CODES:
        return code
    if not _WORDS.fullmatch(code):
        return None
    letters = _fold(code)
    for secret in filter(None, map(_fold, secrets)):
        size = min(_ECHO_LENGTH, len(letters), len(secret))
        if any(letters[start : start + size] in secret for start in range(len(letters) - size + 1)):
            return None
    return code


def _fold(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))
