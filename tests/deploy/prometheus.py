"""A real Prometheus and a real Pushgateway, on loopback."""

from contextlib import contextmanager

import httpx
import yaml

from tests.deploy.charts import rule_file
from tests.support.outside import program
from tests.support.ports import eventually, free_port
from tests.support.servers import answers, background


class Server(httpx.Client):
    def __init__(self, port):
        self.address = f"127.0.0.1:{port}"
        self.url = f"http://{self.address}"
        super().__init__(base_url=self.url, trust_env=False, timeout=30)

    def data(self, path, **parameters):
        answer = self.get(f"/api/v1/{path}", params=parameters).json()
        assert answer["status"] == "success", answer
        return answer["data"]

    def values(self, query):
        return [float(each["value"][1]) for each in self.data("query", query=query)["result"]]


@contextmanager
def _running(name, folder, *arguments):
    port = free_port()
    command = [program(name), f"--web.listen-address=127.0.0.1:{port}", *arguments]
    with background(command, folder / f"{name}.log"), Server(port) as server:
        eventually(lambda: answers(server, "/-/ready"), 60)
        yield server


def running_pushgateway(folder):
    return _running("prometheus-pushgateway", folder, "--persistence.file=")


def running_prometheus(folder, gateways, pushgateway):
    """With the chart's rules, and the labels that a PodMonitor gives."""
    pods = [
        {
            "targets": [f"127.0.0.1:{gateway.admin_port}"],
            "labels": {"namespace": "flows", "pod": f"pod-{number}"},
        }
        for number, gateway in enumerate(gateways)
    ]
    receiver = {
        "targets": [pushgateway.address],
        "labels": {"namespace": "monitoring", "pod": "pushgateway-0"},
    }
    settings = {
        "global": {"scrape_interval": "1s"},
        "rule_files": [str(rule_file(folder, interval=2))],
        "scrape_configs": [
            {"job_name": "stepguard", "static_configs": pods},
            {"job_name": "pushgateway", "honor_labels": True, "static_configs": [receiver]},
        ],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(settings))
    arguments = f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/tsdb"
    return _running("prometheus", folder, *arguments)
