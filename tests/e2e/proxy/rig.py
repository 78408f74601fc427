"""Clients for the proxy door, and a server for what `Api` cannot do: act before a request has ended."""

import http.client
import json
import os
import socket
import ssl
import subprocess
from base64 import b64encode
from contextlib import suppress

import h2.connection
import h2.events
import requests

from tests.support.api import Api, server_context
from tests.support.outside import program
from tests.support.ports import eventually

SELECT = "Stepguard-Connection"


class Door:
    def __init__(self, world, policy=None, **options):
        self.world = world
        self.gateway = world.gateway(
            {"proxy": {"ca_dir": "ca"}, **(policy or world.policy())}, proxy=True, **options
        )
        self.address = ("127.0.0.1", self.gateway.proxy_port)
        self.url = f"http://127.0.0.1:{self.gateway.proxy_port}"
        self.ca = str(world.folder / "ca" / "ca.pem")

    def session(self):
        session = requests.Session()
        session.trust_env, session.verify = False, self.ca
        session.proxies = {"https": self.url, "http": self.url}
        return session

    def request(self, method, url, credential=None, headers=None, **options):
        headers = {**({SELECT: credential} if credential else {}), **(headers or {})}
        with self.session() as session:
            return session.request(method, url, headers=headers, timeout=30, **options)

    def get(self, url, credential=None, **options):
        return self.request("GET", url, credential, **options)

    def curl(self, *arguments, **options):
        command = [program("curl"), "-sS", "--proxy", self.url, "--cacert", self.ca, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, timeout=40, env={"PATH": os.defpath}, **options)

    def dial(self):
        return socket.create_connection(self.address, timeout=30)

    def connect(self, authority, headers=""):
        """The socket, and the answer to its CONNECT."""
        sock = self.dial()
        sock.sendall(f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{headers}\r\n".encode())
        return sock, read_answer(sock, "CONNECT")

    def secure(self, api, headers="", server_name=None, alpn=None, ca=None):
        sock, answer = self.connect(f"{api.name}:{api.port}", headers)
        assert answer.status == 200, answer.body
        context = ssl.create_default_context(cafile=ca or self.ca)
        context.check_hostname = server_name is None
        if alpn:
            context.set_alpn_protocols([alpn])
        return context.wrap_socket(
            sock, server_hostname=api.name if server_name is None else server_name or None
        )

    def ask(self, url, method="GET", headers="", login=""):
        """The answer to a request, or to the CONNECT before it if that is refused."""
        authority, _, path = url.removeprefix("https://").partition("/")
        sock, answer = self.connect(authority if ":" in authority else f"{authority}:443", login)
        with sock:
            if answer.status != 200:
                return answer
            context = ssl.create_default_context(cafile=self.ca)
            with context.wrap_socket(sock, server_hostname=authority.partition(":")[0].rstrip(".")) as tls:
                tls.sendall(f"{method} /{path} HTTP/1.1\r\nHost: {authority}\r\n{headers}\r\n".encode())
                return read_answer(tls, method)

    def record(self, answer):
        return self.gateway.record({"request_id": answer.headers["Stepguard-Request-Id"]})

    def record_with(self, **fields):
        return eventually(lambda: [r for r in self.gateway.audit() if fields.items() <= r.items()])[-1]


def head(api, path="/", method="GET", headers=""):
    return f"{method} {path} HTTP/1.1\r\nHost: {api.name}:{api.port}\r\n{headers}\r\n".encode("latin-1")


def basic(login):
    return f"Proxy-Authorization: Basic {b64encode(login.encode()).decode()}\r\n"


def read_answer(sock, method="GET"):
    answer = http.client.HTTPResponse(sock, method=method)
    answer.begin()
    answer.body = b"" if method == "CONNECT" and answer.status == 200 else answer.read()
    answer.close()
    is_problem = answer.headers["Content-Type"] == "application/problem+json" and answer.body
    answer.problem = json.loads(answer.body) if is_problem else None
    return answer


def read_until(sock, mark):
    data = b""
    while mark not in data:
        piece = sock.recv(2**16)
        assert piece, data
        data += piece
    return data


def read_rest(sock):
    data = b""
    with suppress(ConnectionError, ssl.SSLError):
        while piece := sock.recv(2**16):
            data += piece
    return data


class Http2:
    """A client that sends exactly what it is told to, and grants no window unless asked."""

    def __init__(self, door, api):
        self.sock, self._authority = door.secure(api, alpn="h2"), f"{api.name}:{api.port}"
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(validate_outbound_headers=False))
        self.h2.initiate_connection()

    def send(self, path="/", method="GET", extra=(), end=True, **pseudo):
        stream = self.h2.get_next_available_stream_id()
        pseudo = {"method": method, "scheme": "https", "authority": self._authority, "path": path, **pseudo}
        self.h2.send_headers(stream, [*((f":{k}", v) for k, v in pseudo.items()), *extra], end_stream=end)
        self.flush()
        return stream

    def flush(self):
        self.sock.sendall(self.h2.data_to_send())

    def status(self, stream):
        """None if the stream or the connection is ended first."""
        while data := self.sock.recv(2**16):
            for event in self.h2.receive_data(data):
                if isinstance(event, h2.events.ResponseReceived) and event.stream_id == stream:
                    return int(dict(event.headers)[b":status"])
                if isinstance(event, (h2.events.StreamReset, h2.events.ConnectionTerminated)):
                    return None
            self.flush()
        return None


class RawServer(Api):
    """`serve(sock)` gets each connection once TLS is up."""

    def __init__(self, world, serve):
        self.serve = serve
        super().__init__(server_context(world.authority, "raw.test"), "raw.test")
        world.ports.append(self.port)

    def _serve(self, plain, number):
        with suppress(OSError), plain, self.context.wrap_socket(plain, server_side=True) as sock:
            self.serve(sock)
