"""The one place that opens a connection for a step."""

import socket
import ssl

from aiohappyeyeballs import AddrInfoType, start_connection

from gateway.model.errors import Code, StepError
from gateway.outbound.connection import Connection
from gateway.outbound.guard import Addresses
from gateway.outbound.handshake import shake_hands

_NEXT_ADDRESS_SECONDS = 0.25  # RFC 8305, section 5
_MOST_ADDRESSES_TRIED = 16

_UNKNOWN_ISSUER = (
    "its issuer is not trusted. The server may have left out an intermediate certificate, "
    "or use a private CA that network.extra_ca_files should name"
)
_VERIFY_FAILURES = {  # OpenSSL's X509_V_ERR_* codes
    9: "it is not valid yet",
    10: "it has expired",
    18: "it is self-signed",
    19: "its root is not trusted",
    **dict.fromkeys((2, 20, 21), _UNKNOWN_ISSUER),
    **dict.fromkeys((62, 64), "it was issued for another host"),
}


async def connect(addresses: Addresses) -> socket.socket:
    """A TCP connection to whichever of the addresses answers first."""
    candidates: list[AddrInfoType] = [
        (family, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (address.ip, address.origin.port))
        for address in addresses[:_MOST_ADDRESSES_TRIED]
        for family in [socket.AF_INET6 if ":" in address.ip else socket.AF_INET]
    ]
    try:
        return await start_connection(candidates, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS, interleave=1)
    except OSError as error:
        raise _not_connected(error) from None


async def dial(addresses: Addresses, context: ssl.SSLContext) -> Connection:
    sock = await connect(addresses)
    try:
        peer = socket.inet_pton(sock.family, sock.getpeername()[0])
        address = next(each for each in addresses if each.packed == peer)
        connection = Connection(address.ip, (address.endpoint, context))
    except OSError as error:
        sock.close()
        raise _not_connected(error) from None
    try:
        await shake_hands(sock, connection, context, address.origin.host)
    except ssl.SSLCertVerificationError as error:
        raise certificate_refused(error.verify_code, str(error)) from None
    except (ssl.SSLEOFError, ssl.SSLSyscallError) as error:
        raise _not_connected(error) from None
    except ssl.SSLError as error:
        raise handshake_failed(str(error)) from None
    except OSError as error:
        raise _not_connected(error) from None
    connection.check_open()  # a server that has hung up already has been sent nothing
    return connection


def certificate_refused(verify_code: int, cause: str) -> StepError:
    reason = _VERIFY_FAILURES.get(verify_code, "it is not valid for a server")
    return StepError(Code.TLS_FAILED, f"The server's certificate was refused: {reason}.", cause=cause)


def handshake_failed(cause: str) -> StepError:
    message = "The TLS handshake failed. The server must speak TLS 1.2 or newer on this port."
    return StepError(Code.TLS_FAILED, message, cause=cause)


def _not_connected(error: OSError) -> StepError:
    return StepError(Code.CONNECT_FAILED, "No connection to the server could be made.", cause=repr(error))
