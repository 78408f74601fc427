from base64 import b64encode
from urllib.parse import quote

import pytest
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from standardwebhooks import Webhook

from tests.support.keyrings import FILE, SECRET, apply, cause_of, credential_of, keyring_of, request_to

WEBHOOK_KEY = "whsec_" + b64encode(bytes(range(32))).decode()
AWS = {"type": "aws_sigv4", "region": "eu-west-1", "access_key_id": "AKID", "secret_access_key": FILE}


def botocore_signature(sent, service, path, params, session=None):
    """`path` is escaped as botocore would send it, and `params` are not escaped."""
    request = AWSRequest(sent.method, f"{sent.url.origin}{path}", data=sent.body, params=params)
    for name, value in sent.headers:
        if name not in ("Authorization", "User-Agent"):
            request.headers[name] = value
    request.context["timestamp"] = request.headers["X-Amz-Date"]
    signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(
        Credentials("AKID", SECRET, session), service, "eu-west-1"
    )
    assert request.headers["X-Amz-Content-SHA256"] == signer.payload(request)
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    return signer._inject_signature_to_request(request, signature).headers["Authorization"]


@pytest.mark.parametrize(
    ("service", "target", "path", "params"),
    [
        ("s3", "/", "/", []),
        ("s3", "/a//b%20c/%c3%a9(1):~.txt?uploads", quote("/a//b c/é(1):~.txt"), [("uploads", "")]),
        ("s3", "/?prefix=a/b+c%2B&list-type=2", "/", [("prefix", "a/b c+"), ("list-type", "2")]),
        ("lambda", "/f/arn%3Aaws:x//y/", "/f/arn%3Aaws:x//y/", []),
        ("s3", "/tmp/../live.db", "/tmp/../live.db", []),
        ("lambda", "/a/./b/../c", "/a/./b/../c", []),
        ("sts", "/?b=2&a-b=1&a=z&a=%C3%A9=", "/", [("b", "2"), ("a-b", "1"), ("a", "z"), ("a", "é=")]),
    ],
)
async def test_sigv4_agrees_with_botocore_and_leaves_the_url_alone(tmp_path, service, target, path, params):
    headers = [
        ("Content-Type", "a/b"),
        ("X-Amz-Meta-A", " x   é "),
        ("x-amz-meta-a", "2"),
        ("User-Agent", "u"),
    ]
    credential = credential_of(tmp_path, **AWS, service=service)
    sent = await apply(credential, request_to(target, headers, b"body", "PUT"))
    assert sent.url.target == target
    assert dict(sent.headers)["Authorization"] == botocore_signature(sent, service, path, params)


async def test_sigv4_with_a_session_token_and_a_large_body(tmp_path):
    (tmp_path / "session").write_text("session/token+1")
    credential = credential_of(tmp_path, **AWS, service="s3", session_token={"file": "session"})
    bare = request_to("/k", [("x-amz-date", "stale")], bytes(300_000), "PUT")
    sent = await apply(credential, bare)
    assert dict(sent.headers)["Authorization"] == botocore_signature(sent, "s3", "/k", [], "session/token+1")
    assert ("X-Amz-Security-Token", "session/token+1") in sent.headers
    assert ("x-amz-date", "stale") not in sent.headers
    assert credential.redactor.redact(b"<T>session/token+1</T>") == b"<T>REDACTED</T>"


async def test_a_webhook_verifies_under_either_secret_and_keeps_its_id(tmp_path):
    older = "whsec_" + b64encode(b"older" * 5).decode()
    (tmp_path / "older").write_text(older)
    spec = {"type": "standard_webhooks", "secret": FILE, "previous_secret": {"file": "older"}}
    credential = credential_of(tmp_path, WEBHOOK_KEY, **spec)
    sent = await apply(
        credential, request_to("/", [("Webhook-Id", "msg_1")], '{"é": 1}'.encode(), "POST"), None
    )
    for key in (WEBHOOK_KEY, older):
        assert Webhook(key).verify(sent.body, dict(sent.headers)) == {"é": 1}
    assert [value for name, value in sent.headers if name.lower() == credential.spec.id_header] == ["msg_1"]


def test_a_webhook_secret_must_be_base64(tmp_path):
    (tmp_path / "secret").write_text(SECRET)
    assert "base64" in cause_of(keyring_of(tmp_path, {"type": "standard_webhooks", "secret": FILE}))
