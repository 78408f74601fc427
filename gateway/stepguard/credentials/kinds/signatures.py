"""The kind that signs webhooks, by the Standard Webhooks scheme."""

import hmac
import time
from base64 import b64decode, b64encode
from uuid import uuid4

from stepguard.credentials.placement import DigestBody, Placement, RequestSigner
from stepguard.credentials.spec import (
    CredentialSpec,
    Secret,
    Secrets,
    UnusableError,
    one_line,
)
from stepguard.messages import Headers, Request


class StandardWebhooksSpec(CredentialSpec, frozen=True, kw_only=True, tag="standard_webhooks"):
    """HMAC-SHA256, by version 1 of the Standard Webhooks scheme."""

    secret: Secret
    previous_secret: Secret | None = None  # signs too, while receivers move to the new one

    secret_fields = ("secret", "previous_secret")
    id_header = "webhook-id"
    follows_redirects = False  # a redirect could turn the event into a signed, empty GET
    needs_body = True
    header_names = frozenset({"webhook-timestamp", "webhook-signature"})

    def build(self, secrets: Secrets) -> Placement:
        keys = [one_line(field, secrets[field]) for field in self.secret_fields if field in secrets]
        encoded = [key.removeprefix("whsec_").rstrip("=") for key in keys]
        return Placement(signer=_WebhookSigner(encoded), exposed=encoded)


class _WebhookSigner(RequestSigner):
    def __init__(self, encoded_keys: list[str]) -> None:
        self._keys = list(map(_decode_key, encoded_keys))

    async def sign(self, request: Request, digest_body: DigestBody) -> Headers:
        given = (value.strip(" \t") for name, value in request.headers if name.lower() == "webhook-id")
        message_id = next(given, "") or f"msg_{uuid4().hex}"
        now = str(int(time.time()))
        head = f"{message_id}.{now}.".encode("utf-8", "surrogateescape")
        digests = [await digest_body(hmac.new(key, head, "sha256"), request.body) for key in self._keys]
        signatures = " ".join(f"v1,{b64encode(digest).decode()}" for digest in digests)
        return [("webhook-id", message_id), ("webhook-timestamp", now), ("webhook-signature", signatures)]


def _decode_key(encoded: str) -> bytes:
    try:
        key = b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    if not key:
        raise UnusableError("a webhook secret is whsec_ followed by base64")
    return key
