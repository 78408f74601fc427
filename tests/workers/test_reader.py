import base64
import gc
import json
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepguard.bodies.options import ParseOptions
from stepguard.errors import StepError
from stepguard.json_values import decode_exact, encode
from stepguard.redaction.redactor import Redactor
from stepguard.workers.parser import BodyParser, plain_json
from tests.support.bodies import FLOWRUNNER, LOOPFOUR, RELAY, STRICT, Unlimited, page_of, pdf_of

JSON, FORM, XML = "application/json", "application/x-www-form-urlencoded", "application/xml"
CSV, PDF, TEXT = "text/csv", "application/pdf", "text/plain"
BOM = b"\xef\xbb\xbf"
SECRET = "sk-live-0123456789abcdefghij"
LONG_TOKEN = "".join(f"t{number}" for number in range(300))
REDACTOR = Redactor([SECRET])


@pytest.fixture(scope="module")
def reader():
    reader = BodyParser()
    yield reader
    reader.close()


@pytest.fixture(scope="module")
def read(reader):
    """Reads a body, and gives the result as a caller would decode it."""

    async def read(
        body, content_type, rules=STRICT, *, redactor=REDACTOR, more=False, max_bytes=2**24, **options
    ):
        body = body.encode() if isinstance(body, str) else body
        reading = ParseOptions(rules=rules, max_bytes=max_bytes, **options)
        parsed = await reader.read(body, content_type, reading, redactor, Unlimited(), more=more)
        return json.loads(msgspec.json.encode(parsed), parse_float=str)

    return read


async def failure(reading):
    with pytest.raises(StepError) as caught:
        await reading
    return caught.value


@pytest.mark.parametrize(
    ("body", "content_type", "rules", "chosen", "value"),
    [
        ("[9007199254740993, 1e400, 1.10]", JSON, STRICT, "json", [9007199254740993, "1e400", "1.10"]),
        ("[1]", "APPLICATION/JSON; charset=UTF-8", STRICT, "json", [1]),
        ('{"a": "é"}', "application/problem+json", STRICT, "json", {"a": "é"}),
        (r'["cut \ud83d"]', JSON, LOOPFOUR, "json", ["cut \ud83d"]),
        (BOM + b'{"a": 1}\r\n', JSON, STRICT, "json", {"a": 1}),
        (BOM + b"a=1&b=%C3%A9+x&a=2&c\n", FORM, STRICT, "form", {"a": ["1", "2"], "b": "é x", "c": ""}),
        (BOM + b"<a><b>1</b></a>", "application/atom+xml", STRICT, "xml", {"a.b": "1"}),
        (BOM + b"a;b\r\n007;2\r\n", CSV, LOOPFOUR, "csv", [{"a": "007", "b": "2"}]),
        ("a,b\n1,2\n", CSV, STRICT, "text", "a,b\n1,2\n"),
        ("a=1", FORM, RELAY, "text", "a=1"),
        ("<a/>", XML, LOOPFOUR, "text", "<a/>"),
        ("{}", "", STRICT, "text", "{}"),
        ("é", "application/octet-stream", STRICT, "text", "é"),
        (" ", TEXT, STRICT, "text", " "),
        ("<html>502", JSON, STRICT, "text", "<html>502"),
        ("<html>502", XML, STRICT, "text", "<html>502"),
        ("<html>502", FORM, STRICT, "text", "<html>502"),
        ("a=%FF", FORM, STRICT, "text", "a=%FF"),
        pytest.param("[" * 50_000, JSON, STRICT, "text", "[" * 50_000, id="deep"),
        (b"", JSON, LOOPFOUR, "json", None),
        (b"\n", JSON, LOOPFOUR, "json", None),
        (BOM, JSON, STRICT, "json", None),
        (b"", "image/png", STRICT, "binary", None),
        (b"", "text/plain; charset=iso-8859-1", STRICT, "text", None),
        (b"\xff\0", "", RELAY, "binary", None),
        (b"\xff\0", "", LOOPFOUR, "binary", "/wA="),
        (b"abc", "image/png", LOOPFOUR, "binary", "YWJj"),
        (b"abc", "text/plain; charset=US-ASCII", STRICT, "text", "abc"),
        (b"\xa4", "text/plain; charset=ISO-8859-15", FLOWRUNNER, "text", "€"),
        (b'"\xc3\xa9"', f"{JSON}; charset=latin1", FLOWRUNNER, "json", "Ã©"),
        (b"a=%A4", f"{FORM}; charset=ISO-8859-15", FLOWRUNNER, "form", {"a": "€"}),
        ("a=%C3%A9".encode("utf-16"), FORM, FLOWRUNNER, "form", {"a": "é"}),
        ("日本".encode("sjis"), "text/plain; charset=Shift_JIS", FLOWRUNNER, "text", "日本"),
        ("a\tb\né\t2".encode("utf-16"), CSV, LOOPFOUR, "csv", [{"a": "é", "b": "2"}]),
        (b'<?xml version="1.0" encoding="windows-1252"?><a>\x80</a>', XML, FLOWRUNNER, "xml", {"a": "€"}),
        (b'<?xml version="1.0" encoding="utf-16"?><a>x</a>', XML, STRICT, "xml", {"a": "x"}),
    ],
)  # fmt: skip
async def test_auto(read, body, content_type, rules, chosen, value):
    result = await read(body, content_type, rules)
    assert (result["format"], result["value"], result["redacted"]) == (chosen, value, False)


@pytest.mark.parametrize(
    ("body", "content_type", "rules", "named"),
    [
        (b"abc", "image/png", STRICT, "(image/png, 3 bytes)"),
        (b"abc", "multipart/form-data; boundary=x", FLOWRUNNER, "(multipart/form-data, 3 bytes)"),
        (b"%PDF", PDF, STRICT, "(application/pdf, 4 bytes)"),
        (b'"\xff"', JSON, STRICT, "(application/json, 3 bytes)"),
        (b"a\0b", "", STRICT, "(no content type, 3 bytes)"),
        (b"a", "text/plain; charset=ISO-8859-15", STRICT, "charset iso-8859-15"),
        (b"\x81", "text/plain; charset=windows-1252", FLOWRUNNER, "charset windows-1252"),
        (b"a", "text/plain; charset=punycode", FLOWRUNNER, "charset punycode"),
        (b"a", "text/plain; charset=zlib", FLOWRUNNER, "charset zlib"),
    ],
)
async def test_what_is_not_text_is_refused(read, body, content_type, rules, named):
    error = await failure(read(body, content_type, rules))
    assert (error.code, named in error.message) == ("response_not_text", True)


@pytest.mark.parametrize(
    ("named", "body", "value"),
    [
        ("json", "[1]", [1]),
        ("form", "a=1", {"a": "1"}),
        ("xml", "<a>1</a>", {"a": "1"}),
        ("csv", "a\n1", [{"a": "1"}]),
        ("text", "[1]", "[1]"),
        ("binary", b"\xff", "/w=="),
        ("pdf", pdf_of(page_of(b"Hello")), "Hello"),
    ],
    ids=lambda value: str(value)[:9],
)
async def test_a_named_format_beats_the_label(read, named, body, value):
    result = await read(body, "image/png", format=named)
    assert (result["format"], result["value"], "text" in result, "content" in result) == (
        named,
        value,
        False,
        False,
    )


@pytest.mark.parametrize("named", ["json", "form", "xml", "csv", "pdf"])
async def test_a_named_format_must_hold(read, named):
    assert (await failure(read("<html>502", TEXT, format=named))).code == "response_not_parsed"


async def test_bad_json_can_fail(read):
    assert (await failure(read("{", JSON, LOOPFOUR))).message == "Response was not valid JSON."


async def test_text_and_content_are_kept_beside_the_value(read):
    assert (await read('{"a": 1}', JSON, LOOPFOUR))["text"] == '{"a": 1}'
    table = await read("a,b\n1,2", CSV, LOOPFOUR)
    assert (table["text"], table["columns"], table["row_count"]) == ("a,b\n1,2", ["a", "b"], 1)
    document = pdf_of(page_of(b"Caf\xe9", b"well-", b"known"), page_of(b"End"))
    pdf = await read(document, PDF, LOOPFOUR)
    assert (pdf["value"], pdf["page_count"]) == ("Café\nwell-\nknown\n\nEnd", 2)
    assert (pdf["text"], base64.b64decode(pdf["content"])) == (pdf["value"], document)
    binary = await read(b"\xff", "font/woff2", LOOPFOUR)
    assert (binary["content"], "text" in binary) == ("/w==", False)


async def test_an_encrypted_or_damaged_pdf_says_so(read):
    lock = b"/ID[(a)(a)]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O(%s)/U(%s)>>" % (b"o" * 32, b"u" * 32)
    assert "encrypted" in (await failure(read(pdf_of(page_of(b"x"), trailer=lock), PDF, LOOPFOUR))).message
    assert "damaged" in (await failure(read(pdf_of(page_of(b"x"))[:90], PDF, LOOPFOUR))).message


@pytest.mark.parametrize("count", [1, 20_000])
@pytest.mark.parametrize("content_type", [JSON, FORM, XML, CSV, TEXT])
async def test_a_worker_gives_what_the_loop_gives(read, content_type, count):
    cells = [f"é{number} {SECRET}" for number in range(count)]
    clean = [cell.replace(SECRET, "REDACTED") for cell in cells]
    one_or_many = clean if count > 1 else clean[0]
    body, value = {
        JSON: (json.dumps(cells), clean),
        FORM: ("&".join(f"a={cell}" for cell in cells), {"a": one_or_many}),
        XML: (f"<r><a>{'</a><a>'.join(cells)}</a></r>", {"r.a": one_or_many}),
        CSV: ("\n".join(["a", *cells]), [{"a": cell} for cell in clean]),
        TEXT: ("".join(cells), "".join(clean)),
    }[content_type]
    result = await read(body, content_type, LOOPFOUR if content_type == CSV else STRICT)
    assert (result["value"], result["redacted"]) == (value, True)


async def test_parsed_output_is_capped(read):
    body = "h" * 4000 + "\n" + "1\n" * 2000
    assert (await read(body, CSV, LOOPFOUR))["row_count"] == 2000
    error = await failure(read(body, CSV, LOOPFOUR, max_bytes=131072))
    assert (error.code, "1,572,864" in error.message) == ("response_too_large", True)


@pytest.mark.parametrize("options", [{}, {"output_mapping": {"id": "a.id"}, "success_when": "a.id == `7`"}])
def test_small_json_never_suspends(reader, options):
    reading = ParseOptions(rules=STRICT, max_bytes=1000, **options)
    with pytest.raises(StopIteration) as done:
        reader.read(b'{"a": {"id": 7}}', JSON, reading, REDACTOR, Unlimited()).send(None)
    assert bytes(done.value.value.value) == b'{"a": {"id": 7}}'


@pytest.mark.parametrize("rules", [STRICT, LOOPFOUR])
@pytest.mark.parametrize(
    ("body", "content_type", "is_plain"),
    [
        (b' {"a": 1e400, "b": "\xc3\xa9"}\n', JSON, True),
        (b"{}", "text/plain", False),
        (b"{}", f"{JSON}; charset=utf-16", False),
        (b'"\xff"', JSON, False),
        (b"\xef\xbb\xbf{}", JSON, False),
        (b"", JSON, False),
        (b'"%b"' % SECRET.encode(), JSON, False),
    ],
)
async def test_the_quick_way_agrees_or_declines(reader, rules, body, content_type, is_plain):
    arguments = body, content_type, ParseOptions(rules=rules, max_bytes=1000), REDACTOR
    quick = plain_json(*arguments)
    assert (quick is not None) is is_plain
    if is_plain:
        assert decode_exact(encode(quick)) == decode_exact(encode(await reader.read(*arguments, Unlimited())))


async def test_mapping_sees_the_parsed_body(read):
    result = await read(
        "n\n1\n2", CSV, LOOPFOUR, output_mapping={"all": "[*].n"}, success_when="length(@) > `5`"
    )
    assert (result["mapped"], result["succeeded"]) == ({"all": ["1", "2"]}, False)
    assert (await read("<a><b>1</b></a>", XML, output_mapping={"b": '"a.b"'}))["mapped"] == {"b": "1"}


@pytest.mark.parametrize("content_type", [TEXT, "", "text/html", FORM, XML])
async def test_expressions_read_mislabelled_json(read, content_type):
    options = {"output_mapping": {"id": "id"}, "success_when": "error == null"}
    result = await read('{"id":7,"error":"quota"}', content_type, **options)
    assert (result["format"], result["mapped"], result["succeeded"]) == ("json", {"id": 7}, False)


@pytest.mark.parametrize("rules", [STRICT, RELAY, LOOPFOUR])
@pytest.mark.parametrize("options", [{"success_when": "error == null"}, {"output_mapping": {"id": "id"}}])
@pytest.mark.parametrize(
    ("body", "content_type", "named"),
    [
        ("<html>502", "text/html", "auto"),
        ("<html>502", JSON, "auto"),
        ("<html>502", XML, "auto"),
        ("Service Unavailable", FORM, "auto"),
        ('{"error": "cut', JSON, "auto"),
        ("", JSON, "auto"),
        ("\n", JSON, "auto"),
        ("<html>502", TEXT, "text"),
        ("{}", JSON, "binary"),
        (pdf_of(page_of(b"x")), PDF, "pdf"),
    ],
    ids=range(10),
)
async def test_expressions_never_run_over_a_body_that_was_not_parsed(
    read, rules, options, body, content_type, named
):
    error = await failure(read(body, content_type, rules, format=named, **options))
    assert error.code == "response_not_parsed"


@pytest.mark.parametrize("rules", [RELAY, LOOPFOUR])
async def test_expressions_never_run_over_bytes(read, rules):
    error = await failure(read(b"\xff", "image/png", rules, success_when="error == null"))
    assert error.code == "response_not_parsed"


async def test_a_step_that_asks_for_text_can_test_the_text(read):
    assert (await read("All OK", TEXT, format="text", success_when="contains(@, 'OK')"))["succeeded"]
    pdf = await read(pdf_of(page_of(b"Paid")), PDF, LOOPFOUR, output_mapping={"all": "@"})
    assert pdf["mapped"] == {"all": "Paid"}
    result = await read('{"a": 1}', TEXT, format="text", output_mapping={"a": "a"})
    assert (result["value"], result["mapped"]) == ('{"a": 1}', {"a": 1})


@pytest.mark.parametrize("rules", [STRICT, RELAY, LOOPFOUR])
@pytest.mark.parametrize("content_type", [CSV, TEXT, JSON, f"{XML}; charset=utf-8"])
async def test_text_in_an_unnamed_charset_needs_response_charset(read, rules, content_type):
    assert "response_charset" in (await failure(read(b'"\x80"', content_type, rules))).message
    assert "€" in str(
        (await read(b'"\x80"\n' * 2, content_type, rules, charset="cp1252", format="text"))["value"]
    )


@pytest.mark.parametrize(
    ("body", "content_type", "secret"),
    [
        ('{"invoice": 7204812345}', JSON, "20481234"),
        pytest.param(f"[{'1,' * 200_000}7204812345]", JSON, "20481234", id="large"),
        ('["2048","1234"]', JSON, '2048","1234'),
        ('{"20481234": 1, "REDACTED": 2}', JSON, "20481234"),
        ("<r>&#000000065;</r>", XML, "00000006"),
        ("<r><a>20</a><a>48</a></r>", XML, "20</a><a>48"),
        ("<r><k20481234>1</k20481234><kREDACTED>2</kREDACTED></r>", XML, "20481234"),
        ("a=2048&b=1234", FORM, "2048&b=1234"),
        ("a,b,c\n2048,1234,5\n", CSV, "2048,1234"),
    ],
)
async def test_redaction_never_changes_the_structure(read, body, content_type, secret):
    rules = LOOPFOUR if content_type == CSV else STRICT
    error = await failure(read(body, content_type, rules, redactor=Redactor([secret])))
    assert error.code == "secret_in_response"


@pytest.mark.parametrize(
    ("body", "content_type", "value"),
    [
        (r'{"a,b\"c{d}e": ["x a,b\"c{d}e", ""]}', JSON, {"REDACTED": ["x REDACTED", ""]}),
        ('<html>a,b"c{d}e', JSON, "<html>REDACTED"),
        ('<r>a,b"c{d}e</r>', XML, {"r": "REDACTED"}),
    ],
)
async def test_an_echo_inside_a_string_is_no_change_of_structure(read, body, content_type, value):
    assert (await read(body, content_type, redactor=Redactor(['a,b"c{d}e'])))["value"] == value


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        ("h" * 500 + "\n" + "é\n" * 9000, CSV),
        (f"a,b\nx,{SECRET}", CSV),
        ("é\n" * 300_000, TEXT),
        (b"\xff" * 300_000, "image/png"),
    ],
    ids=range(4),
)
async def test_output_stays_reserved_and_other_copies_do_not(reader, body, content_type):
    body = body.encode() if isinstance(body, str) else body
    resources = Unlimited()
    options = ParseOptions(rules=LOOPFOUR, max_bytes=2**24)
    parsed = await reader.read(body, content_type, options, REDACTOR, resources)
    assert len(parsed.value) - 2 <= resources.reserved <= parsed.size


async def test_a_small_job_reserves_little_and_a_failed_one_nothing(reader):
    resources = Unlimited()
    options = ParseOptions(rules=LOOPFOUR, max_bytes=2**24)
    await failure(reader.read("é,b\n".encode() * 9000 + b'"', CSV, options, None, resources))
    assert (resources.reserved, 2**20 < resources.peak < 2**21) == (0, True)


HIDDEN_ECHOES = [
    (f"<a>{SECRET[:9]}<![CDATA[{SECRET[9:]}]]></a>", "xml"),
    (f"a=%73{SECRET[1:]}", "form"),
]


@pytest.mark.parametrize(("body", "named"), [*HIDDEN_ECHOES, (f'{{"a": "{SECRET}"}}', "json")])
async def test_an_expression_never_sees_a_secret(read, body, named):
    result = await read(body, "", format=named, output_mapping={"disguised": "reverse(a)"})
    assert (result["value"], result["mapped"]) == ({"a": "REDACTED"}, {"disguised": "DETCADER"})
    assert result["redacted"]


async def test_an_expression_cannot_assemble_a_secret(read):
    result = await read(json.dumps([SECRET[:9], SECRET[9:]]), JSON, output_mapping={"s": "join('', @)"})
    assert (result["mapped"], result["redacted"]) == ({"s": "REDACTED"}, True)


async def test_a_charset_cannot_hide_a_secret(read):
    result = await read(SECRET.encode("utf-16"), TEXT, FLOWRUNNER)
    assert result["value"] == "REDACTED"
    mislabelled = await read(SECRET, "text/plain; charset=utf-16le", FLOWRUNNER)
    assert mislabelled["value"].encode("utf-16le") == b"REDACTED"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"\xff" + SECRET.encode(), "binary"),
        (pdf_of(page_of(b"x")) + SECRET.encode(), "pdf"),
        (pdf_of(page_of(SECRET.encode())), "pdf"),
        (pdf_of(page_of(SECRET[:11].encode(), SECRET[11:].encode())), "pdf"),
        HIDDEN_ECHOES[0],
    ],
    ids=["bytes", "pdf bytes", "pdf text", "wrapped pdf text", "xml text"],
)
async def test_an_echo_that_cannot_be_edited_fails_the_step(read, body, named):
    assert (await failure(read(body, "", LOOPFOUR, format=named))).code == "secret_in_response"


async def test_what_is_kept_is_whole_characters(read):
    whole = await read("[1, 2]", JSON, RELAY, keep_bytes=6)
    assert (whole["value"], whole["truncated"]) == ([1, 2], False)
    longer = await read("[1, 22]", JSON, RELAY, keep_bytes=6, output_mapping={"last": "[-1]"})
    assert (longer["value"], longer["truncated"], longer["mapped"]) == ("[1, 22", True, {"last": 22})
    start = await read(("€" * 100).encode()[:200], TEXT, RELAY, keep_bytes=100, more=True, redactor=None)
    assert (start["format"], start["value"], start["truncated"]) == ("text", "€" * 33, True)


@pytest.mark.parametrize("options", [{"success_when": "ok"}, {"format": "csv"}, {"format": "binary"}])
async def test_part_of_a_body_is_never_passed_off_as_all(read, options):
    error = await failure(read("a" * 200, JSON, RELAY, keep_bytes=100, more=True, **options))
    assert (error.code, "100 bytes" in error.message) == ("response_too_large", True)


@given(
    st.lists(st.sampled_from([SECRET, SECRET, "é", "." * 7]), min_size=1, max_size=40), st.integers(1, 300)
)
async def test_no_part_of_a_secret_shows_at_the_cut(read, pieces, keep):
    body = "".join(pieces).encode()
    size = keep + REDACTOR.reach + 8
    result = await read(body[:size], TEXT, RELAY, keep_bytes=keep, more=len(body) > size)
    clean = "".join(pieces).replace(SECRET, "REDACTED")
    assert clean.startswith(result["value"])
    assert len(result["value"].encode()) <= keep
    assert result["truncated"] == (result["value"] != clean)


@pytest.mark.parametrize(
    ("body", "content_type", "expected"),
    [
        (f"é {SECRET}".encode(), JSON, "é REDACT"),
        (SECRET.encode() * 100_000, TEXT, "REDACTED"),
        (b"\xa4", "text/html; charset=iso-8859-15", "€"),
        (b"\xff", TEXT, ""),
        (b"abc", "image/png", ""),
        (b"", "", ""),
    ],
    ids=range(6),
)
async def test_preview(reader, body, content_type, expected):
    assert (
        await reader.preview(
            body, content_type, ParseOptions(rules=LOOPFOUR, max_bytes=2**24), REDACTOR, Unlimited(), 8
        )
        == expected
    )


async def test_a_refusal_does_not_name_a_secret_echoed_in_the_label(read):
    error = await failure(read(b"a", "text/plain; charset=Token-ABCDEF", redactor=Redactor(["Token-ABCDEF"])))
    assert "charset redacted" in error.message


@pytest.mark.parametrize(
    ("secret", "echo"),
    [(SECRET, "".join(f"\\u{ord(character):04x}" for character in SECRET)), (LONG_TOKEN, LONG_TOKEN)],
    ids=["escaped key", "long token"],
)
async def test_with_the_gateways_own_redactor(read, reader, secret, echo):
    redactor = Redactor([secret])
    rows = [f'"{"." * 9000}{echo}"'] * 40
    result = await read(f"[{','.join(rows)}]", JSON, redactor=redactor)
    assert result["value"] == ["." * 9000 + "REDACTED"] * 40
    reading = ParseOptions(rules=RELAY, max_bytes=2**24, keep_bytes=65536)
    assert await reader.preview(b"." * 66_000, TEXT, reading, redactor, Unlimited(), 65536) == "." * 65536


async def test_a_body_that_stays_text_is_freed_without_the_collector(read, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    body = b"<html>" * 1000
    references = sys.getrefcount(body)
    assert (await read(body, JSON))["format"] == "text"
    assert sys.getrefcount(body) == references
