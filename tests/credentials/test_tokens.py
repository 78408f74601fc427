import asyncio
import json
import time
from base64 import b64decode, b64encode
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from urllib.parse import parse_qsl

import jwt
import pytest
from google.oauth2 import service_account

from stepguard.credentials import tokens
from stepguard.errors import Code, StepError
from stepguard.messages import BufferedResponse
from tests.support.keyrings import (
    FILE,
    SECRET,
    apply,
    authorization,
    cause_of,
    credential_of,
    keyring_of,
    request_to,
    rsa_key,
    rsa_pem,
)

CLIENT = {
    "type": "oauth2_client_credentials",
    "token_url": "https://auth.example/token",
    "client_id": "flows:1",
    "client_secret": FILE,
}


class Endpoint:
    """Stands in for the guarded exchange."""

    def __init__(self, status=200, **fields):
        self.status = status
        self.fields = fields
        self.headers = {}
        self.body = self.error = None
        self.requests = []
        self.open = asyncio.Event()
        self.open.set()

    async def __call__(self, request, certificate):
        self.requests.append(request)
        await self.open.wait()
        if self.error:
            raise self.error
        body = {"access_token": f"token-number-{len(self.requests)}", **self.fields}
        return BufferedResponse(self.status, self.headers, self.body or json.dumps(body).encode())

    @property
    def form(self):
        return dict(parse_qsl(self.requests[-1].body.decode()))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(tokens, "time", SimpleNamespace(monotonic=lambda: clock.now, time=time.time))
    return clock


async def settled(credential):
    """Waits for a token request that runs in the background."""
    await credential._request


async def failure_of(credential, endpoint):
    with pytest.raises(StepError) as caught:
        await authorization(credential, endpoint)
    return caught.value


def verified(assertion, audience=None):
    return jwt.decode(assertion, rsa_key("default").public_key(), ["RS256"], audience=audience)


async def test_client_credentials_in_basic_are_form_encoded_first(tmp_path):
    endpoint = Endpoint()
    credential = credential_of(tmp_path, "a+b c/d=e", **CLIENT, scopes=["x", "y"], params={"audience": "api"})
    assert await authorization(credential, endpoint) == "Bearer token-number-1"
    pair = dict(endpoint.requests[0].headers)["Authorization"].removeprefix("Basic ")
    assert b64decode(pair) == b"flows%3A1:a%2Bb+c%2Fd%3De"
    assert endpoint.form == {"grant_type": "client_credentials", "scope": "x y", "audience": "api"}
    assert credential.redactor.redact_text(f"{pair} token-number-1") == "REDACTED REDACTED"


async def test_client_credentials_in_the_body(tmp_path):
    endpoint = Endpoint()
    await authorization(credential_of(tmp_path, **CLIENT, client_auth="body"), endpoint)
    assert (endpoint.form["client_id"], endpoint.form["client_secret"]) == ("flows:1", SECRET)
    assert "Authorization" not in dict(endpoint.requests[0].headers)


@pytest.mark.parametrize("task_factory", [None, asyncio.eager_task_factory])
async def test_one_request_serves_a_crowd_though_its_first_member_leaves(tmp_path, task_factory):
    asyncio.get_running_loop().set_task_factory(task_factory)
    endpoint, credential = Endpoint(), credential_of(tmp_path, **CLIENT)
    endpoint.open.clear()
    first, *crowd = [asyncio.create_task(authorization(credential, endpoint)) for _ in range(50)]
    await asyncio.sleep(0.01)
    first.cancel()
    endpoint.open.set()
    assert set(await asyncio.gather(*crowd)) == {"Bearer token-number-1"}
    assert len(endpoint.requests) == 1


@pytest.mark.parametrize(
    ("given", "lifetime"), [(3600, 3600), ("60", 60), (None, 300), ("soon", 300), (0, 300)]
)
async def test_a_token_is_replaced_early_and_never_used_late(tmp_path, clock, given, lifetime):
    endpoint, credential = Endpoint(expires_in=given), credential_of(tmp_path, **CLIENT)
    await authorization(credential, endpoint)
    clock.now += lifetime / 2
    await authorization(credential, endpoint)
    await settled(credential)
    assert len(endpoint.requests) == 1

    clock.now += lifetime / 2 - min(lifetime / 5, 200)
    assert await authorization(credential, endpoint) == "Bearer token-number-1"
    await settled(credential)
    assert await authorization(credential, endpoint) == "Bearer token-number-2"
    clock.now += lifetime
    assert await authorization(credential, endpoint) == "Bearer token-number-3"


async def test_a_failed_early_refresh_fails_no_step_and_is_not_hammered(tmp_path, clock):
    endpoint, credential = Endpoint(), credential_of(tmp_path, **CLIENT)
    await authorization(credential, endpoint)
    clock.now, endpoint.status = clock.now + 240, 500
    for _ in range(5):
        assert await authorization(credential, endpoint) == "Bearer token-number-1"
        await settled(credential)
    assert len(endpoint.requests) == 2


async def test_a_401_evicts_only_the_token_that_was_sent(tmp_path):
    endpoint, credential = Endpoint(), credential_of(tmp_path, **CLIENT)
    sent = await apply(credential, request_to(), endpoint)
    for _ in range(2):
        assert credential.rejected(sent, "acme")
        assert await authorization(credential, endpoint) == "Bearer token-number-2"
    assert credential.redactor.redact(b"token-number-1 token-number-2") == b"REDACTED REDACTED"


async def evicts(credential, endpoint, caller, path):
    """Answers one request with 401, and checks that `rejected` tells the truth about the next try."""
    sent = await apply(credential, request_to(path), endpoint)
    promised = credential.rejected(sent, caller)
    assert promised == (await authorization(credential, endpoint) != dict(sent.headers)["Authorization"])
    return promised


@pytest.mark.parametrize(
    ("caller", "path", "expected"), [("acme", "/x", 2), ("acme", "/{}", 4), ("caller-{}", "/x", 6)]
)
async def test_repeated_401s_evict_a_few_tokens(tmp_path, clock, caller, path, expected):
    endpoint, credential = Endpoint(), credential_of(tmp_path, **CLIENT)
    evicted = [await evicts(credential, endpoint, caller.format(n), path.format(n)) for n in range(50)]
    assert evicted == [True] * expected + [False] * (50 - expected)
    clock.now += 30
    assert await evicts(credential, endpoint, caller.format(0), path.format(0))


@pytest.mark.parametrize(("bad_path", "other"), [("/bad", "acme"), ("/{}", "globex"), ("/good", "globex")])
@pytest.mark.parametrize("seconds", [1, 31, 46, 600])
async def test_bad_requests_leave_an_eviction_for_a_revoked_token(tmp_path, clock, bad_path, other, seconds):
    endpoint, credential = Endpoint(expires_in=3600), credential_of(tmp_path, **CLIENT)
    for number in range(seconds * 5):
        clock.now += 0.2
        await evicts(credential, endpoint, "acme", bad_path.format(number))
    assert len(endpoint.requests) <= 5 + seconds / 15
    assert await evicts(credential, endpoint, other, "/good")


async def test_refusals_double_the_pause_and_a_token_ends_it(tmp_path, clock):
    endpoint, credential = Endpoint(401, error="invalid_client"), credential_of(tmp_path, **CLIENT)
    asked_at = {}
    for second in range(200):
        error = await failure_of(credential, endpoint)
        assert ("invalid_client" in error.cause, error.is_transient, error.retry_after_seconds) == (
            True,
            False,
            None,
        )
        asked_at.setdefault(len(endpoint.requests), second)
        clock.now += 1
    assert list(asked_at.values()) == [0, 1, 3, 7, 15, 31, 63, 123, 183]
    clock.now += 60
    endpoint.status, endpoint.fields = 200, {}
    await authorization(credential, endpoint)
    clock.now += 300
    endpoint.status = 503
    assert (await failure_of(credential, endpoint)).retry_after_seconds == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("status", [429, 403])
async def test_retry_after_is_obeyed_and_passed_on(tmp_path, clock, status):
    endpoint, credential = Endpoint(status), credential_of(tmp_path, **CLIENT)
    endpoint.headers = {"retry-after": "120"}
    for left in (120, 70, 20):
        error = await failure_of(credential, endpoint)
        assert (error.is_transient, error.retry_after_seconds) == (True, pytest.approx(left, abs=0.02))
        clock.now += 50
    endpoint.status = 200
    assert await authorization(credential, endpoint) == "Bearer token-number-2"


async def test_a_401_keeps_the_token_while_no_other_can_be_asked_for(tmp_path, clock):
    endpoint, credential = Endpoint(), credential_of(tmp_path, **CLIENT)
    await authorization(credential, endpoint)
    clock.now += 240
    endpoint.status = 429
    await authorization(credential, endpoint)
    await settled(credential)
    assert not await evicts(credential, endpoint, "acme", "/")


async def test_a_server_that_hangs_up_is_given_a_pause_too(tmp_path, clock):
    endpoint, credential = Endpoint(), credential_of(tmp_path, **CLIENT)
    endpoint.error = StepError(Code.CONNECTION_LOST, "Gone.")
    errors = [await failure_of(credential, endpoint) for _ in range(50)]
    assert {(error.code, error.is_transient) for error in errors} == {(Code.CONNECTION_LOST, True)}
    assert len(endpoint.requests) == 1


@pytest.mark.parametrize("saved", ["{}", "{}\r\n", "\ufeff{}"])
async def test_a_token_may_come_as_a_form(tmp_path, clock, saved):
    endpoint, credential = Endpoint(), credential_of(tmp_path, **CLIENT)
    endpoint.body = saved.format("access_token=a%2Bb-token&scope=&expires_in=7200").encode()
    for _ in range(2):
        assert await authorization(credential, endpoint) == "Bearer a+b-token"
        clock.now += 3600
    assert len(endpoint.requests) == 1


@pytest.mark.parametrize(
    ("status", "body", "code"),
    [
        (200, '{"ok": false, "error": "invalid_refresh_token"}', "invalid_refresh_token"),
        (200, '{"ok": false, "error": "token_revoked"}', "token_revoked"),
        (200, "error=incorrect_client_credentials&error_description=No", "incorrect_client_credentials"),
        (400, '{"error": {"code": 400, "type": "AccountLocked"}}', "AccountLocked"),
        (400, '{"errorCode": "INVALID_LOGIN"}', "INVALID_LOGIN"),
        (401, '{"message": "Bad credentials"}', "Bad credentials"),
    ],
)
async def test_the_providers_error_code_is_the_cause(tmp_path, status, body, code):
    endpoint = Endpoint(status)
    endpoint.body = body.encode()
    error = await failure_of(credential_of(tmp_path, **CLIENT), endpoint)
    assert error.cause == f"The token request was refused with status {status} ({code})."
    assert not error.is_transient


@pytest.mark.parametrize("secret", ["correct_horse_battery", "tiger", "Wolf Pack", SECRET])
@pytest.mark.parametrize(
    "echo",
    [
        str,
        str.upper,
        "bad_secret_{}".format,
        lambda secret: f"no such key {secret[2:12]}" if len(secret) > 12 else secret[1:],
        lambda secret: b64encode(secret.encode()).decode().rstrip("="),
        lambda secret: secret.encode().hex(),
    ],
)
async def test_an_echoed_secret_is_never_taken_for_a_code(tmp_path, secret, echo):
    error = await failure_of(credential_of(tmp_path, secret, **CLIENT), Endpoint(400, error=echo(secret)))
    assert error.cause == error.message == "The token request was refused with status 400."


async def test_an_evicted_token_is_redacted_for_as_long_as_it_is_valid(tmp_path, clock, monkeypatch):
    monkeypatch.setattr("stepguard.credentials.credential.time", tokens.time)
    endpoint, credential = Endpoint(expires_in=86_400), credential_of(tmp_path, **CLIENT)
    for _ in range(3):
        assert await evicts(credential, endpoint, "acme", "/")
        clock.now += 3600
    assert credential.redactor.redact_text("token-number-1") == "REDACTED"


async def test_a_token_survives_a_reload_but_not_a_new_secret(tmp_path):
    endpoint, keyring, seen = Endpoint(), None, []
    for secret in (SECRET, SECRET, "another-secret"):
        (tmp_path / "secret").write_text(secret)
        keyring = keyring_of(tmp_path, CLIENT, keyring)
        seen.append(await authorization(keyring.credential("it"), endpoint))
    assert seen == ["Bearer token-number-1", "Bearer token-number-1", "Bearer token-number-2"]
    assert keyring.credential("it").redactor.redact(b"token-number-1") == b"REDACTED"


@pytest.mark.parametrize(
    ("status", "fields", "said"),
    [
        (401, {"error": "invalid_client", "error_description": SECRET}, "status 401 (invalid_client)"),
        (400, {"error": SECRET}, "status 400."),
        (302, {"error": {"odd": 1}}, "status 302."),
        (200, {"access_token": None}, "without a usable token"),
        (200, {"access_token": f"{SECRET}\r\nX: 1"}, "without a usable token"),
    ],
)
async def test_a_bad_answer_is_explained_without_quoting_it(tmp_path, status, fields, said):
    with pytest.raises(StepError) as caught:
        await authorization(credential_of(tmp_path, **CLIENT), Endpoint(status, **fields))
    assert caught.value.code is Code.CREDENTIAL_UNAVAILABLE
    assert said in caught.value.message
    assert SECRET not in caught.value.message + caught.value.cause


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (StepError(Code.TLS_FAILED, "No.", cause="why"), Code.TLS_FAILED),
        (KeyError(SECRET), Code.INTERNAL_ERROR),
    ],
)
async def test_a_failed_exchange_keeps_its_code_and_is_not_remembered(tmp_path, error, code):
    endpoint, credential = Endpoint(), credential_of(tmp_path, **CLIENT)
    endpoint.error = error
    with pytest.raises(StepError, match="The token request failed") as caught:
        await authorization(credential, endpoint)
    assert caught.value.code is code
    assert SECRET not in caught.value.cause
    endpoint.error = None
    assert await authorization(credential, endpoint) == "Bearer token-number-2"


async def test_a_google_key_file_gives_the_request_that_google_auth_makes(tmp_path):
    key_file = {
        "type": "service_account",
        "private_key": rsa_pem(),
        "private_key_id": "key-1",
        "client_email": "robot@project.iam.gserviceaccount.com",
        "token_uri": "https://auth.example/token",
    }
    asked = {"scopes": ["a", "b"], "subject": "user@corp.example"}
    theirs = {}

    def transport(url, body, **_):
        theirs.update(parse_qsl(body.decode()), url=url)
        return SimpleNamespace(status=200, data=b'{"access_token": "t"}')

    service_account.Credentials.from_service_account_info(key_file, **asked).refresh(transport)
    endpoint = Endpoint()
    credential = credential_of(
        tmp_path, json.dumps(key_file), type="oauth2_jwt_bearer", private_key=FILE, **asked
    )
    await authorization(credential, endpoint)

    assert (str(endpoint.requests[0].url), endpoint.form["grant_type"]) == (
        theirs["url"],
        theirs["grant_type"],
    )
    assertions = endpoint.form["assertion"], theirs["assertion"]
    ours, expected = (verified(each, "https://oauth2.googleapis.com/token") for each in assertions)
    timeless = dict.fromkeys(["iat", "exp", "jti"])
    assert ours | timeless == expected | timeless
    assert jwt.get_unverified_header(assertions[0]) == jwt.get_unverified_header(assertions[1])


async def test_a_salesforce_assertion(tmp_path):
    endpoint, login = Endpoint(), "https://login.salesforce.example"
    spec = {"token_url": f"{login}/services/oauth2/token", "audience": login, "issuer": "key", "subject": "u"}
    pem = rsa_pem().replace("\n", "\r\n")
    await authorization(
        credential_of(tmp_path, pem, type="oauth2_jwt_bearer", private_key=FILE, **spec), endpoint
    )
    claims = verified(endpoint.form["assertion"], login)
    assert (claims["iss"], claims["sub"], claims["exp"] - claims["iat"]) == ("key", "u", 180)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(SECRET, "not a valid key"), (json.dumps({"web": SECRET}), "not a service account")],
)
def test_a_wrong_key_is_found_at_load(tmp_path, content, cause):
    (tmp_path / "secret").write_text(content)
    spec = {"type": "oauth2_jwt_bearer", "private_key": FILE, "issuer": "i", "token_url": "https://a.example"}
    assert cause in cause_of(keyring_of(tmp_path, spec))


async def test_a_github_app(tmp_path, clock):
    expiry = (datetime.now(UTC) + timedelta(hours=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
    endpoint = Endpoint(201, token="ghs_installation", expires_at=expiry)
    spec = {"app_id": 7, "installation_id": 42, "private_key": FILE, "permissions": {"issues": "write"}}
    credential = credential_of(tmp_path, rsa_pem(), type="github_app", **spec)
    for _ in range(2):
        assert await authorization(credential, endpoint) == "Bearer ghs_installation"
        clock.now += 3000
    [request] = endpoint.requests
    assert str(request.url) == "https://api.github.com/app/installations/42/access_tokens"
    assert json.loads(request.body) == {"permissions": {"issues": "write"}}
    claims = verified(dict(request.headers)["Authorization"].removeprefix("Bearer "))
    assert claims["iss"] == "7"
    assert claims["iat"] < time.time() < claims["exp"] < time.time() + 600
