import json
from urllib.parse import parse_qsl

import jsonschema
import pytest

from stepguard.credentials.keyring import build_credential
from stepguard.credentials.refresh import TokenState
from stepguard.policy.editor_schema import json_schema
from stepguard.policy.loading import PolicyError, load_policy
from stepguard.policy.presets import preset_names
from stepguard.policy.profiles import POLICIES
from stepguard.policy.yaml_document import parse_yaml
from stepguard.url import parse_url
from tests.support.keyrings import FILE, SECRET, apply, request_to
from tests.support.process import write_policy

STATE = {"url": "sqlite:///state.db", "key": FILE}
CLIENT = {"client_id": "flows", "client_secret": FILE}
OWN_KEYS = {"stripe": {}, "zoom": {}}

# Where each preset sends its token request and a step's path, when every setting is `acme`.
EXPECTED = {
    "atlassian": ("https://auth.atlassian.com/oauth/token", "https://api.atlassian.com"),
    "github": ("https://github.com/login/oauth/access_token", "https://api.github.com"),
    "google": ("https://oauth2.googleapis.com/token", "https://www.googleapis.com"),
    "hubspot": ("https://api.hubapi.com/oauth/v3/token", "https://api.hubapi.com"),
    "microsoft": (
        "https://login.microsoftonline.com/acme/oauth2/v2.0/token",
        "https://graph.microsoft.com/v1.0",
    ),
    "salesforce": ("https://login.salesforce.com/services/oauth2/token", "https://acme.my.salesforce.com"),
    "shopify": (
        "https://acme.myshopify.com/admin/oauth/access_token",
        "https://acme.myshopify.com/admin/api",
    ),
    "slack": ("https://slack.com/api/oauth.v2.access", "https://slack.com/api"),
    "stripe": (None, "https://api.stripe.com"),
    "xero": ("https://identity.xero.com/connect/token", "https://api.xero.com"),
    "zendesk": ("https://acme.zendesk.com/oauth/tokens", "https://acme.zendesk.com/api/v2"),
    "zoom": ("https://zoom.us/oauth/token", "https://api.zoom.us/v2"),
}


def load(folder, **sections):
    return load_policy(write_policy(folder, {"state": STATE, **sections}))


def credential(folder, **entry):
    return load(folder, credentials={"it": entry}).file.credentials["it"]


@pytest.mark.parametrize("name", preset_names())
async def test_each_preset_gives_a_usable_connection(tmp_path, name):
    own = OWN_KEYS.get(name, CLIENT | {"redirect_uris": ["https://app.example/connected"]})
    provider = load(tmp_path, providers={"it": {"extends": name, **own}}).providers["it"]
    settings = dict.fromkeys(provider.options.settings, "acme")
    spec = provider.spec(settings, {"instance_url": "https://acme.my.salesforce.com"})
    secrets = dict.fromkeys(spec.secret_refs(), SECRET)
    token_url, base_url = EXPECTED[name]
    assert spec.base_url == base_url
    if token_url is None:
        sent = await apply(build_credential("it", spec, secrets, TokenState()), request_to())
        assert sent.headers == [("Authorization", f"Bearer {SECRET}")]
        return
    request = spec.build(secrets).request()
    is_json = request.body.startswith(b"{")
    fields = json.loads(request.body) if is_json else dict(parse_qsl(request.body.decode()))
    assert str(request.url) == token_url
    assert fields["grant_type"] == ("account_credentials" if name == "zoom" else "refresh_token")
    assert ("client_secret" in fields) != ("Authorization" in dict(request.headers))
    own_header = ("X-Shopify-Access-Token", "fetched") if name == "shopify" else None
    assert spec.place_token(secrets, "fetched").headers == [own_header or ("Authorization", "Bearer fetched")]
    assert "It has not been run against" in (POLICIES / "providers" / f"{name}.yaml").read_text()


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - OWN_KEYS.keys()))
def test_a_preset_with_consent_serves_a_credential_that_has_a_refresh_token(tmp_path, name):
    setting = {"microsoft": "tenant", "shopify": "shop", "zendesk": "subdomain"}.get(name)
    settings = {setting: "acme"} if setting else {}
    spec = credential(tmp_path, extends=name, settings=settings, refresh_token=FILE, **CLIENT)
    assert (spec.kind, spec.token_url) == ("oauth2_refresh_token", EXPECTED[name][0])
    assert spec.covers(parse_url(EXPECTED[name][1]).origin)


def test_mappings_merge_while_sources_are_replaced_and_null_removes(tmp_path):
    entry = {"extends": "zoom", "settings": {"account_id": "a1"}, "params": {"more": "x"}, "base_url": None}
    spec = credential(tmp_path, **entry, **CLIENT)
    assert spec.params == {"grant_type": "account_credentials", "account_id": "a1", "more": "x"}
    assert (spec.client_secret.file.name, spec.base_url) == ("secret", None)
    assert credential(tmp_path, **entry | {"params": {}}, **CLIENT).params.keys() == {
        "grant_type",
        "account_id",
    }
    jsonschema.validate({"version": 1, "credentials": {"it": entry}}, json_schema())


def test_a_preset_can_be_used_with_another_grant(tmp_path):
    entry = {"extends": "microsoft", "type": "oauth2_client_credentials", "scopes": ["x/.default"], **CLIENT}
    assert credential(tmp_path, **entry, settings={"tenant": "acme"}).scopes == ("x/.default",)
    assert load(tmp_path, providers={"it": entry}).providers["it"].sample.kind == "oauth2_client_credentials"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"extends": "../default"}, "extends: Expected one of: atlassian, github"),
        ({"extends": ["zoom"]}, "extends: Expected one of"),
        ({"extends": "zendesk"}, "Write settings: {subdomain: VALUE}"),
        ({"extends": "zendesk", "settings": {"subdomain": "evil.example/"}}, "one DNS label"),
        ({"extends": "stripe"}, "only a provider has connections"),
        ({"extends": "slack", **CLIENT}, "refresh_token: This key is required"),
    ],
)
def test_a_fault_names_the_fix(tmp_path, entry, message):
    with pytest.raises(PolicyError) as caught:
        credential(tmp_path, **entry)
    assert message.lower() in str(caught.value).lower()


@pytest.mark.parametrize(("name", "kept"), [("microsoft", "offline_access"), ("salesforce", "refresh_token")])
def test_own_scopes_keep_the_one_that_gives_a_refresh_token(tmp_path, name, kept):
    entry = {"extends": name, "scopes": ["mail"], **CLIENT}
    assert load(tmp_path, providers={"it": entry}).providers["it"].sample.scopes == ("mail", kept)


def test_the_editors_schema_knows_a_providers_keys():
    def is_valid(provider):
        return validator.is_valid({"version": 1, "providers": {"it": provider}})

    validator = jsonschema.Draft202012Validator(json_schema())
    assert all(
        is_valid(parse_yaml((POLICIES / "providers" / f"{name}.yaml").read_bytes()))
        for name in preset_names()
    )
    assert is_valid({"extends": "google", "revoke_url": None, **CLIENT})
    assert is_valid({"type": "aws_sigv4", "settings": ["region"], "region": "{{ settings.region }}"})
    assert is_valid({"type": "acme.hmac", "anything": 1})
    for wrong in ({"redirect_uri": "x"}, {"pkce": "no"}, {"extends": "gogle"}, {"client_secret": "in-clear"}):
        assert not is_valid({"extends": "google"} | wrong)
