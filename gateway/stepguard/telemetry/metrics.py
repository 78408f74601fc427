"""Prometheus metrics. Labels hold only fixed words and the policy's names, so steps cannot add series.

Counting is plain arithmetic on the event loop. prometheus-client's own metric objects take a lock and
check labels on each call, so it is used only to expose the totals.
"""

import collections
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from secrets import token_hex
from socket import gethostname
from typing import TYPE_CHECKING, NamedTuple

from stepguard.errors import Code, Delivery
from stepguard.telemetry.audit import INVALID, OK, AuditRecord

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Metric

type Labels = tuple[str, ...]

DOORS = ("steps", "proxy")

_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_bucket_of = partial(bisect_left, [bound * 1000 for bound in _BUCKETS])
_REFUSALS = frozenset(
    {
        Code.ADDRESS_REFUSED,
        Code.HTTPS_REQUIRED,
        Code.POLICY_DENIED,
        Code.REDIRECT_REFUSED,
        Code.RATE_LIMITED,
        Code.PROVIDER_DOWN,
    }
)
_STATUS_LABELS = [str(s) if s in (401, 403, 429) else f"{s // 100}xx" for s in range(1000)]


class Measurement(NamedTuple):
    """A value that is read from its owner at each scrape. A name that ends in `_total` is a counter."""

    name: str
    description: str
    values: float | Mapping[str, float]
    label: str | None = None


class Counter(defaultdict[Labels, int]):
    def __init__(self, name: str, description: str, *labels: str) -> None:
        super().__init__(int)
        self.header = name, description, labels

    def family(self) -> "Metric":
        from prometheus_client.core import CounterMetricFamily

        name, description, labels = self.header
        family = CounterMetricFamily(f"stepguard_{name}", description, labels=labels)
        for values, count in list(self.items()):
            family.add_metric(values, count)
        return family


class Histogram:
    def __init__(self, name: str, description: str, *labels: str) -> None:
        self._header = name, description, labels
        # A count for each bucket and for +Inf, then the sum.
        self._rows: defaultdict[Labels, list[float]] = defaultdict(lambda: [0] * (len(_BUCKETS) + 2))

    def observe(self, labels: Labels, milliseconds: list[float]) -> None:
        row = self._rows[labels]
        for bucket, count in collections.Counter(map(_bucket_of, milliseconds)).items():
            row[bucket] += count
        row[-1] += sum(milliseconds) / 1000

    def family(self) -> "Metric":
        from prometheus_client.core import HistogramMetricFamily

        name, description, labels = self._header
        family = HistogramMetricFamily(f"stepguard_{name}", description, labels=labels)
        bounds = [*(f"{bound:g}" for bound in _BUCKETS), "+Inf"]  # as a Pushgateway would rewrite them
        for values, (*counts, total) in list(self._rows.items()):
            family.add_metric(values, list(zip(bounds, accumulate(counts), strict=True)), total)
        return family


class Metrics:
    def __init__(self, readings: Callable[[], Iterable[Measurement]]) -> None:
        self._readings = readings
        self._process: str | None = None
        self._requests = Counter("requests", "Requests, by how they ended.", "door", "outcome")
        self._duration = Histogram("request_duration_seconds", "Time to answer a request.", "door")
        self._responses = Counter(
            "upstream_responses", "Answers from providers.", "caller", "credential", "status"
        )
        self._failures = Counter(
            "upstream_failures", "Hops that got no answer.", "credential", "rule", "code"
        )
        self._upstream = Histogram("upstream_duration_seconds", "Time for one hop.", "credential", "rule")
        self._refusals = Counter("refusals", "Requests that the policy stopped.", "caller", "code", "rule")
        self._observed = Counter("observed_denials", "Requests that a rule would deny.", "caller", "rule")
        self._unknown = Counter("unknown_writes", "Writes sent with no complete answer.", "caller")
        self._retries = Counter("retries", "Attempts after a step's first.", "caller")
        self._replays = Counter("replays", "Results served from the journal.", "caller")
        self._redactions = Counter("redactions", "Answers that echoed a secret.", "credential")
        self._requests.update({(door, outcome): 0 for door in DOORS for outcome in (OK, INVALID, *Code)})

    def expect_callers(self, callers: Iterable[str]) -> None:
        """The first unknown write must raise an alert, and a series that starts at 1 shows no increase."""
        for caller in callers:
            self._unknown.setdefault((caller,), 0)

    def name_process(self) -> str:
        """From now on every series has this `process` label, by which rules match a push with its scrapes."""
        self._process = self._process or f"{gethostname()}-{token_hex(6)}"
        return self._process

    def count(self, records: Iterable[AuditRecord]) -> None:
        """Count a batch. Most of its records have the same labels, and are added together."""
        requests: defaultdict[Labels, list[float]] = defaultdict(list)
        hops: defaultdict[tuple[str, str, str, int], list[float]] = defaultdict(list)
        for record in records:
            caller = record.caller or ""
            for hop in record.hops:
                credential = (record.provider or hop.credential) if hop.credential else ""  # not a connection
                if hop.status:
                    hops[caller, credential, hop.rule or "", hop.status].append(hop.duration_ms)
                if hop.error and hop.error not in _REFUSALS:
                    self._failures[credential, hop.rule or "", hop.error] += 1
            if record.outcome != "running":  # a long step hands on its hops so far, and is counted at its end
                requests[record.door, record.outcome].append(record.duration_ms or 0)
                self._count_events(caller, record)
        for labels, durations in requests.items():
            self._requests[labels] += len(durations)
            self._duration.observe(labels[:1], durations)
        for (caller, credential, rule, status), durations in hops.items():
            self._responses[caller, credential, _STATUS_LABELS[status]] += len(durations)
            self._upstream.observe((credential, rule), durations)

    def exposition(self) -> bytes:
        from prometheus_client import ProcessCollector, generate_latest

        registry = _registry(self._families())
        ProcessCollector(registry=registry)
        return generate_latest(registry)

    def final_counts(self) -> "CollectorRegistry | None":
        """What was counted, if anything. A gauge would go on describing a process that has ended."""
        families = [family for family in self._families() if family.type != "gauge"]
        for family in families:
            if family.type == "counter":
                family.samples = [sample for sample in family.samples if sample.value]
        counted = [family for family in families if family.samples]
        return _registry(counted) if counted else None

    def _families(self) -> list["Metric"]:
        families = list(self._collect())
        if process := self._process:
            for family in families:
                for sample in family.samples:
                    sample.labels["process"] = process
        return families

    def _collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        yield from (each.family() for each in vars(self).values() if isinstance(each, (Counter, Histogram)))
        for name, description, values, label in self._readings():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"stepguard_{name}", description, labels=[label] if label else [])
            for key, value in values.items() if isinstance(values, Mapping) else [("", values)]:
                family.add_metric([key] if label else [], value)
            yield family

    def _count_events(self, caller: str, record: AuditRecord) -> None:
        if record.replay_of:
            self._replays[caller,] += 1
            return
        if record.outcome in _REFUSALS:
            rule = record.hops[-1].rule if record.hops else record.rule
            self._refusals[caller, record.outcome, rule or ""] += 1
        if record.observed_denial:
            self._observed[caller, record.observed_denial] += 1
        if record.write and record.delivery is Delivery.UNKNOWN:
            self._unknown[caller,] += 1
        if record.attempts and record.attempts > 1:
            self._retries[caller,] += record.attempts - 1
        if record.redacted:
            self._redactions[record.provider or record.credential or "",] += 1


class _Collected:
    def __init__(self, families: list["Metric"]) -> None:
        self._families = families

    def collect(self) -> list["Metric"]:
        return self._families


def _registry(families: list["Metric"]) -> "CollectorRegistry":
    from prometheus_client import CollectorRegistry

    registry = CollectorRegistry()
    registry.register(_Collected(families))
    return registry
