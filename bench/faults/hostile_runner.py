"""A runner that submits numbered steps, sometimes rudely, and checks every answer."""

import asyncio
import random
import re
from asyncio import StreamReader, StreamWriter
from time import monotonic
from typing import Any

import msgspec

from bench.faults.hostile_provider import SHORT_TIMEOUT, Provider, reset
from bench.faults.hostile_target import Target
from tests.support.process import make_step
from tests.support.wire import post

# Each behaviour of the provider or of DNS, and the outcomes that are right for it.
FAULTS = {
    **dict.fromkeys(("large", "stray-answer", "redirect-away", "drip"), ("ok",)),
    **dict.fromkeys(("reset-on-accept", "reset-in-handshake"), ("connect_failed",)),
    **dict.fromkeys(("reset-in-request", "reset-before-head", "reset-in-head"), ("connection_lost",)),
    **dict.fromkeys(("reset-in-body", "close-in-body"), ("connection_lost",)),
    **dict.fromkeys(("stalled-handshake", "endless-drip"), ("timeout",)),
    **dict.fromkeys(("endless-body", "bomb"), ("response_too_large",)),
    "late": ("timeout", "ok"),
    "endless-headers": ("response_headers_too_large",),
    "garbage": ("bad_response",),
    "error-status": ("error_status",),
    "dns-silent": ("timeout", "dns_unavailable"),  # it may join a look-up that is about to give up
    "dns-failing": ("dns_unavailable",),
    "dns-missing": ("address_refused",),
}
RUDENESS = ("hang-up", "reset", "hang-up-in-request", "drip")

_FAULT_NAMES = list(FAULTS)
_FAULT_SHARE, _RUDE_SHARE = 0.04, 0.005
_PATIENCE_SECONDS = 60
_LENGTH = re.compile(rb"\r\nContent-Length: (\d+)")


class Runner:
    def __init__(self, target: Target, provider: Provider, seed: str) -> None:
        self.answered_in = 0.0
        self._target, self._provider, self._ledger = target, provider, target.ledger
        self._chance = random.Random(seed)
        self._link: tuple[StreamReader, StreamWriter] | None = None

    async def any_step(self) -> None:
        chance = self._chance
        behaviour = chance.choice(_FAULT_NAMES) if chance.random() < _FAULT_SHARE else "well"
        rudeness = chance.choice(RUDENESS) if chance.random() < _RUDE_SHARE else None
        if await self.step(behaviour, rudeness) in ("503", "no gateway"):
            await asyncio.sleep(0.1)

    async def step(self, behaviour: str, rudeness: str | None = None) -> str:
        """Submits one step, and returns its outcome."""
        began, is_write = monotonic(), self._chance.random() < 0.5
        number = self._ledger.new_step(is_write)
        request = post(msgspec.json.encode(self._document(number, behaviour, is_write)))
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                outcome, delivery = await self._exchange(number, request, rudeness)
        except TimeoutError:
            outcome, delivery = "no answer", None
            self.close()
        except (OSError, asyncio.IncompleteReadError):
            outcome, delivery = "no gateway", "not_sent"  # a draining gateway answers all that it took on
            self.close()
        self._ledger.told(number, outcome, delivery)
        self._target.tried[behaviour] += 1
        if outcome not in (*FAULTS.get(behaviour, ("ok",)), "runner left") and not self._target.excuses(
            outcome, began
        ):
            self._ledger.find(f"step {number} ({behaviour}) ended as {outcome}")
        return outcome

    def close(self) -> None:
        if self._link is not None:
            self._link[1].close()
            self._link = None

    def _document(self, number: int, behaviour: str, is_write: bool) -> dict[str, Any]:
        ports, given = self._provider.ports, dict[str, Any]()
        host = f"{behaviour}.test" if behaviour.startswith("dns-") else "api.test"
        if host == "api.test" and behaviour not in ports:
            given["connection_id"] = self._chance.choice(["header", "query"])
        if "timeout" in FAULTS.get(behaviour, ()):
            given["timeout_seconds"] = SHORT_TIMEOUT
        if is_write:
            padding = "x" * 200_000 * (behaviour == "reset-in-request")
            given |= {"method": "POST", "body": {"step": number, "padding": padding}}
        url = f"https://{host}:{ports.get(behaviour, ports['api'])}/{behaviour}/{number}"
        retry = {"max_attempts": 2, "on_status": [503], "delay_seconds": 0.01}  # which a write must ignore
        return dict(make_step(url, step_id=str(number), retry=retry, **given))

    async def _exchange(self, number: int, request: bytes, rudeness: str | None) -> tuple[str, str | None]:
        if self._link is None or self._link[0].at_eof() or self._link[1].is_closing():
            self.close()
            self._link = await asyncio.open_connection("127.0.0.1", self._target.gateway.port)
        reader, writer = self._link
        if rudeness in ("drip", "hang-up-in-request"):
            middle = self._chance.randrange(1, len(request))
            writer.write(request[:middle])
            await asyncio.sleep(0.02)
            await writer.drain()
            request = request[middle:] if rudeness == "drip" else b""
        sent = monotonic()
        writer.write(request)
        if rudeness not in (None, "drip"):
            await asyncio.sleep(self._chance.choice([0, 0.001, 0.01]))
            if rudeness == "reset":
                reset(writer)
            self.close()
            return "runner left", None if request else "not_sent"
        head = await reader.readuntil(b"\r\n\r\n")
        length = _LENGTH.search(head)
        assert length is not None, head
        body = await reader.readexactly(int(length[1]))
        self.answered_in = monotonic() - sent
        if b"Connection: close" in head:
            self.close()
        return self._judge(number, head[9:12].decode(), body)

    def _judge(self, number: int, status: str, body: bytes) -> tuple[str, str]:
        self._ledger.search(f"step {number}'s result", body)
        if status != "200":
            return status, "not_sent"
        result = msgspec.json.decode(body)
        self._ledger.result(result["request_id"], number)
        if result["ok"] and result["output"]["body"]["step"] != number:
            self._ledger.find(f"step {number} got the answer of step {result['output']['body']['step']}")
        return "ok" if result["ok"] else result["error"]["code"], result["delivery"]
