"""`/v1/validate` on whole flows."""

from collections.abc import Iterator
from typing import Any

from bench.api import DOMAIN
from bench.calls import Exchange, door_request
from bench.contenders import stepguard
from bench.latency import call_ms
from bench.report import Cell, Finding, Table
from bench.rig import Rig


def run(rig: Rig) -> Iterator[Finding]:
    rows: list[list[Cell]] = []
    with stepguard(rig) as gateway:
        for count in (50, 500):
            flow = {"steps": [saved_step(rig, number) for number in range(count)]}
            exchange = Exchange(
                door_request("/v1/validate", flow), '{"valid":true', f"//s{count - 1}.{DOMAIN}"
            )
            ms = call_ms(rig, gateway, f"validate {count}", exchange)
            rows.append([f"{count} steps", ms, ms * 1000 / count])
    yield Table(["Flow", "Time, ms", "For each step, µs"], rows)


def saved_step(rig: Rig, number: int) -> dict[str, Any]:
    parameters = {
        "method": "POST",
        "url": f"https://s{number}.{DOMAIN}:{rig.api.port}/contacts/{{{{ contact.id }}}}",
        "headers": {"X-Trace": "{{ trace }}"},
        "body": {"email": "{{ contact.email }}", "stage": number},
    }
    return {"step_id": f"step-{number}", "connection_id": "bearer", "parameters": parameters}
