"""`promtool test rules`, with each alert both firing and quiet."""

import subprocess
from pathlib import Path

import pytest
import yaml

from tests.deploy.charts import CHART, rule_file
from tests.support.outside import ROOT, program

ALERTS = [alert["alert"] for alert in yaml.safe_load((CHART / "files/alerts.yaml").read_text())]


@pytest.fixture(scope="module")
def cases():
    suite = yaml.safe_load(Path(__file__).with_name("rules.test.yaml").read_text())
    suite["tests"].append(piling_up())
    return suite


def piling_up():
    """Too many series for the file: 2,000 groups, and one more at 20 minutes."""
    series = 'push_time_seconds{{job="stepguard", namespace="flows", process="{}"}}'
    groups = [{"series": series.format(n), "values": "0x40" if n else "_x20 0x20"} for n in range(2001)]
    name = "StepguardPushesPilingUp"
    alert = {
        "exp_labels": {"namespace": "flows", "severity": "warning"},
        "exp_annotations": {
            "summary": "The Pushgateway holds the counts of more than 2,000 ended pods.",
            "runbook": f"docs/observability.md#{name.lower()}",
        },
    }
    checks = [
        {"eval_time": "19m", "alertname": name, "exp_alerts": []},
        {"eval_time": "36m", "alertname": name, "exp_alerts": [alert]},
    ]
    return {"interval": "1m", "input_series": groups, "alert_rule_test": checks}


def test_the_rules_pass_promtool(cases, tmp_path):
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump(cases))
    for command in (["check", "rules", rule_file(tmp_path)], ["test", "rules", tmp_path / "cases.yaml"]):
        done = subprocess.run([program("promtool"), *command], capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("alert", ALERTS)
def test_each_alert_is_tested_both_ways_and_has_a_runbook_entry(cases, alert):
    checks = [check for case in cases["tests"] for check in case.get("alert_rule_test", ())]
    assert {bool(check["exp_alerts"]) for check in checks if check["alertname"] == alert} == {True, False}
    assert f"\n### {alert}\n" in (ROOT / "docs/observability.md").read_text()
