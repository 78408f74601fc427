"""Runs docs/recipes.md, with each provider's hosts replaced by a stand-in's."""

import json
import re
from urllib.parse import parse_qsl

import jwt
import pytest
import trustme
import yaml
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from tests.support.api import CLOSE, reply
from tests.support.manual import blocks, section


@pytest.fixture
def recipe(world):
    def start(provider, secrets, **credential_changes):
        text = re.sub(r"https://[\w.-]+", world.api.url, section("docs/recipes.md", provider))
        policy, step = map(yaml.safe_load, blocks(text.replace("[slack.com]", "[api.test]"), "yaml"))
        policy["credentials"][step["connection_id"]] |= credential_changes
        for name, value in secrets.items():
            world.secret(name, value)
        gateway = world.gateway(world.policy(**policy))
        return lambda **changes: gateway.post(step | {"parameters": step["parameters"] | changes})[1]

    return start


@pytest.fixture(scope="module")
def rsa():
    pem = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes()
    return pem.decode(), load_pem_private_key(pem, None).public_key()


def test_stripe(world, recipe):
    world.api.on("/v1/payment_intents", CLOSE, reply({"id": "pi_1"}))
    run = recipe("Stripe", {"stripe-key": "stripe-secret-key"})
    first, again = run(), run()
    assert (first["mapped"], first["attempts"], again["replayed"]) == ({"payment": "pi_1"}, 2, True)
    lost, retried = world.api.requests
    assert lost.headers["idempotency-key"] == retried.headers["idempotency-key"]
    assert retried.headers["authorization"] == "Bearer stripe-secret-key"
    assert dict(parse_qsl(retried.body.decode())) == {
        "amount": "4200",
        "currency": "eur",
        "metadata[order]": "1042",
    }


def test_github(world, recipe, rsa):
    api = world.api
    api.on("/app/installations/67890/access_tokens", reply({"token": "installation-token"}, status=201))
    link = f'<{api.url}/repositories/1/issues?page=2>; rel="next"'
    api.on("/repos/example/widgets/issues", reply([{"title": "one"}], headers={"Link": link}))
    api.on("/repositories/1/issues", reply([{"title": "two"}]))
    run = recipe("GitHub", {"github-app.pem": rsa[0]}, api_url=api.url)
    first = run()
    second = run(page_url=first["links"]["next"])
    assert (first["mapped"], second["mapped"], "links" in second) == (
        {"titles": ["one"]},
        {"titles": ["two"]},
        False,
    )
    login, *pages = api.requests
    assert jwt.decode(login.headers["authorization"].split()[1], rsa[1], ["RS256"])["iss"] == "12345"
    assert json.loads(login.body) == {"permissions": {"issues": "read"}}
    assert [page.headers["authorization"] for page in pages] == ["Bearer installation-token"] * 2


def test_slack(world, recipe):
    world.api.on(
        "/api/chat.postMessage",
        reply({"ok": True, "ts": "17.01"}),
        reply({"ok": False, "error": "not_in_channel"}),
    )
    run = recipe("Slack", {"slack-token": "slack-bot-token"})
    assert run()["mapped"] == {"message": "17.01"}
    assert json.loads(world.api.requests[0].body)["text"] == 'The "nightly" build passed'
    assert run()["error"]["code"] == "error_body"


def test_salesforce(world, recipe, rsa):
    api, more = world.api, "/services/data/v65.0/query/01g-200"
    api.on("/services/oauth2/token", *(reply({"access_token": f"session-{n}!token"}) for n in (1, 2)))
    api.on("/services/data/v65.0/query", reply({"records": [{"Name": "A"}], "nextRecordsUrl": more}))
    api.on(
        more, reply([{"errorCode": "INVALID_SESSION_ID"}], status=401), reply({"records": [{"Name": "B"}]})
    )
    run = recipe("Salesforce", {"salesforce.pem": rsa[0]})
    assert run()["mapped"] == {"names": ["A"], "next": more}
    assert run(page_url=more)["mapped"] == {"names": ["B"], "next": None}
    assertion = dict(parse_qsl(api.requests[0].body.decode()))["assertion"]
    claims = jwt.decode(assertion, rsa[1], ["RS256"], audience=api.url)
    assert (claims["iss"], claims["sub"]) == ("CONSUMER_KEY", "robot@example.com")
    assert (api.requests[-1].target, api.requests[-1].headers["authorization"]) == (
        more,
        "Bearer session-2!token",
    )


def test_datadog(world, recipe):
    monitors = [{"name": "errors", "overall_state": "Alert"}, {"name": "latency", "overall_state": "OK"}]
    world.api.on("/api/v1/monitor", reply(status=429), reply(monitors))
    run = recipe("Datadog", {"datadog-api-key": "the-api-key", "datadog-app-key": "the-app-key"})
    assert run()["mapped"] == {"alerting": ["errors"]}
    headers = world.api.requests[-1].headers
    assert (headers["dd-api-key"], headers["dd-application-key"]) == ("the-api-key", "the-app-key")


def test_s3(world, recipe):
    (world.folder / "data").mkdir()
    url = world.api.on("/2027/Q1%20%2B%20Q2.csv", reply("a,b\n"))
    run = recipe("S3", {"aws-key-id": "AKIDEXAMPLE", "aws-secret": "the-aws-secret"})
    assert run()["file"]["bytes"] == 4
    assert (world.folder / "data/reports/latest.csv").read_text() == "a,b\n"
    headers = world.api.requests[0].headers
    request = AWSRequest(
        "GET", url, headers={name: value for name, value in headers.items() if name.startswith("x-amz-")}
    )
    request.context["timestamp"] = headers["x-amz-date"]
    signer = S3SigV4Auth(Credentials("AKIDEXAMPLE", "the-aws-secret"), "s3", "eu-west-1")
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    assert headers["authorization"].endswith(f"Signature={signature}")
