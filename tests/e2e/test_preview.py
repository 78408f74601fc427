"""A preview shows what the step then sends, and calls nothing itself."""

import json

import pytest

from tests.support.api import reply
from tests.support.process import make_step, stepguard


def preview(gateway, url, **given):
    status, shown = gateway.post(make_step(url, **given), "/v1/preview")
    assert status == 200, shown
    return shown


def test_it_is_the_request_that_is_sent(gateway, api):
    step = {
        "method": "POST",
        "query": {"q": "{{ name }}"},
        "headers": {"X-Tag": ["a", "b"]},
        "body": {"name": "{{ name }}"},
        "context": {"name": 'é "&'},
        "operation_id": "previewed",
        "idempotency_key_header": "Idempotency-Key",
    }
    shown = preview(gateway, f"{api.url}/x", **step)
    assert (shown["rule"], shown["allowed"], api.connections) == (None, True, 0)
    assert "replayed" not in gateway.step(f"{api.url}/x", **step)
    [seen] = api.requests
    sent = {name: value for name, value in seen.fields if name not in ("host", "content-length")}
    assert shown["request"] == {
        "method": "POST",
        "url": api.url + seen.target,
        "headers": sent | {"x-tag": "a, b"},
        "body": seen.body.decode(),
    }


def test_secrets_are_redacted_and_the_first_page_is_shown(gateway, api):
    assert (
        preview(gateway, api.url, connection_id="crm")["request"]["headers"]["authorization"]
        == "Bearer REDACTED"
    )
    pages = {"items": "body", "page": {"query": "p"}}
    shown = preview(gateway, api.url, connection_id="weather", paginate=pages)
    assert shown["request"]["url"] == f"{api.url}/?p=1&appid=REDACTED"


def test_a_file_is_read(gateway, api, volume):
    upload = {"method": "PUT", "body_format": "file", "file": {"path": "previewed.bin"}}
    assert gateway.post(make_step(api.url, **upload), "/v1/preview")[0] == 422
    (volume / "previewed.bin").write_bytes(b"\xff")
    request = preview(gateway, api.url, **upload)["request"]
    assert (request["body"], request["body_encoding"]) == ("/w==", "base64")


def test_a_credential_that_does_not_fit_the_request_is_a_fault(world):
    secret = world.secret("key", "key-0123456789")
    credentials = {
        "in-path": {"type": "path", "path": "/bot{secret}", "secret": secret},
        "in-body": {"type": "custom", "secrets": {"k": secret}, "send": {"body": {"k": "{{ secrets.k }}"}}},
    }
    credentials = {name: spec | {"origins": [world.api.url]} for name, spec in credentials.items()}
    gateway = world.gateway(world.policy(credentials=credentials))
    for name in credentials:
        step = make_step(f"{world.api.url}/a/../b", connection_id=name, profile="relay", body="text")
        status, problem = gateway.post(step, "/v1/preview")
        assert (status, problem["errors"][0]["message"]) == (422, gateway.post(step)[1]["error"]["message"])


@pytest.mark.parametrize("where", ["here", "there"])
@pytest.mark.parametrize(("action", "exit_code"), [("allow", 0), ("deny", 1)])
def test_dry_run_names_the_rule(world, where, action, exit_code):
    gateway = world.gateway(world.policy(rules=[{"name": "mine", "action": action, "hosts": ["api.test"]}]))
    target = ["--policy", world.folder / "policy.yaml"] if where == "here" else ["--gateway", gateway.url]
    done = stepguard("run", "-", "--dry-run", *target, input=json.dumps(make_step(world.api.url)))
    assert (done.returncode, json.loads(done.stdout)["rule"], world.api.connections) == (exit_code, "mine", 0)


@pytest.mark.parametrize(
    ("step", "advice"),
    [
        ({"url": "https://api.test/"}, "Move it into parameters."),
        ({"params": {"url": "https://api.test/"}}, "Did you mean parameters?"),
        ({"parameters": {"url": "https://api.test/", "params": {}}}, "Did you mean query?"),
        ({"parameters": {"url": "https://api.test/", "json": {}}}, "Did you mean body?"),
        ({"parameters": {"url": "https://api.test/", "operation_id": "a"}}, "Move it out of parameters"),
        (make_step("https://api.test/{{ a.b[0].c }}", context={"a": {"b": [{}]}}), "no a.b[0].c"),
    ],
)
def test_a_fault_says_what_to_do(gateway, step, advice):
    assert advice in " ".join(fault["message"] for fault in gateway.post(step)[1]["errors"])


def test_an_aws_key_without_a_session_shows_the_headers_that_are_sent(world):
    key = {"access_key_id": "AKID", "secret_access_key": world.secret("aws", "key-0123456789")}
    aws = {"type": "aws_sigv4", "region": "r", "service": "s3", "origins": [world.api.url], **key}
    gateway = world.gateway(world.policy(credentials={"aws": aws}))
    shown = preview(gateway, world.api.url, connection_id="aws")["request"]["headers"]
    gateway.step(world.api.url, connection_id="aws")
    assert {*shown, "host"} == set(world.api.requests[0].headers)


@pytest.mark.parametrize(
    ("body", "cause"), [(b"x" * 2000, "max_response_bytes"), (b"\xff\xfe\xfd\x00\x01", "text")]
)
def test_an_error_body_that_cannot_be_read_says_why(gateway, api, body, cause):
    url = api.on("/x", reply(body, 400, content_type="text/plain; charset=utf-8"))
    error = gateway.step(url, error_body=True, max_response_bytes=1000)["error"]
    assert (error["code"], error.get("body")) == ("error_status", None)
    assert cause in error["message"].partition("Its body is left out.")[2]


def test_an_error_body_that_does_not_parse_is_text(gateway, api):
    url = api.on("/x", reply("Bad key", 400, content_type="application/json"))
    assert gateway.step(url, profile="loopfour", error_body=True)["error"]["body"] == "Bad key"
