"""The trust store: public roots, the policy's extra ones, and no way to skip verification."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import certifi

from gateway.model.errors import Code, StepError
from gateway.model.tls import ClientCertificate

_MOST_CONTEXTS = 256  # each holds its own copy of the public roots


class TrustStore:
    def __init__(self, extra_roots_pem: str) -> None:
        self.extra_roots_pem = extra_roots_pem
        self.context = lru_cache(maxsize=_MOST_CONTEXTS)(self._new_context)

    def _new_context(self, certificate: ClientCertificate | None) -> ssl.SSLContext:
        # Not create_default_context(): with SSLKEYLOGFILE set, that one writes the session keys to a file.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.hostname_checks_common_name = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # an issuing CA may stand as a root
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(["http/1.1"])
        context.load_verify_locations(certifi.where(), cadata=self.extra_roots_pem or None)
        if certificate:
            _present(context, certificate)
        return context


def _present(context: ssl.SSLContext, certificate: ClientCertificate) -> None:
    try:
        with _as_file(certificate.chain_pem) as chain, _as_file(certificate.key_pem) as key:
            context.load_cert_chain(chain, key, password="")  # OpenSSL would otherwise prompt for one
    except OSError as error:
        message = "The credential's client certificate is unusable."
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
