"""The kinds that sign, fetch a token or present a certificate."""

import ssl
from hashlib import sha256

import botocore.session
import pytest
import standardwebhooks
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials

from tests.e2e.proxy.rig import SELECT, Door
from tests.support.api import reply, server_context
from tests.support.world import TOKEN

MIB = 2**20


def test_a_streamed_body_is_gathered_and_signed_for_aws(door, api):
    placeholders = {"Authorization": "AWS4 x", "X-Amz-Date": "x", "X-Amz-Security-Token": "x"}
    door.request("PUT", f"{api.url}/a%20b?x=1", "aws", placeholders, data=iter([b"a" * MIB, b"b"]))
    [seen] = api.requests
    assert seen.headers["x-amz-content-sha256"] == sha256(b"a" * MIB + b"b").hexdigest()
    signed = {name: value for name, value in seen.fields if name.startswith("x-amz-")}
    assert "x-amz-security-token" not in signed
    request = AWSRequest("PUT", api.url + seen.target, signed, seen.body)
    request.context["timestamp"] = signed["x-amz-date"]
    signer = S3SigV4Auth(Credentials("AKIDEXAMPLE", TOKEN), "s3", "eu-west-1")
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    assert seen.headers["authorization"].endswith(f"Signature={signature}")


def test_the_aws_sdk_works_with_placeholder_keys(door, api):
    config = Config(proxies={"https": door.url}, request_checksum_calculation="when_required")
    s3 = botocore.session.get_session().create_client(
        "s3",
        "eu-west-1",
        verify=door.ca,
        endpoint_url=api.url,
        aws_access_key_id="x",
        aws_secret_access_key="x",
        config=config,
    )
    s3.meta.events.register("before-send", lambda request, **_: request.headers.update({SELECT: "aws"}))
    api.on("/my_bucket/key", reply())
    s3.put_object(Bucket="my_bucket", Key="key", Body=bytes(MIB))
    [seen] = api.requests
    assert (seen.body, "Credential=AKIDEXAMPLE/" in seen.headers["authorization"]) == (bytes(MIB), True)


def test_a_webhook_is_signed_under_the_requests_id(door, api):
    answer = door.request("POST", api.url, "hook", json={"paid": True})
    [seen] = api.requests
    assert standardwebhooks.Webhook("whsec_" + "c2VjcmV0" * 4).verify(seen.body, seen.headers) == {
        "paid": True
    }
    assert seen.headers["webhook-id"] == answer.headers["Stepguard-Request-Id"]


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_body_too_large_to_sign_is_refused(door, api, is_declared):
    body = bytes(20 * MIB + 1)
    answer = door.request("PUT", api.url, "aws", data=body if is_declared else iter([body]))
    assert (answer.status_code, api.connections) == (413, 0)
    assert "20,971,520" in answer.json()["detail"]


def test_a_body_that_the_aws_sdk_framed_is_refused_rather_than_stored_with_its_frames(door, api):
    answer = door.request("PUT", api.url, "aws", {"Content-Encoding": "aws-chunked"}, data=b"0\r\n\r\n")
    assert (answer.json()["code"], api.connections) == ("not_signable", 0)


def test_a_fetched_token_is_used_masked_and_replaced_after_a_401(world):
    tokens = [
        reply({"access_token": f"fetched-token-{n}", "token_type": "Bearer", "expires_in": 3600})
        for n in (1, 2)
    ]
    billing = {
        "type": "oauth2_client_credentials",
        "token_url": world.other.on("/token", *tokens),
        "client_id": "flows",
        "client_secret": world.secret("billing", "client-secret"),
        "origins": [world.api.url],
    }
    door = Door(world, world.policy(credentials={"billing": billing}))
    url = world.api.on("/", reply(status=401), lambda seen: reply(seen.headers["authorization"]))
    assert [door.get(url, "billing").text for _ in range(2)] == ["", "Bearer " + "*" * 15]
    assert [seen.headers["authorization"][-1] for seen in world.api.requests] == ["1", "2"]


def test_a_connection_with_a_client_certificate_serves_no_other_request(world):
    context = server_context(world.authority, "bank.test")
    context.verify_mode = ssl.CERT_OPTIONAL
    world.authority.configure_trust(context)
    bank, credentials = world.server("bank.test", context), {}
    for name in ("alice", "bob"):
        issued = world.authority.issue_cert(f"{name}.test")
        pair = {
            "certificate": world.secret(f"{name}.crt", issued.cert_chain_pems[0].bytes().decode()),
            "key": world.secret(f"{name}.key", issued.private_key_pem.bytes().decode()),
        }
        credentials[name] = {"type": "client_certificate", "client_certificate": pair, "origins": [bank.url]}
    order = ["alice", None, "bob", "alice", None]
    with Door(world, world.policy(credentials=credentials)).session() as session:
        for name in order:
            session.get(bank.url, headers={SELECT: name})
    shown = [
        seen.client_certificate and seen.client_certificate["subjectAltName"][0][1] for seen in bank.requests
    ]
    assert shown == [name and f"{name}.test" for name in order]
    assert bank.connections == 3
