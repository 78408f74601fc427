"""What the gateway needs of an HTTP client. `client` provides it for HTTP/1.1."""

from collections.abc import AsyncIterator
from typing import Protocol

from msgspec import Struct

from stepguard.errors import StepError
from stepguard.messages import Request
from stepguard.net.guard import Addresses
from stepguard.net.tls import TlsSettings


class Upload(Struct, frozen=True):
    """A request body that is sent as it arrives. `length` is None if it is not known."""

    chunks: AsyncIterator[bytes]
    length: int | None


class TransportOptions(Struct, frozen=True, gc=False):
    """How one request is carried."""

    max_head_bytes: int
    upload: Upload | None = None
    may_reuse_after: bool = True  # whether another request may follow this one on its connection
    allows_upgrade: bool = False


class Progress(Protocol):
    """Is told how far a request got. A failure or a timeout cannot say that afterwards."""

    def on_sending(self, address: str) -> None:
        """Called before the first byte leaves."""

    def on_redial(self, error: StepError) -> None:
        """Called if a kept connection ended with no response, before the request is sent on a new one."""

    def on_answered(self, status: int) -> None:
        """Called once the server has given its final status, and has all of the request that it wants."""


class BodyStream(Protocol):
    """The rest of a response. After a 101, and in a tunnel, it carries bytes both ways."""

    @property
    def was_ended_by_close(self) -> bool:
        """Whether only the end of the connection marked the end of the body."""

    async def read(self) -> bytes:
        """Give the next bytes, or none at the end."""

    async def write(self, data: bytes) -> None:
        """Send bytes, and wait while the server is slow to take them."""

    async def flush(self) -> None:
        """Wait until all that was written has left."""

    def close(self) -> None:
        """Give up the connection. Call it once."""


class RawResponse(Struct, gc=False):
    """A response as it arrived: not decoded and not redacted."""

    status: int
    reason: bytes
    fields: bytes  # header names and values, one on each line
    headers: dict[str, str]  # by lower-case name, with repeats joined
    body: bytes | BodyStream  # bytes if all of it arrived with the head

    def __repr__(self) -> str:
        return f"RawResponse({self.status})"


class Transport(Protocol):
    """Carries one request to one of the checked addresses."""

    async def request(
        self,
        request: Request,
        addresses: Addresses,
        tls: TlsSettings,
        may_repeat: bool,
        options: TransportOptions,
        progress: Progress,
    ) -> RawResponse:
        """Send the request, and wait for the response's head.

        With `may_repeat`, it is sent once more if a kept connection ends with no response. Without, it is
        never sent twice, and gets only a connection whose idle time the server is known to tolerate.
        """
