"""Real programs, set up by `stepguard env` alone."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.e2e.proxy.rig import SELECT
from tests.support.api import reply
from tests.support.outside import program
from tests.support.process import stepguard
from tests.support.world import TOKEN

# Node reads HTTPS_PROXY by itself from 22.21. Before that, libraries do what this does.
NODE = """
const url = new URL(process.argv[1]), proxy = new URL(process.env.HTTPS_PROXY);
const connect = {host: proxy.hostname, port: proxy.port, method: "CONNECT", path: url.host};
require("http").request(connect).on("connect", (_, socket) => {
  const createConnection = () => require("tls").connect({socket, servername: url.hostname});
  require("https").get(url, {createConnection, defaultPort: 443}, answer => answer.pipe(process.stdout));
}).end();
"""
PYTHON = [sys.executable, "-c"]
CLIENTS = {
    "curl, HTTP/1.1": ["curl", "-sS", "--http1.1"],
    "curl, HTTP/2": ["curl", "-sS", "--http2"],
    "requests": [*PYTHON, "import requests, sys; print(requests.get(sys.argv[1]).text)"],
    "httpx": [*PYTHON, "import httpx, sys; print(httpx.get(sys.argv[1]).text)"],
    "httpx, HTTP/2": [*PYTHON, "import httpx, sys; print(httpx.Client(http2=True).get(sys.argv[1]).text)"],
    "urllib": [*PYTHON, "import urllib.request as r, sys; print(r.urlopen(sys.argv[1]).read().decode())"],
    "node": ["node", "-e", NODE],
}


@pytest.fixture(scope="module")
def run(door_world):
    folder, door = door_world.folder, door_world.door
    printed = stepguard(
        "env", "--policy", folder / "policy.yaml", "--proxy", door.url.removeprefix("http://")
    )
    assert printed.returncode == 0, printed.stderr
    env = dict(word.split("=", 1) for word in shlex.split(printed.stdout) if word != "export")
    env |= {"PATH": os.environ["PATH"], "HOME": str(folder)}

    def run(name, *arguments, **options):
        done = subprocess.run(
            [program(name), *arguments], env=env, capture_output=True, timeout=60, **options
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("client", CLIENTS)
def test_a_program_gets_a_rules_credential_and_never_sees_it(run, api, client):
    url = api.on("/attached", lambda seen: reply({"got": seen.headers["authorization"]}))
    assert json.loads(run(*CLIENTS[client], url)) == {"got": "Bearer " + "*" * len(TOKEN)}
    assert [seen.headers["authorization"] for seen in api.requests] == [f"Bearer {TOKEN}"]


@pytest.mark.parametrize(("flag", "version"), [("--http1.1", b"1.1"), ("--http2", b"2")])
@pytest.mark.parametrize("size", [0, 10, 3_000_000])
def test_curl_uploads_and_downloads(run, api, flag, version, size):
    body, url = os.urandom(size), api.on("/echo", lambda seen: reply(seen.body))
    for how in (["--data-binary", "@-"], ["-T", "-"]):  # with a length, and without
        printed = run(
            "curl", "-sS", flag, "-H", f"{SELECT}: crm", *how, "-w", "%{http_version}", url, input=body
        )
        assert printed == body + version


def test_a_tunnelled_host_is_trusted_too(run, other):
    assert json.loads(run("curl", "-sS", f"https://pinned.other.test:{other.port}/")) == {"ok": True}


def test_git_clones(run, api, tmp_path):
    source, content = tmp_path / "source", os.urandom(300_000)
    run("git", "init", "-q", source)
    (source / "data").write_bytes(content)
    run("git", "-C", source, "add", "data")
    run("git", "-C", source, "-c", "user.name=t", "-c", "user.email=t@t.test", "commit", "-qm", "Add data")

    def backend(seen):
        cgi = {
            "GIT_PROJECT_ROOT": str(tmp_path),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REQUEST_METHOD": seen.method,
            "PATH_INFO": seen.path,
            "QUERY_STRING": seen.target.partition("?")[2],
            "CONTENT_TYPE": seen.headers.get("content-type", ""),
            "GIT_PROTOCOL": seen.headers.get("git-protocol", ""),
        }
        done = subprocess.run([program("git"), "http-backend"], env=cgi, input=seen.body, capture_output=True)
        fields, _, body = done.stdout.partition(b"\r\n\r\n")
        return reply(body, headers=[line.split(": ") for line in fields.decode().splitlines()])

    api.on("/source/info/refs", backend)
    api.on("/source/git-upload-pack", backend)
    run("git", "-c", f"http.extraHeader={SELECT}: crm", "clone", "-q", f"{api.url}/source", tmp_path / "copy")
    assert (tmp_path / "copy" / "data").read_bytes() == content
    assert {seen.headers["authorization"] for seen in api.requests} == {f"Bearer {TOKEN}"}
