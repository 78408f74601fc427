"""HTTP requests and responses as plain values."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Protocol

from msgspec import Struct

from stepguard import __version__
from stepguard.url import Url


class ClientCertificate(Struct, frozen=True, cache_hash=True, gc=False):
    """The leaf comes first in `chain_pem`. `key_pem` is not encrypted and belongs to the leaf."""

    chain_pem: bytes
    key_pem: bytes

    def __repr__(self) -> str:
        return "ClientCertificate()"


type Headers = list[tuple[str, str]]

TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")  # RFC 9110, section 5.6.2
CONTROL_IN_VALUE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")  # RFC 9110, section 5.5
CONTROL_CHARACTER = "A header's value cannot hold a line break, NUL or another control character."
METHODS_WITH_BODY = frozenset({"POST", "PUT", "PATCH"})  # RFC 9110, section 8.6
SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})  # RFC 9110, section 9.2.1
USER_AGENT = f"stepguard/{__version__}"
_SECONDS = re.compile(r"[0-9]{1,14}(?:\.[0-9]{1,9})?")
_FIRST_EPOCH_SECOND = 10**9  # September 2001. As a wait, that would be 31 years.


class StreamedContent(Protocol):
    """A body that is too large to hold. It is read again for each signature, attempt and redirect."""

    @property
    def sha256(self) -> str:
        """The hash of the whole body, in hex."""

    def __len__(self) -> int: ...

    def chunks(self) -> AsyncIterator[bytes]:
        """Read from the start. If the bytes have changed, raise StepError before the last chunk."""


type Content = bytes | StreamedContent


class Request(Struct, frozen=True, gc=False):
    """The connection adds `Host` and `Content-Length`. Treat `headers` as read-only: hops share it."""

    method: str
    url: Url
    headers: Headers
    body: Content = b""

    def __repr__(self) -> str:
        return f"Request({self.method} {self.url.origin})"  # the rest may carry a credential


class BufferedResponse(Struct, frozen=True, gc=False):
    """Header names are in lower case, repeats joined with ", ". The body's content coding is undone."""

    status: int
    headers: dict[str, str]
    body: bytes

    def __repr__(self) -> str:
        return f"Response({self.status})"

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300


type Send = Callable[[Request, ClientCertificate | None], Awaitable[BufferedResponse]]
"""One guarded exchange that follows no redirect, has its own time and size limits, and raises StepError."""


def retry_after(headers: Mapping[str, str], now: float) -> float | None:
    """Read `Retry-After` as seconds to wait (RFC 9110, section 10.2.3). None if it is absent or unreadable.

    Some servers send a Unix time there. A time is compared with the response's `Date`, and only without one
    with `now`, because the server's clock may differ from ours.
    """
    value = headers.get("retry-after", "")
    moment = float(value) if _SECONDS.fullmatch(value) else http_date(value)
    if moment is None or (moment < _FIRST_EPOCH_SECOND and _SECONDS.fullmatch(value)):
        return moment
    if moment >= _FIRST_EPOCH_SECOND * 1000:
        moment /= 1000
    return max(round(moment - (http_date(headers.get("date", "")) or now), 3), 0)


def http_date(text: str) -> float | None:
    """Read an HTTP date as a Unix time. None if it is unreadable."""
    try:
        moment = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()  # the asctime form has no zone
