import subprocess
import sys

import pytest
import trustme

from stepguard.errors import StepError
from stepguard.policy.loading import PolicyError, load_policy
from stepguard.watched import WatchedFiles
from tests.support.keyrings import (
    FILE,
    SECRET,
    apply,
    authorization,
    cause_of,
    credential_of,
    keyring_of,
    request_to,
    write_policy,
)

BEARER = {"type": "bearer", "secret": FILE}
CERTIFICATE = {"client_certificate": {"certificate": {"file": "cert"}, "key": {"file": "key"}}}


@pytest.mark.parametrize("saved", ["{}", "{}\n", "{}\r\n", "\ufeff{}\r\n\r\n", " {} \n", "\n{}\n  \n"])
async def test_a_secret_file_as_people_save_it(tmp_path, saved):
    assert await authorization(credential_of(tmp_path, saved.format(SECRET), **BEARER)) == f"Bearer {SECRET}"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        (b"\n", "is empty"),
        (SECRET.encode("utf-16"), "not UTF-8"),
        (f"{SECRET}\nX-More: 1".encode(), "one line"),
        (b"x" * 70_000, "more than 65,536 bytes"),
    ],
    ids=["missing", "empty", "utf-16", "two lines", "huge"],
)
def test_an_unusable_secret_names_the_cause_and_is_watched(tmp_path, caplog, content, cause):
    if content is not None:
        (tmp_path / "secret").write_bytes(content)
    files = WatchedFiles()
    assert cause in cause_of(keyring_of(tmp_path, BEARER, files=files))
    assert cause in caplog.text
    assert SECRET not in caplog.text
    (tmp_path / "secret").write_text("mended")
    assert files.changed()


async def test_the_environment(tmp_path, monkeypatch):
    spec = {"type": "bearer", "secret": {"env": "STEPGUARD_TEST_KEY"}}
    assert "not set" in cause_of(keyring_of(tmp_path, spec))
    monkeypatch.setenv("STEPGUARD_TEST_KEY", SECRET)
    assert await authorization(keyring_of(tmp_path, spec).credential("it")) == f"Bearer {SECRET}"


async def test_a_rotated_secret_is_still_redacted_even_after_a_gap(tmp_path):
    keyring = None
    for content in ("first-secret", "second-secret", "", "third-secret"):
        (tmp_path / "secret").write_text(content)
        keyring = keyring_of(tmp_path, BEARER, keyring)
    credential = keyring.credential("it")
    assert await authorization(credential) == "Bearer third-secret"
    assert (
        credential.redactor.redact(b"first-secret second-secret third-secret")
        == b"REDACTED REDACTED REDACTED"
    )


def test_only_an_unchanged_credential_is_carried_over(tmp_path):
    (tmp_path / "secret").write_text(SECRET)
    first = keyring_of(tmp_path, BEARER)
    assert keyring_of(tmp_path, BEARER, first).credential("it") is first.credential("it")
    moved = keyring_of(tmp_path, BEARER | {"origins": ["https://other.example"]}, first)
    assert moved.credential("it") is not first.credential("it")


@pytest.mark.parametrize(
    ("spec", "headers"),
    [
        (BEARER, [("X-KEY", "step's"), ("Authorization", f"Bearer {SECRET}")]),
        ({"type": "api_key", "header": "X-Key", "secret": FILE}, [("X-Key", SECRET)]),
        ({"type": "api_key", "header": "X-Key", "scheme": "T", "secret": FILE}, [("X-Key", f"T {SECRET}")]),
        ({"type": "headers", "headers": {"X-Key": FILE, "B": FILE}}, [("X-Key", SECRET), ("B", SECRET)]),
    ],
)
async def test_headers_replace_their_namesakes(tmp_path, spec, headers):
    credential, bare = credential_of(tmp_path, **spec), request_to(headers=[("X-KEY", "step's")])
    assert (await apply(credential, bare)).headers == headers
    assert bare.headers == [("X-KEY", "step's")]
    assert credential.redactor.redact_text(SECRET) == "REDACTED"
    assert not credential.rejected(bare, "acme")


@pytest.mark.parametrize("account", ["20481234", {"text": "20481234"}, {"text": "acct_1Nv0FGQ9RKHgCVdK"}])
async def test_a_plain_header_is_sent_and_not_redacted(tmp_path, account):
    credential = credential_of(tmp_path, type="headers", headers={"X-Account-Id": account, "X-Key": FILE})
    text = account if isinstance(account, str) else account["text"]
    assert (await apply(credential, request_to())).headers == [("X-Account-Id", text), ("X-Key", SECRET)]
    assert credential.redactor.redact_text(f"{text} {SECRET}") == f"{text} REDACTED"


def test_each_value_of_a_cookie_is_redacted_alone(tmp_path):
    cookie = 'sessionid=first-secret; csrf="second-secret"; lang=en'
    redactor = credential_of(tmp_path, cookie, type="headers", headers={"Cookie": FILE}).redactor
    assert redactor.redact_text("sessionid first-secret second-secret") == "sessionid REDACTED REDACTED"


@pytest.mark.parametrize(
    ("spec", "echo"),
    [
        (BEARER, "Bearer k3y42"),
        ({"type": "api_key", "query": "appid", "secret": FILE}, "appid=k3y42"),
        ({"type": "api_key", "header": "X-Key", "secret": FILE}, "X-Key: k3y42"),
        ({"type": "path", "path": "/bot{secret}", "secret": FILE}, "/botk3y42"),
    ],
)
def test_a_short_secret_is_redacted_in_the_form_that_was_sent(tmp_path, spec, echo):
    assert credential_of(tmp_path, "k3y42", **spec).redactor.redact_text(f"<{echo}>") == "<REDACTED>"


async def test_basic_gives_the_example_of_rfc_7617_and_redacts_it(tmp_path):
    credential = credential_of(tmp_path, "123£", type="basic", username="test", password=FILE)
    assert await authorization(credential) == "Basic dGVzdDoxMjPCow=="
    assert credential.redactor.redact(b"Basic dGVzdDoxMjPCow==") == b"Basic REDACTED"


async def test_basic_with_the_key_as_user_name(tmp_path):
    credential = credential_of(tmp_path, "sk_test_1", type="basic", username=FILE)
    assert await authorization(credential) == "Basic c2tfdGVzdF8xOg=="
    assert credential.redactor.redact(b"sk_test_1") == b"REDACTED"


async def test_a_query_key_is_escaped_and_sent_once(tmp_path):
    credential = credential_of(tmp_path, "a+b&c", type="api_key", query="key", secret=FILE)
    sent = await apply(credential, request_to("/x?flag&k%65y=theirs&a=%2f"))
    assert sent.url.target == "/x?flag&a=%2f&key=a%2Bb%26c"
    assert credential.placement.query == [("key", "a+b&c")]


@pytest.mark.parametrize(
    ("path", "secret", "target", "expected"),
    [
        ("/bot{secret}", "12:ab?#", "/getMe?a=1", "/bot12:ab%3F%23/getMe?a=1"),
        ("/services/{secret}", "T0/B0/xyz", "", "/services/T0/B0/xyz"),
        ("/v6/{secret}/", "abc", "/latest", "/v6/abc/latest"),
        ("/v6/{secret}", "abc", "/a..b/..c", "/v6/abc/a..b/..c"),
    ],
)
async def test_a_path_secret_goes_first(tmp_path, path, secret, target, expected):
    credential = credential_of(tmp_path, secret, type="path", path=path, secret=FILE)
    assert (await apply(credential, request_to(target))).url.target == expected


@pytest.mark.parametrize(
    "target", ["/../x", "/a/..", "/%2e%2E/x", "/..%2fx", "/..;a/x", "/..%5cx", "/%252e./x"]
)
async def test_no_path_climbs_out_of_a_path_secret(tmp_path, target):
    credential = credential_of(tmp_path, type="path", path="/bot{secret}", secret=FILE)
    with pytest.raises(StepError, match="Remove the segment"):
        await apply(credential, request_to(target))


@pytest.mark.parametrize("kind", [BEARER, {"type": "client_certificate"}])
def test_a_client_certificate_alone_or_with_another_kind(tmp_path, kind):
    issued = trustme.CA().create_child_ca().issue_cert("client.example")
    chain = [pem.bytes() for pem in issued.cert_chain_pems]
    (tmp_path / "secret").write_text(SECRET)
    (tmp_path / "cert").write_bytes(b"".join(reversed(chain)))
    issued.private_key_pem.write_to_path(tmp_path / "key")
    keyring = keyring_of(tmp_path, kind | CERTIFICATE)
    certificate = keyring.credential("it").client_certificate
    assert (certificate.chain_pem, certificate.key_pem) == (b"".join(chain), issued.private_key_pem.bytes())
    assert "KEY" not in repr(certificate)
    assert list(keyring.certificate_expiries()) == ["it"]

    trustme.CA().private_key_pem.write_to_path(tmp_path / "key")
    assert "not issued for its key" in cause_of(keyring_of(tmp_path, kind | CERTIFICATE))


@pytest.mark.parametrize(
    ("spec", "fix"),
    [
        ({"type": "bearer", "secret": SECRET}, "write secret as {file: PATH}"),
        ({"type": "headers", "headers": {"A": SECRET}}, "write headers.A as {file: PATH}"),
        ({"type": "headers", "headers": {"A": "short"}}, "write headers.A as {file: PATH}"),
        (
            {"type": "headers", "headers": {"A": SECRET.replace("/", ""), "B": FILE}},
            "write headers.A as {file: PATH}",
        ),
        ({"type": "headers", "headers": {"A": SECRET, "B": FILE}}, "write headers.A as {file: PATH}"),
        ({"type": "headers", "headers": {"X-Api-Key": "short", "B": FILE}}, "{text: VALUE}"),
        ({"type": "headers", "headers": {"A": {"text": "a\r\nB: c"}, "B": FILE}}, "one line"),
        ({"type": "headers", "headers": {"A": {"text": "a", "file": "b"}}}, "exactly one of"),
        ({"type": "bearer", "secret": {"text": SECRET}}, "text"),
        ({"type": "bearer", "secret": {"file": "a", "env": "B"}}, "exactly one of file, env"),
        ({"type": "bearer", "secret": {"vault": {"path": "a", "key": "b"}}}, "add secrets.vault"),
        ({"type": "bearer", "secret": {"sealed": "x"}}, "secrets.sealing_keys"),
        (BEARER | {"origins": []}, "list the origins"),
        ({"type": "api_key", "secret": FILE}, "exactly one of header and query"),
        ({"type": "api_key", "header": "Host", "secret": FILE}, "choose another header"),
        ({"type": "basic", "username": SECRET}, "write it as {file: PATH}"),
        ({"type": "path", "path": "/bot", "secret": FILE}, "{secret} in it once"),
        ({"type": "client_certificate"}, "add client_certificate"),
        ({"type": "oauth2_jwt_bearer", "private_key": FILE, "token_url": "http://a.example"}, "https URL"),
    ],
)
def test_a_bad_declaration_gives_the_fix_and_no_secret(tmp_path, spec, fix):
    with pytest.raises(PolicyError) as caught:
        load_policy(write_policy(tmp_path, spec))
    assert fix.lower() in str(caught.value).lower()
    assert SECRET not in str(caught.value)


def test_the_keyring_imports_no_heavy_library():
    code = "import sys, stepguard.credentials.keyring; assert not {'jwt', 'cryptography'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
