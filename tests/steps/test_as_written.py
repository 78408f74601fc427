"""A request is planned as it was written. What cannot be is refused, or listed as ignored."""

import mimetypes
from base64 import b64encode

import pytest

from stepguard.bodies import encode, uploads
from tests.steps.helpers import ORIGIN, POLICY, faults, plan, refusal
from tests.support.process import make_step

FORM = "application/x-www-form-urlencoded"
LATIN = "; charset=ISO-8859-1"
FILE = {"name": "a.txt", "content_base64": "aGk="}
UPLOAD = {"method": "POST", "body_format": "file", "file": FILE}
WEBHOOK = POLICY + "  hook: {type: standard_webhooks, secret: {env: A}, origins: *api}\n"


@pytest.mark.parametrize("profile", ["strict", "expedify", "loopfour"])
@pytest.mark.parametrize("given", [{"body": {"a": 1}}, {"body": 0}, {"file": FILE}, {"fields": {"a": 1}}])
def test_a_body_needs_a_method_where_the_default_is_get(profile, given):
    assert faults(profile=profile, **given) == [("method", "required")]


@pytest.mark.parametrize(
    ("given", "ignored"),
    [
        ({"body": "", "fields": {}, "body_format": "json", "content_type": "application/json"}, []),
        ({"method": "head", "body": "a", "content_type": "text/plain"}, ["body"]),
        ({**UPLOAD, "method": "GET", "fields": {"a": 1}}, ["file", "fields"]),
        ({**UPLOAD, "file_field": "a"}, ["file_field"]),
        ({**UPLOAD, "content_type": "a/b", "headers": {"Content-Type": "a/b"}}, []),
        ({**UPLOAD, "content_type": "a/b", "headers": {"Content-Type": "c/d"}}, ["headers.Content-Type"]),
        ({"profile": "loopfour", "timeout": 600_000}, []),
        ({"profile": "loopfour", "timeout": 600_001}, ["timeout"]),
        ({"profile": "loopfour", "csv_header": False}, []),
        ({"profile": "loopfour", "csvDelimiter": ";", "responseFormat": "json"}, ["csvDelimiter"]),
        ({"csv_skip_lines": 0, "xml_lists": ["a"]}, ["csv_skip_lines"]),
        ({"save_to": "a", "response_charset": "latin1"}, ["response_charset"]),
        ({"under": WEBHOOK, "connection_id": "hook", "max_redirects": 1}, ["max_redirects"]),
    ],
)
def test_what_has_no_effect_is_listed(given, ignored):
    assert plan(**given).ignored == (ignored or None)


@pytest.mark.parametrize("profile", ["strict", "relay", "loopfour"])
@pytest.mark.parametrize(
    ("label", "sent"),
    [
        (f"{FORM.upper()}; charset=UTF-8", b"a=1%262"),
        ("application/soap+xml", b'<?xml version="1.0" encoding="UTF-8"?><a>1&amp;2</a>'),
        ("application/vnd.api+json", b'{"a":"1&2"}'),
    ],
)
def test_an_object_is_encoded_as_labelled(profile, label, sent):
    given = {"profile": profile, "method": "POST", "body": {"a": "{{v}}"}, "context": {"v": "1&2"}}
    assert plan(content_type=label, **given).body == encode.EncodedBody(sent, label)
    assert plan(headers={"content-type": label}, **given).body == encode.EncodedBody(sent, label)


@pytest.mark.parametrize(
    ("given", "label"),
    [
        ({"body": {"a": 1}, "body_format": "json"}, FORM),
        ({"body": '{"a": 1}', "body_format": "json"}, FORM),
        ({"body": {"a": 1}, "body_format": "raw"}, "text/xml"),
        ({"body": {"a": 1}, "body_format": "form"}, "application/json"),
        ({"body": {"a": 1}, "body_format": "xml"}, FORM),
        ({"body": {"a": 1}}, "multipart/form-data"),
        ({"file": FILE, "body_format": "base64_json"}, FORM),
        ({"file": {**FILE, "name": "é"}, "body_format": "base64_json"}, f"application/json{LATIN}"),
        ({"body": '"é"'}, f"application/json{LATIN}"),
        ({"body": {"a": "é"}}, FORM + LATIN),
        ({"body": {"a": "é"}}, f"text/xml{LATIN}"),
        ({"body": "a={{v}}", "context": {"v": "é"}}, FORM + LATIN),
    ],
)
def test_a_label_that_contradicts_the_body(given, label):
    assert faults(method="POST", content_type=label, **given) == [("content_type", "conflict")]


@pytest.mark.parametrize(
    ("body", "label", "sent"),
    [
        ("é", f"text/plain{LATIN}", b"\xe9"),
        ("€", 'text/csv; Charset="windows-1252"', b"\x80"),
        ("a", "text/plain; charset=utf-16be", b"\0a"),
        ("a", "text/plain; charset=binary", b"a"),
        ("a=%E9", FORM + LATIN, b"a=%E9"),
        ({"a": "b"}, FORM + LATIN, b"a=b"),
        ("<?xml version='1.0' encoding='latin1'?><é/>", "text/xml", b"<\xe9/>"),
    ],
)
def test_text_is_sent_in_its_charset(body, label, sent):
    assert plan(method="POST", body=body, content_type=label).body.data.split(b"?>")[-1] == sent


@pytest.mark.parametrize("charset", ["ISO-8859-1", "us-ascii", "nonesuch"])
def test_text_that_its_charset_cannot_hold(charset):
    given = {"method": "POST", "body": "€", "content_type": f"text/plain; charset={charset}"}
    assert faults(**given) == [("body", "invalid_value")]


@pytest.mark.parametrize(
    ("page_url", "target"),
    [
        (None, "/a/../b"),
        ("?page=2", "/a/../b?page=2"),
        ("/tmp/../live.db", "/tmp/../live.db"),
        ("tmp/%2e%2e/live.db", "/a/../tmp/%2e%2e/live.db"),
        (f"{ORIGIN}/tmp/./x", "/tmp/./x"),
    ],
)
def test_dot_segments_stay(page_url, target):
    assert plan(f"{ORIGIN}/a/../b", page_url=page_url).url.target == target


@pytest.mark.parametrize(
    "given", [{"body": "hi \ud83d"}, {"body": ["\udc00" * 9000]}, {"context": {"a": "\ud83d"}}]
)
def test_half_a_surrogate_pair_is_named(given):
    [fault] = refusal(make_step(ORIGIN, method="POST", **given)).faults
    assert "half of a surrogate pair" in fault.message


def test_max_redirects_can_only_be_lowered():
    assert [plan(max_redirects=asked).max_redirects for asked in (None, 0, 5)] == [5, 0, 5]
    assert faults(max_redirects=6) == [("max_redirects", "over_limit")]
    assert plan(under=WEBHOOK, connection_id="hook").max_redirects == 0


def test_the_parameters_for_files_that_do_not_say():
    reading = plan(response_charset="GBK", csv_header=["a", "b"], csv_skip_lines=0).reading
    assert (reading.charset, reading.csv_header, reading.csv_skip_lines) == ("GBK", ("a", "b"), 0)
    assert plan(csv_header=False).reading.csv_header is False
    for name, value in [("response_charset", "x"), *(("csv_header", bad) for bad in ([], [""], ["a", "a"]))]:
        [(field, code)] = faults(**{name: value})
        assert (field.partition("[")[0], code) == (name, "invalid_value")


def test_base64_is_read_whole_across_slices():
    data = bytes(range(256)) * 5000
    text = b64encode(data).decode()
    given = {**UPLOAD, "profile": "relay"}
    assert plan(**given | {"file": {**FILE, "content_base64": f"\r\n{text}\n"}}).body.data == data
    padded_early = {**FILE, "content_base64": text[: 2**20 - 1] + "=" + text}
    assert faults(**given | {"file": padded_early}) == [("file.content_base64", "invalid_value")]


def test_a_files_label_does_not_depend_on_the_machine():
    mimetypes.add_type("a/b", ".only-here")
    uploads._known_types.cache_clear()
    assert uploads.FileUpload("a.only-here", b"").content_type == "application/octet-stream"


@pytest.mark.parametrize("label", ["text/csv", "text/tab-separated-values", "application/x-ndjson"])
def test_rows_are_not_sent_as_json_under_a_label_for_lines(label):
    assert faults(method="POST", body=[{"a": 1}], content_type=label) == [("content_type", "conflict")]
    assert plan(method="POST", body="1\n", content_type=label).body.data == b"1\n"


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"body": "a=1"}, "set body_format to raw, form or xml"),
        ({"body": "a=1", "content_type": "application/json"}, "change its Content-Type"),
        ({"body": {"a": "{{ a['b'] }}"}, "context": {"a": {"b": 1}}}, "such as order.items[0].id"),
    ],
)
def test_a_bodys_fault_names_the_next_move(given, advice):
    assert advice in refusal(make_step(ORIGIN, method="POST", **given)).faults[0].message


def test_an_operation_id_takes_no_template():
    given = {"method": "POST", "operation_id": "pay-{{ order }}", "context": {"order": 7}}
    assert faults(**given) == [("operation_id", "templated_name")]
