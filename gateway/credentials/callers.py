"""Tells whose token was presented."""

import logging
from collections.abc import Mapping
from hashlib import blake2s
from secrets import token_bytes

from gateway.model.errors import ProblemError

log = logging.getLogger(__name__)

_DIGEST = blake2s(key=token_bytes(32))


def fingerprint(token: str) -> bytes:
    """A keyed digest. Tokens are looked up by it, so the time that takes says nothing about any token."""
    digest = _DIGEST.copy()
    digest.update(token.encode("utf-8", "surrogatepass"))
    return digest.digest()


def unknown_caller() -> ProblemError:
    return ProblemError(401, "unknown_caller", "The token belongs to no caller. Nothing was sent.")


def by_fingerprint(tokens: Mapping[str, str]) -> dict[bytes, str]:
    """Callers' names, from their tokens by name. A token that two callers share identifies neither."""
    owners: dict[bytes, list[str]] = {}
    for name, token in tokens.items():
        owners.setdefault(fingerprint(token), []).append(name)
    for names in owners.values():
        if len(names) > 1:
            log.warning(
                "The callers %s share a token, so it is refused. Give each its own.", ", ".join(names)
            )
    return {key: names[0] for key, names in owners.items() if len(names) == 1}
