"""Keyrings built from real policy and secret files."""

from functools import cache

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from stepguard.credentials.keyring import Keyring
from stepguard.errors import Code, StepError
from stepguard.messages import Request
from stepguard.policy.loading import load_policy
from stepguard.url import parse_url
from stepguard.watched import WatchedFiles
from tests.support import process

ORIGINS = ["https://api.example"]
SECRET = "sk_live_51Hq/Zx+9MarkedSecret"
FILE = {"file": "secret"}


def write_policy(folder, credential=None, **sections):
    """`credential` gets the name `it`."""
    if credential:
        sections["credentials"] = {"it": {"origins": ORIGINS, **credential}}
    return process.write_policy(folder, sections)


def keyring_of(folder, credential=None, previous=None, files=None, **sections):
    file = load_policy(write_policy(folder, credential, **sections)).file
    files = files or WatchedFiles()
    return Keyring(file.credentials, file.callers, file.secrets, file.kubernetes, files, previous)


def credential_of(folder, content=SECRET, /, **spec):
    (folder / "secret").write_text(content)
    return keyring_of(folder, spec).credential("it")


def cause_of(keyring):
    with pytest.raises(StepError) as caught:
        keyring.credential("it")
    assert caught.value.code is Code.CREDENTIAL_UNAVAILABLE
    assert keyring.readiness()["it"] is False
    assert "MarkedSecret" not in caught.value.cause + caught.value.message
    return caught.value.cause


def request_to(target="/", headers=(), body=b"", method="GET"):
    return Request(method, parse_url(f"{ORIGINS[0]}{target}"), list(headers), body)


async def apply(credential, request, send=None):
    """Put the credential on a request, as a hop does."""
    await credential.fetch_token_if_due(send)
    return await credential.sign(credential.placement.put_on(request, credential.spec.header_names))


async def authorization(credential, send=None):
    return dict((await apply(credential, request_to(), send)).headers)["Authorization"]


@cache
def rsa_key(label):
    """One key for each label."""
    return rsa.generate_private_key(65537, 2048)


def rsa_pem(label="default"):
    encoding, layout = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    return rsa_key(label).private_bytes(encoding, layout, serialization.NoEncryption()).decode()
