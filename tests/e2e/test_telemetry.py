import json
import re
import time
from contextlib import closing
from datetime import datetime

import pytest

from tests.support.api import CLOSE, redirect, reply
from tests.support.collector import Collector, attributes
from tests.support.process import make_step
from tests.support.world import TOKEN

TRACE_ID, RUNNER_SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def test_the_audit_record_tells_the_story_and_holds_no_value(gateway, api, other):
    other.on("/final", CLOSE, reply({"private": "answer-value"}, headers={"X-Request-Id": "req_91"}))
    result = gateway.step(
        api.on("/path-value", redirect(f"{other.url}/final", 307)),
        method="PUT",
        query={"email": "query-value"},
        headers={"X-Note": "header-value"},
        body={"k": "body-value"},
        connection_id="crm",
        run_id='r-81\n{"forged": true}',
        step_id="fetch",
    )
    record = gateway.record(result)
    assert "-value" not in json.dumps(record)
    assert abs(datetime.fromisoformat(record.pop("time")).timestamp() - time.time()) < 60
    assert re.fullmatch(r"[0-7][0-9A-HJKMNP-TV-Z]{25}", record.pop("request_id"))
    assert gateway.metric("policy_info", hash=record.pop("policy")) == 1
    assert record.pop("duration_ms") == result["duration_ms"]
    story = [
        tuple(
            hop.get(key)
            for key in (
                "attempt",
                "origin",
                "address",
                "credential",
                "status",
                "error",
                "provider_request_id",
            )
        )
        for hop in record.pop("hops")
    ]
    assert story == [
        (1, api.url, "127.0.0.1", "crm", 307, None, None),
        (1, other.url, "127.0.0.1", None, None, "connection_lost", None),
        (2, api.url, "127.0.0.1", "crm", 307, None, None),
        (2, other.url, "127.0.0.1", None, 200, None, "req_91"),
    ]
    assert record == {
        "door": "steps",
        "outcome": "ok",
        "caller": "anonymous",
        "run_id": 'r-81\n{"forged": true}',
        "step_id": "fetch",
        "profile": "strict",
        "method": "PUT",
        "origin": api.url,
        "query_names": ["email"],
        "credential": "crm",
        "rule": "default",
        "status": 200,
        "delivery": "answered",
        "attempts": 2,
        "request_bytes": 19,
        "response_bytes": 27,
    }


@pytest.mark.parametrize(
    ("document", "status", "cause"),
    [(b"{", 400, "not JSON"), (make_step("http://a.example/", step_id="s"), 422, "url: https_required")],
)
def test_an_invalid_request_is_audited_and_counted(gateway, document, status, cause):
    before = gateway.metric("requests_total", door="steps", outcome="invalid")
    record = gateway.record(gateway.post(document)[1])
    assert (record["outcome"], record["problem_status"], record["delivery"]) == (
        "invalid",
        status,
        "not_sent",
    )
    assert cause in record["cause"]
    assert gateway.metric("requests_total", door="steps", outcome="invalid") == before + 1


def test_paths_are_logged_only_on_request_and_redacted(world):
    gateway = world.gateway(world.policy(audit={"paths": True}))
    result = gateway.step(f"{world.api.url}/v2/{TOKEN}/x", connection_id="crm")
    assert gateway.record(result)["path"] == "/v2/REDACTED/x"


def test_the_fixed_metrics_count(world):
    gateway, api = world.gateway(), world.api
    for status in (200, 401, 403, 404, 429, 503):
        gateway.step(api.on(f"/{status}", reply(status=status)), connection_id="crm")
    gateway.step(api.on("/drop", CLOSE), method="POST")
    gateway.step(api.url + "/drop", retry={"max_attempts": 1})
    for label in ("2xx", "401", "403", "4xx", "429", "5xx"):
        assert (
            gateway.metric("upstream_responses_total", caller="anonymous", credential="crm", status=label)
            == 1
        )
    outcomes = {"ok": 1, "error_status": 5, "connection_lost": 2}
    assert {
        name: gateway.metric("requests_total", door="steps", outcome=name) for name in outcomes
    } == outcomes
    assert gateway.metric("unknown_writes_total", caller="anonymous") == 1
    assert gateway.metric("request_duration_seconds_bucket", le="+Inf") == 8
    assert (gateway.metric("in_flight"), gateway.metric("credential_ready")) == (0, 4)


def test_spans_join_the_runners_trace(world):
    with closing(Collector()) as collector:
        # Were the exporter to obey this, the spans would go to the API's port and be lost.
        proxy = {"HTTP_PROXY": f"http://127.0.0.1:{world.other.port}", "NO_PROXY": ""}
        gateway = world.gateway(world.policy(traces={"endpoint": collector.url}), env=proxy)
        url = world.api.on("/flaky", reply(status=503), reply())
        step = make_step(
            url, connection_id="weather", query={"q": 1}, retry={"on_status": [503], "delay_seconds": 0}
        )
        for flags in ("01", "00"):
            gateway.request(
                "POST", "/v1/steps", json.dumps(step), {"traceparent": f"00-{TRACE_ID}-{RUNNER_SPAN}-{flags}"}
            )
        assert gateway.stop() == 0
        first, second, whole = collector.spans
    assert {span.trace_id.hex() for span in (first, second, whole)} == {TRACE_ID}
    assert whole.parent_span_id.hex() == RUNNER_SPAN
    assert first.parent_span_id == second.parent_span_id == whole.span_id
    assert (
        whole.start_time_unix_nano
        <= first.start_time_unix_nano
        < second.start_time_unix_nano
        < whole.end_time_unix_nano
    )
    assert (first.name, first.kind, first.status.code) == (
        "GET",
        first.SPAN_KIND_CLIENT,
        first.status.STATUS_CODE_ERROR,
    )
    assert attributes(first)["error.type"] == "503"
    assert attributes(second) == {
        "http.request.method": "GET",
        "http.request.resend_count": 1,
        "http.response.status_code": 200,
        "server.address": "api.test",
        "server.port": world.api.port,
        "url.full": world.api.url,
        "network.peer.address": "127.0.0.1",
        "stepguard.attempt": 2,
        "stepguard.credential": "weather",
        "stepguard.rule": "default",
    }
    assert "traceparent" not in world.api.requests[0].headers


def test_without_traces_opentelemetry_is_never_imported(world):
    gateway = world.gateway(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert gateway.step(world.api.url)["ok"]
    gateway.logs("stepguard.steps.run")
    assert "opentelemetry" not in gateway.stderr


def test_a_token_that_stands_where_a_name_should_is_not_logged(gateway, api):
    for query in ("MarkedToken", "MarkedToken==", "MarkedToken="):
        record = gateway.record(gateway.step(f"{api.url}/?page=2&{query}"))
        assert record["query_names"] == ["page"]
    _, problem = gateway.post(make_step(api.url, headers={"Authorization: Bearer MarkedToken": ""}))
    assert "MarkedToken" not in str(gateway.record(problem))
