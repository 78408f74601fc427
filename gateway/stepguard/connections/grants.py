"""Make a connection's token requests, and keep their tokens and failures in its record."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from hashlib import sha256
from typing import Any

from msgspec.structs import replace

from stepguard.connections.records import ConnectionRecord, LastFailure, Records, now
from stepguard.credentials.credential import unavailable
from stepguard.credentials.kinds.oauth import RefreshGrant
from stepguard.credentials.refresh import RefreshCredential, StoredTokens, TokenState
from stepguard.credentials.responses import stated_lifetime, token_fields
from stepguard.credentials.spec import CredentialSpec, Grant, Secrets
from stepguard.credentials.tokens import Token, TokenCredential, TokenServerError
from stepguard.errors import Code, StepError, StoreError
from stepguard.json_values import encode
from stepguard.messages import Request, Send

_FOR_EVER_SECONDS = 100 * 365 * 86_400
_MAX_TOKEN_SECONDS = 86_400


def needs_authorization(cause: str) -> StepError:
    message = "The connection needs authorization. Ask its owner to connect the account."
    return TokenServerError(Code.NEEDS_AUTHORIZATION, message, cause=cause)


def client_digest(spec: CredentialSpec, secrets: Secrets) -> str:
    """Hash who asks for tokens, and where. A grant that was refused is tried again if this changes."""
    client_id = secrets.get("client_id") or str(getattr(spec, "client_id", ""))
    return sha256(encode([spec.route, client_id, secrets.get("private_key")])).hexdigest()


def withdrawn(*, is_replaced: bool) -> StepError:
    """Make the error of a step whose connection changed under it. A new step can use a replacement."""
    return unavailable(
        f"the connection was {'replaced' if is_replaced else 'deleted'}", is_transient=is_replaced
    )


class FirstToken(TokenCredential):
    """Makes one token request, before the connection is stored."""

    async def fetch(
        self, build: Callable[[], Request], send: Send, names: Iterable[str]
    ) -> tuple[StoredTokens, dict[str, str]]:
        """Give the tokens, and the response's fields that have these names. Raises StepError."""
        asked_at = time.time()
        response = await self._send(await asyncio.to_thread(build), send)
        token = self._read(response)
        fields = {**token_fields(response), **self._grant.read(response)}
        refresh_token = fields.get("refresh_token")
        if not (isinstance(refresh_token, str) and refresh_token):
            refresh_token = self.secrets.get("refresh_token", "")
        # Without a refresh token there will be no other, so it is used for as long as the server allows.
        lifetime = token.lifetime if refresh_token else stated_lifetime(fields) or _FOR_EVER_SECONDS
        tokens = StoredTokens(
            refresh_token=refresh_token,
            access_token=token.value,
            lifetime=lifetime,
            expires_at=asked_at + lifetime,
        )
        return tokens, _named_fields(fields, names)

    async def revoke(self, build: Callable[[], Request], send: Send) -> None:
        """Send a revocation request (RFC 7009). Raises StepError."""
        response = await self._send(await asyncio.to_thread(build), send)
        if not response.is_success or token_fields(response).get("error"):
            message = f"The revocation was refused with status {response.status}."
            raise StepError(Code.ERROR_STATUS, message)


class RecordSlot:
    """Keeps a connection's tokens and status in its record, for as long as that is not replaced."""

    def __init__(
        self,
        records: Records,
        record: ConnectionRecord,
        client: str,
        on_failure: Callable[[], None],
        on_outdated: Callable[[], None],
    ) -> None:
        """`on_outdated` is called when the record turns out to be no longer what this pod has in memory."""
        self._revision = record.revision
        self._records = records
        self._key = record.caller, record.id
        self._client = client
        self._on_failure = on_failure
        self._on_outdated = on_outdated

    def locked(self) -> AbstractAsyncContextManager[object]:
        return self._records.lock(*self._key)

    async def read(self) -> StoredTokens | None:
        """Raises StepError if the connection can no longer be used."""
        record = self._own(await self._records.read(*self._key))
        if not record.is_usable_by(self._client):
            self._on_outdated()
            raise needs_authorization("Another gateway found that the grant has ended.")
        return record.tokens

    async def write(self, tokens: StoredTokens, spent: str) -> None:
        def with_tokens(record: ConnectionRecord) -> ConnectionRecord:
            if record.tokens and record.tokens.refresh_token not in (spent, tokens.refresh_token):
                return record
            # Ready too: a pod that stalled may bring the new token after another was refused the spent one.
            return _ready(replace(record, tokens=tokens, refreshed_at=now()))

        await self._change(with_tokens)

    async def note_success(self) -> None:
        with suppress(StoreError):
            await self._change(_ready)

    async def note_failure(self, error: StepError, spent: str = "") -> StepError:
        """Store why a token request failed, and give the error for the steps that wait for it."""
        if error.code is Code.SHUTTING_DOWN:
            return error
        if isinstance(error, TokenServerError) and error.has_grant_ended:
            error = needs_authorization(error.message)

        def with_failure(record: ConnectionRecord) -> ConnectionRecord:
            tokens = record.tokens
            if error.code is not Code.NEEDS_AUTHORIZATION or (tokens and tokens.refresh_token != spent):
                return replace(record, last_failure=LastFailure(now(), error.message))
            return replace(
                record,
                status="needs_authorization",
                last_failure=LastFailure(now(), error.cause or error.message),
                refused_client=self._client,
                tokens=tokens and replace(tokens, expires_at=0),
            )

        self._on_failure()
        with suppress(StoreError, StepError):  # the next token request meets the same failure
            await self._change(with_failure)
        return error

    async def _change(self, edit: Callable[[ConnectionRecord], ConnectionRecord]) -> None:
        changed = await self._records.change(*self._key, lambda old: edit(self._own(old)))
        if changed.status != "ready":
            self._on_outdated()

    def _own(self, record: ConnectionRecord | None) -> ConnectionRecord:
        if record is None or record.revision != self._revision:
            self._on_outdated()
            raise withdrawn(is_replaced=record is not None)
        return record


class ConnectionLogin(TokenCredential):
    """A connection that fetches tokens without a refresh token. Only its status is stored."""

    def __init__(
        self,
        name: str,
        record: ConnectionRecord,
        spec: CredentialSpec,
        secrets: Secrets,
        grant: Grant,
        slot: RecordSlot,
    ) -> None:
        super().__init__(name, spec, secrets, grant)
        self._slot = slot
        self._is_ready = record.status == "ready"

    async def _fetch(self, send: Send) -> Token:
        try:
            token = await super()._fetch(send)
        except StepError as error:
            self._is_ready = False
            raise await self._slot.note_failure(error) from None
        if not self._is_ready:
            await self._slot.note_success()
            self._is_ready = True
        return token


class ConnectionTokens(RefreshCredential):
    """A connection's refresh token. Unlike the policy's, it has a status, and a server may give none."""

    _slot: RecordSlot

    def __init__(
        self,
        name: str,
        record: ConnectionRecord,
        spec: CredentialSpec,
        secrets: Secrets,
        grant: RefreshGrant,
        state: TokenState,
        slot: RecordSlot,
    ) -> None:
        super().__init__(name, spec, secrets, grant, state, slot)
        self._stored = record.tokens or StoredTokens(refresh_token=grant.first_token)
        self._follow(self._stored.refresh_token)
        if token := self._usable(self._stored):  # so a first use takes no lock
            self._use(token, time.monotonic())

    def rejected(self, sent: Request, caller: str) -> bool:
        return bool(self._stored.refresh_token) and super().rejected(sent, caller)

    async def renew(self, send: Send) -> None:
        """Use the refresh token now, unless another pod just has. Raises StepError."""
        self._evict()
        await self.fetch_token_if_due(send)

    def _usable(self, tokens: StoredTokens) -> Token | None:
        if tokens.refresh_token:
            return super()._usable(tokens)
        left = tokens.expires_at - time.time()
        return Token(tokens.access_token, min(left, _MAX_TOKEN_SECONDS)) if left > 0 else None

    async def _spend(self, refresh_token: str, send: Send) -> Token:
        try:
            if not refresh_token:
                raise needs_authorization("The access token has expired, and no refresh token was given.")
            return await super()._spend(refresh_token, send)
        except StepError as error:
            raise await self._slot.note_failure(error, refresh_token) from None


def _ready(record: ConnectionRecord) -> ConnectionRecord:
    return replace(record, status="ready", refused_client="")


def _named_fields(fields: Mapping[str, Any], names: Iterable[str]) -> dict[str, str]:
    """Pick texts and whole numbers by their dotted names."""
    found = {}
    for name in names:
        value: Any = fields
        for key in name.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        if isinstance(value, str | int):
            found[name] = str(value)
    return found
