"""The least that a mitmproxy addon needs for the job: call over TLS, add the token, log a line."""

import socket
from pathlib import Path

_log = Path("@folder/access.log").open("a", buffering=1)  # noqa: SIM115  (open as long as the process runs)

# mitmproxy has no setting for the resolver of its own connections, and no query may leave the machine.
_getaddrinfo = socket.getaddrinfo
socket.getaddrinfo = lambda _, *rest, **options: _getaddrinfo("127.0.0.1", *rest, **options)


def request(flow):
    flow.request.scheme = "https"
    flow.request.headers["Authorization"] = "Bearer @token"


def response(flow):
    print(flow.request.method, flow.request.url, flow.response.status_code, file=_log)
