"""The token endpoint's request and answer (RFC 6749, section 5), which every grant shares."""

import re
from collections.abc import Mapping
from urllib.parse import urlencode

from gateway.credentials.tokens import Token, fields_of, no_token, token_from
from gateway.model.http import Headers, Request, Response
from gateway.model.url import Url

# Only these are quoted: any other text in an answer could be an echoed secret.
_ERROR_CODES = (
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
    "access_denied",
)
_SECONDS = re.compile(r"[0-9]{1,15}(?:\.[0-9]*)?")


def grant_request(url: Url, form: Mapping[str, str], headers: Headers) -> Request:
    labels = [("Content-Type", "application/x-www-form-urlencoded"), ("Accept", "application/json")]
    return Request("POST", url, labels + headers, urlencode(form).encode())


def granted_token(response: Response) -> Token:
    fields = fields_of(response)
    code = f" ({fields['error']})" if fields.get("error") in _ERROR_CODES else ""
    if code or not 200 <= response.status < 300:
        raise no_token(f"was refused with status {response.status}{code}")
    seconds = str(fields.get("expires_in"))  # some servers send a string, and some 0 for "never"
    lifetime = float(seconds) if _SECONDS.fullmatch(seconds) else None
    return token_from(fields.get("access_token"), lifetime or None)
