"""The TLS handshake on a non-blocking socket."""

import asyncio
import socket
import ssl


async def shake_hands(sock: socket.socket, context: ssl.SSLContext, host: str | None) -> ssl.SSLSocket:
    """As a client of `host`, or else as a server. Takes `sock` over. Has no time limit. Raises OSError."""
    loop = asyncio.get_running_loop()
    with sock:  # wrapping detaches it
        secured = context.wrap_socket(
            sock,
            host is None,
            do_handshake_on_connect=False,
            suppress_ragged_eofs=False,
            server_hostname=host,
        )
    try:
        while True:
            try:
                secured.do_handshake()
                return secured
            except ssl.SSLWantReadError:
                watch, unwatch = loop.add_reader, loop.remove_reader
            except ssl.SSLWantWriteError:
                watch, unwatch = loop.add_writer, loop.remove_writer
            ready = asyncio.Event()
            watch(secured.fileno(), ready.set)
            try:
                await ready.wait()
            finally:
                unwatch(secured.fileno())
    except BaseException:
        secured.close()
        raise
