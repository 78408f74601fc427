"""A policy with 10,000 rules and 10,000 credentials: loading it, running under it, and reloading it."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench.api import DOMAIN, TOKEN
from bench.contenders import stepguard
from bench.documents import MB
from bench.latency import DELAY_COLUMNS, delay_cells, p99, small_steps_during
from bench.measure import Trial, compare
from bench.programs import BenchError, comes_true
from bench.report import Finding, Table, Target
from bench.rig import Rig
from bench.usage import resident_bytes
from tests.support.process import GatewayProcess

_ENTRIES = 10_000


def run(rig: Rig) -> Iterator[Finding]:
    with stepguard(rig) as small, stepguard(rig, _large_policy(rig)) as large:
        gateways = {"One credential, no rules": small, "10,000 of each": large}
        memory = {name: resident_bytes(each.pid) / MB for name, each in gateways.items()}
        figures = compare(rig, {name: Trial(each) for name, each in gateways.items()}, longer=2)
        assert large.gateway is not None
        delays = small_steps_during(rig, large, partial(_reload, large.gateway))
    yield Table(
        ["Policy", "Start to ready, s", "Idle memory, MB", "CPU a step, µs"],
        [[name, each.start_seconds, memory[name], figures[name].cpu_us] for name, each in gateways.items()],
    )
    yield Table(["During", *DELAY_COLUMNS], [["A reload of the large policy", *delay_cells(delays)]])
    small_cpu, large_cpu = (each.cpu_us for each in figures.values())
    yield Target("Start to ready with the large policy", large.start_seconds, 3, "s")
    yield Target("CPU a step, large policy against small", large_cpu / small_cpu, 1.1)
    yield Target("p99 of small steps during its reload", p99(delays), 50, "ms")


def _large_policy(rig: Rig) -> dict[str, Any]:
    """Every tenth rule is for the API's own hosts, and the one that allows the step comes last."""
    policy, folder, rules = rig.policy(default_action="deny"), rig.folder(), []
    for number in range(1, _ENTRIES):
        name, host = f"tenant-{number}", f"tenant-{number}.example"
        (folder / name).write_text(f"{TOKEN}-{number}")
        credential = {
            "type": "bearer",
            "secret": {"file": str(folder / name)},
            "origins": [f"https://{host}"],
        }
        policy["credentials"][name] = credential
        hosts = [host if number % 10 else f"*.{DOMAIN}"]
        rules.append({"name": name, "action": "allow", "hosts": hosts, "paths": [f"/v{number}/*"]})
    rules.append({"name": "api", "action": "allow", "hosts": [f"*.{DOMAIN}"], "paths": ["/get/*"]})
    return policy | {"rules": rules}


def _reload(gateway: GatewayProcess) -> None:
    path, changed = gateway.folder / "policy.yaml", gateway.folder / "policy.new"
    changed.write_text(path.read_text().replace("/v1/*", "/v0/*"))
    reloads = gateway.stderr.count("is in force")
    changed.replace(path)
    if not comes_true(lambda: gateway.stderr.count("is in force") > reloads, seconds=60):
        raise BenchError(f"the policy was not reloaded: {gateway.stderr[-500:]}")
    time.sleep(0.2)  # the old policy is freed after that line
