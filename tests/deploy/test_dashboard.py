"""A real Prometheus, with the chart's rules, watching real gateways."""

import json
import math
import re

from tests.deploy.charts import CHART
from tests.deploy.prometheus import running_prometheus
from tests.support.api import CLOSE, reply
from tests.support.outside import ROOT
from tests.support.ports import eventually
from tests.support.world import TOKEN

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
VARIABLES = {
    "$namespace": ".+",
    "$__range": "1h",
    "$__rate_interval": "1m",
    "$__interval_ms": "60000",
    "$__interval": "1m",
}


def queries():
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            yield panel["title"], re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], target["expr"])


def watched_policy(world, pushgateway=None):
    rules = [
        {"name": "no-deletes", "action": "deny", "methods": ["DELETE"]},
        {"name": "trial", "action": "deny", "methods": ["PUT"], "observe": True},
    ]
    push = pushgateway and {"url": pushgateway.url, "labels": {"namespace": "flows"}}
    return world.policy(rules=rules, metrics={"push": push})


def lose_a_write(gateway, api):
    assert gateway.step(api.on("/lost", CLOSE), method="POST")["delivery"] == "unknown"


def mixed_traffic(gateway, api, number):
    gateway.step(api.on("/echo", reply({"token": TOKEN})), connection_id="crm")
    gateway.step(api.on("/denied", reply(status=401)), connection_id="erp")
    retry = {"max_attempts": 2, "on_status": [503], "delay_seconds": 0.01}
    gateway.step(api.on("/flaky", reply(status=503), reply()), retry=retry)
    for method in ("DELETE", "PUT", "POST", "POST"):
        gateway.step(api.url, method=method, operation_id=f"{method}-{number}")
    gateway.faults("http://api.test")
    lose_a_write(gateway, api)


def test_every_query_has_data_and_every_rule_runs(world, pushgateway, tmp_path):
    gateway = world.gateway(watched_policy(world))
    with running_prometheus(tmp_path, [gateway], pushgateway) as prometheus:
        for number in range(2):
            mixed_traffic(gateway, world.api, number)
            sent = [gateway.metric("requests_total")]
            eventually(lambda sent=sent: prometheus.values(dict(queries())["Requests"]) == sent, 40)
        for title, query in queries():
            eventually(lambda query=query: prometheus.values(query), 10)
            assert all(map(math.isfinite, prometheus.values(query))), title
        variable = DASHBOARD["templating"]["list"][1]["query"]
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable).groups()
        assert prometheus.data(f"label/{label}/values", **{"match[]": series}) == ["flows"]
        rules = [rule for group in prometheus.data("rules")["groups"] for rule in group["rules"]]
        assert {rule["health"] for rule in rules} == {"ok"}

    exposed = set(re.findall(r"# TYPE (stepguard_\w+)", gateway.metrics_text()))
    used = set(re.findall(r"(?<![:\w])stepguard_\w+", " ".join(rule["query"] for rule in rules)))
    assert {name.removesuffix("_bucket") for name in used} <= exposed
    documented = re.findall(r"^\| `(\w+)`", (ROOT / "docs/observability.md").read_text(), re.MULTILINE)
    assert exposed <= {f"stepguard_{name}" for name in documented}


def test_pushed_counts_reach_the_dashboard_and_the_alert_once(world, pushgateway, tmp_path):
    scraped, *unseen = (world.gateway(watched_policy(world, pushgateway)) for _ in range(3))
    panels = dict(queries())
    alert = 'ALERTS{alertname="StepguardUnknownWrites", alertstate="firing", namespace="flows"}'
    with running_prometheus(tmp_path, [scraped], pushgateway) as prometheus:
        scraped.step(world.api.url)
        eventually(lambda: prometheus.values(panels["Requests"]) == [1], 40)
        assert (prometheus.values(panels["Unknown writes"]), prometheus.values(alert)) == ([0], [])

        for gateway in unseen:
            lose_a_write(gateway, world.api)
            gateway.stop()
        eventually(
            lambda: prometheus.values(panels["Unknown writes"]) == [2] and prometheus.values(alert), 40
        )

        lose_a_write(scraped, world.api)
        scraped.stop()
        # Until the rules have run well after this push was scraped.
        latest = "max(timestamp(namespace:stepguard_requests:increase)) - max(push_time_seconds) > 8"
        eventually(lambda: prometheus.values(latest), 40)
        assert prometheus.values(panels["Requests"]) == [4]
        assert prometheus.values(panels["Unknown writes"]) == [3]
        timed = (
            'sum_over_time(namespace:stepguard_request_duration_seconds_bucket:increase{le=~"60|60.0"}[1h])'
        )
        assert prometheus.values(timed) == [4]
