"""An HTTPS API that misbehaves as the path says: `/BEHAVIOUR/STEP`. Its answers name the step."""

import asyncio
import gzip
import json
import re
import socket
import ssl
import struct
from asyncio import StreamReader, StreamWriter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from bench.faults.hostile_ledger import Ledger
from tests.support.api import redirect, reply

SHORT_TIMEOUT = 0.3  # for steps that will never be answered

_OK = b"HTTP/1.1 200 OK\r\n"
_BOMB = gzip.compress(bytes(2**24)) * 8
_ENDLESS_PIECES = 2000
_PATH = re.compile(rb"\w+ /([a-z-]+)/(\d+)")
_LENGTH = re.compile(rb"\r\nContent-Length: (\d+)")

type Serve = Callable[[StreamReader, StreamWriter], Awaitable[None]]


def reset(writer: StreamWriter) -> None:
    if not writer.is_closing():
        writer.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
        )
    writer.transport.abort()


class Provider:
    def __init__(self, ledger: Ledger) -> None:
        self.ports: dict[str, int] = {}  # "api", and one for each fault that comes before HTTP
        self.gate = asyncio.Event()  # `held` steps wait for it
        self.held = 0
        self._ledger = ledger
        self._servers: list[asyncio.Server] = []
        self._writers: set[StreamWriter] = set()

    async def start(self, context: ssl.SSLContext) -> None:
        await self._listen("api", self._serve, context)
        await self._listen("reset-on-accept", _reset_at_once)
        await self._listen("reset-in-handshake", _reset_after_hello)
        await self._listen("stalled-handshake", _stall)

    def drop_connections(self) -> None:
        for writer in list(self._writers):
            writer.transport.abort()

    def close(self) -> None:
        self.drop_connections()
        for server in self._servers:
            server.close()

    async def _listen(self, name: str, serve: Serve, context: ssl.SSLContext | None = None) -> None:
        async def connected(reader: StreamReader, writer: StreamWriter) -> None:
            self._writers.add(writer)
            with suppress(OSError, asyncio.IncompleteReadError):
                await serve(reader, writer)
            self._writers.discard(writer)
            writer.close()

        self._servers.append(await asyncio.start_server(connected, "127.0.0.1", 0, ssl=context, backlog=2048))
        self.ports[name] = self._servers[-1].sockets[0].getsockname()[1]

    async def _serve(self, reader: StreamReader, writer: StreamWriter) -> None:
        while not writer.is_closing():
            head = await reader.readuntil(b"\r\n\r\n")
            path, length = _PATH.match(head), _LENGTH.search(head)
            assert path is not None, head
            behaviour, step = path[1].decode(), int(path[2])
            if behaviour == "landing":
                self._ledger.search(f"step {step}'s request to another origin", head)
            else:
                self._ledger.arrived(step)
            if behaviour == "reset-in-request":
                reset(writer)
                return
            if length and json.loads(await reader.readexactly(int(length[1])))["step"] != step:
                self._ledger.find(f"step {step} arrived with another's body")
            await self._answer(behaviour, step, head, writer)

    async def _answer(self, behaviour: str, step: int, head: bytes, writer: StreamWriter) -> None:  # noqa: C901
        document = {"step": step, "echo": head.decode()}  # with the credential in it
        whole = reply(document)
        match behaviour:
            case "well" | "landing":
                writer.write(whole)
            case "large":
                writer.write(reply(document | {"padding": "x" * 120_000}))
            case "stray-answer":
                writer.write(whole + reply({"step": -1}))
            case "redirect-away":
                query = head.split(b" ")[1].partition(b"?")[2].decode()
                writer.write(redirect(f"https://other.test:{self.ports['api']}/landing/{step}?{query}", 307))
            case "error-status":
                writer.write(reply(document, 503))
            case "garbage":
                writer.write(head)
            case "bomb":
                writer.write(reply(_BOMB, headers={"Content-Encoding": "gzip"}))
            case "reset-before-head" | "reset-in-head" | "reset-in-body":
                writer.write(
                    whole[: {"reset-before-head": 0, "reset-in-head": 20, "reset-in-body": -1}[behaviour]]
                )
                await asyncio.sleep(0)
                reset(writer)
            case "close-in-body":
                writer.write(whole[:-1])
                writer.close()
            case "drip":
                await _pour(writer, [whole[at : at + 40] for at in range(0, len(whole), 40)], 0.002)
            case "endless-drip":
                await _pour(writer, [_OK + b"\r\n", *[b"x"] * _ENDLESS_PIECES], 0.05)
            case "endless-headers":
                await _pour(writer, [_OK, *[b"A: b\r\n" * 500] * _ENDLESS_PIECES], 0.001)
            case "endless-body":
                await _pour(writer, [_OK + b"\r\n", *[b"x" * 2**16] * _ENDLESS_PIECES], 0.001)
            case "late":
                await asyncio.sleep(SHORT_TIMEOUT * 1.2)
                await _pour(writer, [whole], 0)
            case "held":
                self.held += 1
                await self.gate.wait()
                self.held -= 1
                await _pour(writer, [whole], 0)


async def _pour(writer: StreamWriter, pieces: list[bytes], gap: float) -> None:
    for piece in pieces:
        if writer.is_closing():
            return
        writer.write(piece)
        await writer.drain()
        await asyncio.sleep(gap)


async def _reset_at_once(_: StreamReader, writer: StreamWriter) -> None:
    reset(writer)


async def _reset_after_hello(reader: StreamReader, writer: StreamWriter) -> None:
    await reader.read(1)
    reset(writer)


async def _stall(reader: StreamReader, _: StreamWriter) -> None:
    await reader.read()
