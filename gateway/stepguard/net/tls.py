"""TLS: the trust store, the handshake on a non-blocking socket, and why a handshake failed.

There is no way to skip verification.
"""

import asyncio
import os
import socket
import ssl
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import certifi
from msgspec import Struct

from stepguard.errors import Code, StepError
from stepguard.executors import FairThreads
from stepguard.messages import ClientCertificate

_MAX_CONTEXTS = 256  # each holds its own copy of the public roots

_UNKNOWN_ISSUER = (
    "its issuer is not trusted. The server may have left out an intermediate certificate, "
    "or use a private CA that network.extra_ca_files should name"
)
_HOSTNAME_MISMATCH = 62
_VERIFY_FAILURES = {  # OpenSSL's X509_V_ERR_* codes
    9: "it is not valid yet",
    10: "it has expired",
    18: "it is self-signed. To trust it, name it in network.extra_ca_files",
    19: "its root is not trusted. To trust it, name it in network.extra_ca_files",
    **dict.fromkeys((2, 20, 21), _UNKNOWN_ISSUER),
    **dict.fromkeys((_HOSTNAME_MISMATCH, 64), "it was issued for another host"),
    **dict.fromkeys((66, 67, 68), "its key or signature is too weak"),
}
_UNDERSCORE = (
    "it does not list this host, and a wildcard cannot match a name with an underscore. "
    "Use a host name without one"
)
_HANDSHAKE_FAILURES = {  # by OpenSSL's text: Python has no `reason` for some of them
    "no application protocol": "The server does not offer HTTP/1.1. It may speak only HTTP/2, as gRPC does.",
    "handshake failure": "The server shares no cipher with the gateway, or it requires a client certificate.",
    "insufficient security": "The server shares no cipher with the gateway.",
    "dh key too small": "The server's Diffie-Hellman key is too small.",
    "legacy renegotiation": "The server lacks secure renegotiation (RFC 5746), and needs an update.",
    "unrecognized name": "The server does not know this host name.",
    "certificate": "The server refused the client certificate. Check the credential.",
    "unknown ca": "The server does not trust the client certificate's issuer. Check the credential.",
    "internal error": "The server reported an internal error. It may have no certificate for this host.",
}


class TrustStore:
    """The trusted roots, and one TLS context for each client certificate. None stands for no certificate."""

    def __init__(self, extra_roots_pem: str) -> None:
        self.extra_roots_pem = extra_roots_pem
        self._contexts: OrderedDict[ClientCertificate | None, ssl.SSLContext] = OrderedDict()
        self._loading: dict[ClientCertificate | None, asyncio.Task[ssl.SSLContext]] = {}
        self._certificate_thread = ThreadPoolExecutor(1, "tls")

    async def load_context(self, certificate: ClientCertificate | None) -> ssl.SSLContext:
        """Return the context, building it once and in a thread if need be. Raises StepError."""
        if certificate in self._contexts:
            self._contexts.move_to_end(certificate)
            return self._contexts[certificate]
        if certificate not in self._loading:
            self._loading[certificate] = asyncio.create_task(self._load(certificate))
        return await asyncio.shield(self._loading[certificate])

    async def _load(self, certificate: ClientCertificate | None) -> ssl.SSLContext:
        # The context that most requests use must not queue behind callers' certificates.
        executor = self._certificate_thread if certificate else None
        try:
            loop = asyncio.get_running_loop()
            context = await loop.run_in_executor(executor, self._new_context, certificate)
        finally:
            del self._loading[certificate]
        self._contexts[certificate] = context
        if len(self._contexts) > _MAX_CONTEXTS:
            del self._contexts[next(filter(None, self._contexts))]  # never the one that most requests use
        return context

    def _new_context(self, certificate: ClientCertificate | None) -> ssl.SSLContext:
        # Not create_default_context(): with SSLKEYLOGFILE set, that one writes the session keys to a file.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.hostname_checks_common_name = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # an issuing CA may stand as a root
        # A server may ask for the certificate once it has seen the path. In TLS 1.2 it renegotiates.
        context.post_handshake_auth = True
        # A channel takes a bare FIN as a close anyway. As an error, it would end the session for good.
        context.options |= ssl.OP_IGNORE_UNEXPECTED_EOF
        context.set_alpn_protocols(["http/1.1"])
        if certificate:
            _load_client_certificate(context, certificate)
        context.load_verify_locations(certifi.where())
        # One at a time, because `cadata` is read with the interpreter's lock held.
        for root in self.extra_roots_pem.split(ssl.PEM_HEADER)[1:]:
            context.load_verify_locations(cadata=ssl.PEM_HEADER + root)
        return context


class TlsSettings(Struct, frozen=True, gc=False):
    """The roots that a connection trusts and the certificate that it shows. Only equal ones share it."""

    trust: TrustStore
    certificate: ClientCertificate | None = None


def _load_client_certificate(context: ssl.SSLContext, certificate: ClientCertificate) -> None:
    try:
        with _as_file(certificate.chain_pem) as chain, _as_file(certificate.key_pem) as key:
            context.load_cert_chain(chain, key, password="")  # OpenSSL would otherwise prompt for one
    except OSError as error:
        message = "The credential's client certificate is unusable. Check the certificate and its key."
        raise StepError(Code.CREDENTIAL_UNAVAILABLE, message, cause=str(error)) from None


@contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """`ssl` loads keys only by path. A pipe has one, and keeps the key off the disk."""
    reading, writing = os.pipe()
    try:
        os.set_blocking(writing, False)
        with open(writing, "wb") as pipe:  # noqa: PTH123
            pipe.write(data)
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)


class Handshaker:
    """Makes TLS handshakes in threads, because each takes the CPU for a millisecond or more.

    Hosts take turns, so a burst of connections to one does not hold up another.
    """

    def __init__(self) -> None:
        self._threads = FairThreads(2, "handshake")

    async def start_tls(
        self,
        sock: socket.socket,
        context: ssl.SSLContext,
        host: str | None,
        session: ssl.SSLSession | None = None,
    ) -> ssl.SSLSocket:
        """Start TLS as a client of `host`, or else as a server. Takes `sock` over. Raises OSError."""
        loop = asyncio.get_running_loop()
        with sock:  # wrapping detaches it
            secured = context.wrap_socket(
                sock,
                host is None,
                do_handshake_on_connect=False,
                suppress_ragged_eofs=False,
                server_hostname=host,
                session=session,
            )
        try:
            while wanted := await self._threads.run(host or "", _advance_handshake, secured):
                watch = loop.add_reader if wanted == ssl.SSL_ERROR_WANT_READ else loop.add_writer
                unwatch = loop.remove_reader if wanted == ssl.SSL_ERROR_WANT_READ else loop.remove_writer
                ready = asyncio.Event()
                watch(secured.fileno(), ready.set)
                try:
                    await ready.wait()
                finally:
                    unwatch(secured.fileno())
        except BaseException:
            secured.close()
            raise
        return secured


def _advance_handshake(sock: ssl.SSLSocket) -> int | None:
    """Give OpenSSL's code for what the handshake waits for, or None when it is done."""
    try:
        sock.do_handshake()
    except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as blocked:
        return blocked.errno
    return None


def describe_failure(error: ssl.SSLError, host: str) -> str:
    """Say why a handshake with `host` failed, without quoting the server or the library."""
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = _VERIFY_FAILURES.get(error.verify_code, "it is not valid for a server")
        if error.verify_code == _HOSTNAME_MISMATCH and "_" in host.partition(".")[0]:
            reason = _UNDERSCORE
        return f"The server's certificate was refused: {reason}."
    causes = (cause for text, cause in _HANDSHAKE_FAILURES.items() if text in str(error))
    return "The TLS handshake failed. " + next(causes, "The server must speak TLS 1.2 or newer on this port.")
