"""Templates, the body of a request, and the checks of `custom` and OAuth clients."""

import json
from base64 import b64decode
from urllib.parse import parse_qsl, unquote, urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepguard.credentials.placement import FORM, JSON, Placement
from stepguard.credentials.responses import evaluate
from stepguard.errors import StepError
from stepguard.messages import BufferedResponse
from stepguard.policy.loading import PolicyError
from tests.support.keyrings import FILE, SECRET, apply, cause_of, credential_of, keyring_of, request_to

CUSTOM = {"type": "custom", "secrets": {"it": FILE}}
IT = "{{ secrets.it }}"
LOGIN = {"request": {"url": "https://api.example/in"}, "token": "body.t"}
CLIENT = {"type": "oauth2_client_credentials", "token_url": "https://auth.example/t", "client_id": "c"}
AWS = {"type": "aws_sigv4", "region": "eu-west-1", "service": "s3"}


class Server(list):
    """Stands in for the guarded exchange, and keeps its requests."""

    async def __call__(self, request, certificate):
        self.append(request)
        token = f"token-number-{len(self)}"
        return BufferedResponse(200, {}, json.dumps({"t": token, "access_token": token}).encode())


def post(body, label=JSON, *more):
    return request_to(method="POST", body=body, headers=[("Content-Type", label), *more])


def login(**request):
    return CUSTOM | {"login": LOGIN | {"request": LOGIN["request"] | request}}


async def test_a_secret_stays_text_everywhere_in_a_login(tmp_path):
    secret = 'a/b?c=d&e#"f\\ {{ secrets.it }}'
    server = Server()
    spec = login(
        url=f"https://api.example/in/{IT}?a={IT}",
        query={"b": IT},
        headers={"X-Key": f"k {IT}"},
        basic={"username": "robot", "password": IT},
        body={"n": 1, "list": [{"deep": IT}]},
    )
    credential = credential_of(tmp_path, secret, **spec)
    sent = await apply(credential, request_to(), server)
    (request,) = server
    headers = dict(request.headers)
    pair = headers["Authorization"].removeprefix("Basic ")
    assert list(map(unquote, request.url.path.split("/"))) == ["", "in", secret]
    assert parse_qsl(request.url.query) == [("a", secret), ("b", secret)]
    assert (headers["X-Key"], b64decode(pair).decode()) == (f"k {secret}", f"robot:{secret}")
    assert json.loads(request.body) == {"n": 1, "list": [{"deep": secret}]}
    assert sent.headers == [("Authorization", "Bearer token-number-1")]
    assert credential.redactor.contains(pair.encode())


def test_a_secret_that_cannot_go_in_a_header_fails_before_any_request(tmp_path):
    (tmp_path / "secret").write_text("MarkedSecret\r\nX-Admin: 1")
    for spec in (CUSTOM, login()):
        keyring = keyring_of(tmp_path, spec | {"send": {"headers": {"X-Key": IT}}})
        assert cause_of(keyring) == "secrets.it must be one line of printable ASCII"


@pytest.mark.parametrize("place", ["headers", "query", "body"])
async def test_only_a_request_with_the_current_token_evicts_it(tmp_path, place):
    server = Server()
    credential = credential_of(tmp_path, **login(), send={place: {"t": "{{ token }}"}})
    first = await apply(credential, post(b'{"t": 1, "a": 2}'), server)
    for _ in range(5):
        assert credential.rejected(first, "acme")
        await apply(credential, post(b"{}"), server)
    assert len(server) == 2
    assert credential.redactor.redact_text("token-number-1 token-number-2") == "REDACTED REDACTED"


async def test_oauth_with_a_second_key_a_password_grant_and_json(tmp_path):
    server = Server()
    params = {"grant_type": "password", "password": IT}
    more = {"params": params, "send": {"headers": {"X-Key": IT}}, "token_request_format": "json"}
    credential = credential_of(tmp_path, **CLIENT, secrets={"it": FILE}, **more)
    sent = await apply(credential, request_to(), server)
    assert json.loads(server[0].body) == {"grant_type": "password", "password": SECRET, "client_id": "c"}
    assert dict(sent.headers) == {"Authorization": "Bearer token-number-1", "X-Key": SECRET}
    assert credential.redactor.contains(SECRET.encode())


def test_a_short_key_is_redacted_as_it_was_sent_even_beside_a_long_one(tmp_path):
    (tmp_path / "pin").write_text("4471")
    send = {"headers": {"X-Key": IT}, "body": {"pin": "{{ secrets.pin }}"}}
    credential = credential_of(
        tmp_path, type="custom", secrets={"it": FILE, "pin": {"file": "pin"}}, send=send
    )
    assert credential.redactor.redact_text("pin=4471 and 4471") == "REDACTED and 4471"


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.dictionaries(st.text(min_size=1), st.text()), st.text(min_size=1))
def test_a_field_changes_nothing_else_in_a_body(own, secret):

    placement = Placement(body=[("key", secret)])
    as_json = placement.put_on(post(json.dumps(own).encode()), frozenset()).body
    as_form = placement.put_on(post(urlencode(own).encode(), FORM), frozenset()).body
    assert json.loads(as_json) == dict(parse_qsl(as_form.decode(), True)) == own | {"key": secret}


@pytest.mark.parametrize(
    ("request_", "body"),
    [
        (post(b'{"n": 1.10, "a": {"id": 1e400}}'), b'{"n":1.10,"a":{"id":1e400,"key":"K"}}'),
        (post(b"{}", "Application/vnd.x+JSON; charset=utf-8"), b'{"a":{"key":"K"}}'),
        (post(b"a%2Ekey=mine&x=%2f", FORM), b"x=%2f&a.key=K"),
        (request_to(method="POST"), b'{"a":{"key":"K"}}'),
        (request_to(), b""),
    ],
)
def test_where_a_body_field_goes(request_, body):
    assert Placement(body=[("a.key", "K")]).put_on(request_, frozenset()).body == body


@pytest.mark.parametrize(
    "request_",
    [
        post(b"[1]"),
        post(b'{"a": "text"}'),
        post(b'{"\xff": 1}'),
        post(b'{"b":' * 100_000),
        post(b"<a/>", "text/xml"),
        post(b"a=1", FORM, ("content-type", "text/plain")),
        post(b"a=1", FORM, ("Content-Encoding", "gzip")),
        post(b"a&" * 100_000, FORM),
        request_to(method="POST", body=b"{}"),
    ],
)
def test_a_body_that_has_no_place_for_the_field_is_refused(request_):
    with pytest.raises(StepError, match=r"goes in the body.*\. Send "):
        Placement(body=[("a.key", "K")]).put_on(request_, frozenset())


@pytest.mark.parametrize(
    ("expression", "body", "value"),
    [
        ("contains(body.error, 'x') || status == `403`", b"{}", True),
        ("body.errors[?code == 'STALE'] | length(@)", b'{"errors": [{"code": "STALE"}]}', 1),
        ("contains(body, 'ExpiredToken')", b"<Code>ExpiredToken</Code>", True),
        ("body.t", b'\xef\xbb\xbf{"t": "a"}\r\n', "a"),
        ("body.t", b"[" * 100_000, None),
        ("body[*]", b"[%b1]" % (b"1," * 10_000), None),
    ],
)
def test_expressions(expression, body, value):
    assert evaluate(expression, BufferedResponse(403, {}, body)) == value


@pytest.mark.parametrize(
    ("spec", "shown"),
    [
        ({"type": "basic", "username": FILE}, "Basic REDACTED"),
        ({"type": "path", "path": "/bot{secret}", "secret": FILE}, "/botREDACTED/x"),
        ({"type": "headers", "headers": {"A": FILE, "B": "7"}}, "('A', 'REDACTED'), ('B', '7')"),
        ({"type": "standard_webhooks", "secret": FILE}, "('webhook-signature', 'REDACTED')"),
        (AWS | {"access_key_id": "A", "secret_access_key": FILE}, "('authorization', 'REDACTED')"),
        (CLIENT | {"client_secret": FILE}, "Bearer REDACTED"),
        (login() | {"send": {"body": {"t": "{{ token }}"}}}, '{"t":"REDACTED"}'),
    ],
)
def test_a_preview_needs_no_secret(tmp_path, spec, shown):
    preview = credential_of(tmp_path, "c2VjcmV0", **spec).spec.preview(request_to("/x", method="POST"))
    assert shown in str([str(preview.url), preview.headers, preview.body])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (CUSTOM, "say in send where a secret goes"),
        (CUSTOM | {"secrets": {"it": "hunter2"}}, "cannot hold a secret in clear"),
        (CUSTOM | {"send": {"headers": {"A": "{{ token }}"}}}, "{{ token }} has no value"),
        (CUSTOM | {"send": {"headers": {"Host": IT}}}, "the connection sets Host"),
        (CUSTOM | {"send": {"headers": {"A": f"{IT}\nB: 1"}}}, "one line"),
        (CUSTOM | {"send": {"query": {"a": IT}}, "stale_when": "status"}, "add a login"),
        (login(body={"p": "{{ secrets.other }}"}), "use one of secrets.it"),
        (login(url="http://api.example/in"), "https URL"),
        (login(url=f"https://{IT}.example/in"), "url"),
        (login(method="GET", body={}), "a GET has no body"),
        (login(body={}, headers={"Content-Type": "text/xml"}), "JSON or a form"),
        (login() | {"send": {"headers": {"Authorization": IT}}}, "where {{ token }} goes"),
        (login() | {"stale_when": "status =="}, "not JMESPath"),
        (login() | {"stale_when": "[@, @] | [@, @]"}, "simplify stale_when"),
        (login() | {"stale_when": "body[?`[1,1]`[?@]]"}, "simplify stale_when"),
        (CLIENT, "give client_secret"),
        (CLIENT | {"client_secret": FILE, "client_assertion": FILE}, "only one of"),
        (CLIENT | {"client_secret": FILE, "client_auth": "private_key_jwt"}, "together"),
        (CLIENT | {"client_secret": FILE, "params": {"a": "{{ client_secret }}"}}, "has no value"),
        (CLIENT | {"client_secret": FILE, "send": {"query": {"a": "{{ client_secret }}"}}}, "has no value"),
        (CLIENT | {"client_secret": {"connection": "key"}}, "only a provider"),
        (CLIENT | {"client_secret": FILE, "base_url": "https://other.example"}, "within the credential's"),
        (AWS, "give either"),
        (AWS | {"access_key_id": "A", "web_identity": {"role_arn": "r", "token_file": "t"}}, "give either"),
    ],
)
def test_a_fault_names_the_fix(tmp_path, spec, message):
    with pytest.raises(PolicyError) as caught:
        keyring_of(tmp_path, spec)
    assert message.lower() in str(caught.value).lower()
    assert "hunter2" not in str(caught.value)
