"""A scriptable HTTPS server on loopback. It reads with h11, and writes whatever bytes a test gives."""

import json
import socket
import ssl
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass

import h11

CLOSE = object()
"""As a reply, or among its pieces: close the connection here."""
RESET = object()
"""The same, with a TCP reset."""


@dataclass
class Seen:
    method: str
    target: str
    fields: list
    body: bytes
    server_name: str | None
    connection: int
    client_certificate: dict | None

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def headers(self):
        return dict(self.fields)


def reply(body=b"", status=200, headers=None, content_type=None):
    """A whole response. A body that is neither text nor bytes is sent as JSON."""
    if not isinstance(body, (bytes, str)):
        body, content_type = json.dumps(body), content_type or "application/json"
    body = body.encode() if isinstance(body, str) else body
    fields = [
        *(headers.items() if isinstance(headers, dict) else headers or ()),
        ("Content-Length", len(body)),
    ]
    if content_type:
        fields.append(("Content-Type", content_type))
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields)
    return f"HTTP/1.1 {status} {'OK' if status == 200 else 'Other'}\r\n{lines}\r\n".encode() + body


def redirect(location, status=302):
    return reply(status=status, headers={"Location": location})


class Api:
    """`api.on(path, *replies)` scripts a path; the last reply repeats. Other paths answer `{"ok": true}`.

    A reply is bytes, CLOSE, RESET, an iterable of those, or a function from the `Seen` request to one.
    """

    def __init__(self, context, name="api.test", address="127.0.0.1", port=0):
        self.context = context
        self.context.sni_callback = lambda sock, server_name, _: setattr(sock, "server_name", server_name)
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, port), family=family, backlog=1024)
        self.name, self.port = name, self._listener.getsockname()[1]
        self.url = f"https://{name}:{self.port}"
        self._open = set()
        self.reset()
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        self.drop_connections()
        self.requests, self.connections, self._script = [], 0, {}

    def on(self, path, *replies):
        self._script[path] = list(replies)
        return self.url + path

    def drop_connections(self):
        for sock in list(self._open):
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.drop_connections()

    def _accept(self):
        with suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.connections += 1
                threading.Thread(target=self._serve, args=(sock, self.connections), daemon=True).start()

    def _serve(self, plain, number):
        with (
            suppress(OSError, h11.ProtocolError),
            plain,
            self.context.wrap_socket(plain, server_side=True) as sock,
        ):
            self._open.add(sock)
            try:
                while (seen := _read_request(sock, number)) and self._answer(sock, seen):
                    pass
            finally:
                self._open.discard(sock)

    def _answer(self, sock, seen):
        self.requests.append(seen)
        script = self._script.get(seen.path) or [reply({"ok": True})]
        answer = script.pop(0) if len(script) > 1 else script[0]
        answer = (answer(seen) if callable(answer) else answer) or b""
        for piece in [answer] if answer in (CLOSE, RESET) or isinstance(answer, bytes) else answer:
            if piece is RESET:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if piece in (CLOSE, RESET):
                return False
            sock.sendall(piece)
        return True


def _read_request(sock, number):
    parser, head, body = h11.Connection(h11.SERVER, max_incomplete_event_size=2**20), None, []
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            parser.receive_data(sock.recv(2**16))
        elif isinstance(event, h11.Request):
            head = event
        elif isinstance(event, h11.Data):
            body.append(event.data)
        else:
            return None
    fields = [(name.decode(), value.decode()) for name, value in head.headers]
    server_name = getattr(sock, "server_name", None)
    return Seen(
        head.method.decode(),
        head.target.decode(),
        fields,
        b"".join(body),
        server_name,
        number,
        sock.getpeercert(),
    )


def server_context(authority, *names, **options):
    """`authority` is a `trustme.CA`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*names, **options).configure_cert(context)
    return context
