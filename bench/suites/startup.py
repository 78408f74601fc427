"""Time to start and idle memory, beside a mitmdump with no addon; and the time of the quick commands."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from statistics import median

from bench.contenders import STEPGUARD, mitmdump_command
from bench.documents import MB
from bench.latency import median_ms
from bench.measure import in_turns
from bench.programs import PROXY_CORE, BenchError, comes_true, find, pinned, serving
from bench.report import Finding, Table, Target
from bench.rig import Rig
from bench.suites.validation import saved_step
from bench.usage import resident_bytes
from tests.support.ports import free_ports, is_listening
from tests.support.process import write_policy

_BARE = "mitmdump, no addon"


def run(rig: Rig) -> Iterator[Finding]:
    folder, (door, admin, proxy) = rig.folder(), free_ports(3)
    policy = write_policy(folder, rig.policy())
    serve = [find("stepguard"), "serve", f"--policy={policy}"]
    serve += [f"--listen=127.0.0.1:{door}", f"--admin=127.0.0.1:{admin}"]
    starts = {
        STEPGUARD: partial(_start, rig, serve, admin, partial(_is_ready, admin)),
        _BARE: partial(_start, rig, mitmdump_command(folder, proxy), proxy, partial(is_listening, proxy)),
    }
    in_turns(1, starts)  # bytecode is compiled, and mitmdump makes its CA
    samples = in_turns(rig.settings.rounds, starts)
    seconds = {name: median(each for each, _ in samples[name]) for name in starts}
    memory = {name: median(each for _, each in samples[name]) for name in starts}
    yield Table(
        ["Server", "Start to ready, s", "Idle memory, MB"], [[n, seconds[n], memory[n]] for n in starts]
    )
    yield Target("Start to ready, against bare mitmdump", seconds[STEPGUARD] / seconds[_BARE], 1)
    yield Target("Idle memory, against bare mitmdump", memory[STEPGUARD] / memory[_BARE], 1.15)
    yield Target("Idle memory", memory[STEPGUARD], 100, "MB")

    (folder / "step.json").write_text(json.dumps(saved_step(rig, 0)))
    commands = {"--help": [], "check": [policy], "validate": [folder / "step.json", f"--policy={policy}"]}
    runs = {name: partial(_time_command, name, *rest) for name, rest in commands.items()}
    for name, ms in median_ms(rig, runs, longer=0).items():
        yield Target(f"`stepguard {name}`", ms / 1000, 0.3, "s")
    imports = [_command(name, *rest, PYTHONPROFILEIMPORTTIME="1") for name, rest in commands.items()]
    yield Target("Of those, import mitmproxy", sum(" mitmproxy" in each for each in imports), 0, "commands")


def _start(
    rig: Rig, command: Sequence[object], port: int, is_ready: Callable[[], bool]
) -> tuple[float, float]:
    """Seconds until ready, and MB a little later."""
    started = time.perf_counter()
    with serving(command, port, PROXY_CORE, rig.folder() / "output.log") as process:
        if not comes_true(is_ready, seconds=30):
            raise BenchError(f"{command[0]} never became ready")
        seconds = time.perf_counter() - started
        time.sleep(rig.settings.seconds)
        return seconds, resident_bytes(process.pid) / MB


def _is_ready(admin_port: int) -> bool:
    with closing(HTTPConnection("127.0.0.1", admin_port, timeout=30)) as connection:
        connection.request("GET", "/readyz")
        return connection.getresponse().status == 200


def _time_command(*arguments: object) -> float:
    started = time.perf_counter()
    _command(*arguments)
    return time.perf_counter() - started


def _command(*arguments: object, **variables: str) -> str:
    """What it wrote to standard error."""
    command = [find("stepguard"), *map(str, arguments)]
    with pinned(PROXY_CORE):
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    if done.returncode:
        raise BenchError(f"stepguard {arguments[0]} failed: {done.stdout}{done.stderr[-500:]}")
    return done.stderr
