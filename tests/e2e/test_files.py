"""Uploads and downloads."""

import gzip
import json
import os
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from email import message_from_bytes
from email.policy import HTTP
from hashlib import sha256

import pytest

from tests.support.api import CLOSE, reply
from tests.support.ports import eventually
from tests.support.process import make_step
from tests.support.world import TOKEN

DATA = bytes(range(256))
INLINE = {"name": "é 1.pdf", "content_base64": b64encode(DATA).decode()}


@pytest.fixture
def folder(volume, tmp_path):
    """A test's own folder on the shared volume."""
    (volume / tmp_path.name).mkdir()
    return volume / tmp_path.name


def parts(seen):
    message = message_from_bytes(
        f"Content-Type: {seen.headers['content-type']}\r\n\r\n".encode() + seen.body, policy=HTTP
    )
    assert not message.defects
    return [
        (part.get_param("name", header="content-disposition"), part.get_payload(decode=True))
        for part in message.iter_parts()
    ]


def test_a_file_is_the_body_in_relay(gateway, api):
    gateway.step(api.url, profile="relay", file=INLINE)
    assert (api.requests[0].headers["content-type"], api.requests[0].body) == ("application/pdf", DATA)


def test_multipart(gateway, api):
    gateway.step(api.url, method="POST", body_format="multipart", fields={"a": [1, "é"]})
    gateway.step(api.url, method="POST", body_format="multipart", fields={"a": 1}, file=INLINE)
    assert parts(api.requests[0]) == [("a", b"1"), ("a", "é".encode())]
    assert parts(api.requests[1]) == [("a", b"1"), ("file", DATA)]
    assert 'filename="é 1.pdf"'.encode() in api.requests[1].body


def test_base64_json(gateway, api):
    gateway.step(api.url, method="POST", body_format="base64_json", file=INLINE)
    assert json.loads(api.requests[0].body) == {**INLINE, "content_type": "application/pdf"}


def test_a_path_may_be_relative_absolute_or_a_link_that_stays_inside(gateway, api, folder):
    (folder / "a.bin").write_bytes(DATA)
    (folder / "link").symlink_to(folder / "a.bin")
    for path in (f"{folder.name}/a.bin", folder / "a.bin", folder / "link"):
        assert gateway.step(api.url, profile="relay", file={"path": str(path)})["ok"]
    assert [seen.body for seen in api.requests] == [DATA] * 3


@pytest.mark.parametrize("path", ["to-file", "to-folder/private", "to-folder/new/a", "dangling"])
def test_a_link_cannot_lead_out_of_the_root(gateway, api, folder, tmp_path, path):
    (tmp_path / "private").write_text("private")
    for name, target in [("to-file", "private"), ("to-folder", ""), ("dangling", "absent")]:
        (folder / name).symlink_to(tmp_path / target)
    path = str(folder / path)
    assert gateway.faults(api.url, profile="relay", file={"path": path}) == [("file.path", "outside_root")]
    assert gateway.faults(api.url, save_to=path) == [("save_to", "outside_root")]
    assert (api.connections, [each.name for each in tmp_path.iterdir()]) == (0, ["private"])


@pytest.mark.parametrize(
    ("name", "given", "code"),
    [
        ("absent", {}, "file_unavailable"),
        ("pipe", {}, "file_unavailable"),
        ("folder", {}, "file_unavailable"),
        ("loop", {}, "file_unavailable"),
        ("n" * 300, {}, "file_unavailable"),
        ("large", {}, "request_too_large"),
        ("small", {"max_file_bytes": 5}, "request_too_large"),
        ("small", {"profile": "strict", "body_format": "base64_json"}, "request_too_large"),
    ],
    ids=lambda value: value[:8] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_sent_fails_the_step(gateway, api, folder, name, given, code):
    os.mkfifo(folder / "pipe")
    (folder / "folder").mkdir()
    (folder / "loop").symlink_to("loop")
    for each, size in [("small", 2**20), ("large", 10 * 2**20 + 1)]:
        (folder / each).touch()
        os.truncate(folder / each, size)
    result = gateway.step(
        api.url, method="PUT", file={"path": str(folder / name)}, **{"profile": "relay", **given}
    )
    assert (result["error"]["code"], result["delivery"], api.connections) == (code, "not_sent", 0)


def test_the_message_says_which_of_several_files_is_missing(gateway, api, folder):
    (folder / "here").touch()
    files = [{"path": str(folder / name)} for name in ("here", "absent")]
    result = gateway.step(api.url, method="POST", body_format="multipart", files=files)
    assert result["error"]["message"].startswith("The file of files[1].path cannot be read")


def test_a_type_inside_file_is_pointed_to_its_place(gateway, api):
    status, problem = gateway.post(
        make_step(api.url, method="PUT", file={"path": "a", "content_type": "a/b"})
    )
    assert (status, problem["errors"][0]["field"]) == (422, "file.content_type")
    assert "Move it beside file" in problem["errors"][0]["message"]


def test_callers_have_their_own_folders(world, tmp_path):
    tokens = {name: f"{name}-token-0123456789abcdef0123456789" for name in ("acme", "zeta")}
    callers = {name: {"token": world.secret(name, token)} for name, token in tokens.items()}
    (tmp_path / "volume/zeta").mkdir(parents=True)
    (tmp_path / "volume/zeta/link").symlink_to("../acme/a")
    gateway, url = world.gateway(world.policy(callers=callers, files={"root": "volume"})), world.api.url
    assert gateway.step(url, save_to="a", token=tokens["acme"])["ok"]
    assert gateway.step(url, profile="relay", file={"path": "a"}, token=tokens["acme"])["ok"]
    upload = {"profile": "relay", "token": tokens["zeta"]}
    assert gateway.step(url, file={"path": "a"}, **upload)["error"]["code"] == "file_unavailable"
    for path in ("../acme/a", str(tmp_path / "volume/acme/a"), "link"):
        assert gateway.faults(url, file={"path": path}, **upload) == [("file.path", "outside_root")]


def test_a_download_is_decoded_and_not_bound_by_the_profiles_limit(gateway, api, folder):
    body = DATA * 12_000
    url = api.on("/x", reply(gzip.compress(body), headers={"Content-Encoding": "gzip"}))
    result = gateway.step(url, save_to=f"{folder.name}/new/a.bin")
    assert result["file"] == {
        "path": f"{folder.name}/new/a.bin",
        "bytes": len(body),
        "sha256": sha256(body).hexdigest(),
    }
    assert (result["output"]["body"], (folder / "new/a.bin").read_bytes() == body) == (None, True)


def test_the_file_appears_only_when_complete(gateway, api, folder):
    finish, whole = threading.Event(), reply(DATA * 12_000)

    def in_two_parts(_):
        yield whole[:-1]
        finish.wait(30)
        yield whole[-1:]

    with ThreadPoolExecutor() as pool:
        running = pool.submit(gateway.step, api.on("/x", in_two_parts), save_to=str(folder / "a"))
        eventually(lambda: any(each.stat().st_size for each in folder.iterdir()))
        was_there = (folder / "a").exists()
        finish.set()
    assert (was_there, running.result()["ok"], list(folder.iterdir())) == (False, True, [folder / "a"])


def test_a_retry_starts_the_file_again(gateway, api, folder):
    url = api.on("/x", [reply(DATA * 12_000)[:-1], CLOSE], reply("short"))
    assert gateway.step(url, save_to=str(folder / "a"))["file"]["sha256"] == sha256(b"short").hexdigest()
    assert (folder / "a").read_text() == "short"


@pytest.mark.parametrize(
    ("answer", "given", "code"),
    [
        (reply("missing", 404), {}, "error_status"),
        (reply("missing", 404), {"fail_on_error_status": False}, None),
        ([reply(DATA)[:-1], CLOSE], {"retry": {"max_attempts": 1}}, "connection_lost"),
        (reply(DATA), {"max_response_bytes": 255}, "response_too_large"),
        (reply(DATA + TOKEN.encode()), {"connection_id": "crm"}, "secret_in_response"),
    ],
    ids=["404", "404 allowed", "cut short", "too large", "echo"],
)
def test_a_download_that_fails_leaves_the_old_file(gateway, api, folder, answer, given, code):
    (folder / "a").write_text("old")
    result = gateway.step(api.on("/x", answer), save_to=str(folder / "a"), **given)
    assert (result.get("error", {}).get("code"), "file" in result) == (code, False)
    assert {each.name: each.read_text() for each in folder.iterdir()} == {"a": "old"}


def test_a_path_that_cannot_be_written_costs_no_call(gateway, api, folder):
    result = gateway.step(api.url, method="POST", save_to=str(folder))
    assert (result["error"]["code"], api.connections) == ("file_unavailable", 0)
    status, problem = gateway.post(make_step(api.url, save_to="a", max_response_bytes=2**30 + 1))
    assert (status, problem["errors"][0]["code"]) == (422, "over_limit")


@pytest.mark.parametrize("charset", ["utf-16", "utf-32-be"])
def test_an_echo_in_wide_characters_is_neither_saved_nor_given_as_bytes(gateway, api, folder, charset):
    echo = api.on("/echo", reply(f"<a>{TOKEN}</a>".encode(charset)))
    clean = api.on("/clean", reply(f"<a>{TOKEN[:-1]}</a>".encode(charset)))
    for given in ({"save_to": str(folder / "a")}, {"response_format": "binary"}):
        result = gateway.step(echo, connection_id="crm", **given)
        assert result.get("error", {}).get("code") == "secret_in_response"
        assert gateway.step(clean, connection_id="crm", **given)["ok"]


def test_a_range_is_saved_without_the_margin_that_was_searched(gateway, api, folder):
    data = bytes(range(256)) * 4000

    def ranged(seen):
        first, last = map(int, seen.headers["range"].removeprefix("bytes=").split("-"))
        return reply(data[first : last + 1], 206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"})

    given = {"connection_id": "crm", "headers": {"Range": "bytes=70001-900000"}, "save_to": str(folder / "a")}
    result = gateway.step(api.on("/x", ranged), **given)
    assert (result["file"]["bytes"], result["delivery"], len(api.requests)) == (830_000, "answered", 1)
    assert (folder / "a").read_bytes() == data[70_001:900_001]
