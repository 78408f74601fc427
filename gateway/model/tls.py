"""What a connection presents when the server asks who is calling."""

from msgspec import Struct


class ClientCertificate(Struct, frozen=True, cache_hash=True, gc=False):
    """The leaf comes first in `chain_pem`. `key_pem` is not encrypted and belongs to the leaf."""

    chain_pem: bytes
    key_pem: bytes

    def __repr__(self) -> str:
        return "ClientCertificate()"
