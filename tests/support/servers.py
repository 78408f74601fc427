"""Other programs' servers, run for the length of a block."""

import subprocess
from contextlib import contextmanager

import httpx


@contextmanager
def background(command, log):
    with log.open("ab") as out, subprocess.Popen(list(map(str, command)), stdout=out, stderr=out) as process:
        try:
            yield process
        finally:
            process.kill()


def answers(client, path):
    try:
        return client.get(path).is_success
    except httpx.TransportError:
        return False
