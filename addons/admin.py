"""The admin port: `/metrics`, `/healthz` and `/readyz`, and nothing else."""

from addons.listener.client import Client
from addons.listener.requests import Incoming
from addons.problems import WrongMethodError, turn_away
from gateway.engine.gateway import Gateway
from gateway.model.errors import ProblemError
from gateway.telemetry.record import new_request_id

_TEXT = b"text/plain; charset=utf-8"
_METRICS = b"text/plain; version=0.0.4; charset=utf-8"


class Admin:
    name = "admin"

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._is_running = False

    def running(self) -> None:
        self._is_running = True  # every door is listening

    def tls(self) -> None:
        return None

    async def handle(self, client: Client, request: Incoming) -> None:
        try:
            client.reply(request, 200, *await self._answer(request))
        except ProblemError as error:
            turn_away(client, request, error, new_request_id())

    async def _answer(self, request: Incoming) -> tuple[bytes, bytes]:
        if request.problem:
            raise request.problem
        if request.path not in (b"/metrics", b"/healthz", b"/readyz"):
            raise ProblemError(404, "not_found", "This port has /metrics, /healthz and /readyz.")
        if request.method not in (b"GET", b"HEAD"):
            raise WrongMethodError("GET, HEAD")
        if request.path == b"/metrics":
            return _METRICS, await self._gateway.recorder.exposition()
        if request.path == b"/readyz":
            if not self._is_running:
                raise ProblemError(503, "starting", "The gateway is starting.")
            self._gateway.check_accepting()
        return _TEXT, b"ok\n"
