import html
import json
import re
import string
from base64 import b16encode, b64encode, encodebytes, urlsafe_b64encode
from binascii import hexlify
from html.entities import html5
from itertools import pairwise, product
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from stepguard.redaction.redactor import _WINDOW, REDACTED, Redactor

SECRET = 'sk/Live+9 &<x>"q\\%41é😀Z'


def json_units(char):
    return "".join(f"\\u{unit}" for unit in char.encode("utf-16-be").hex(" ", 2).split())


CHARACTER_ESCAPES = [
    str,
    quote_plus,
    html.escape,
    json_units,
    lambda char: json.dumps(char)[1:-1].replace("/", "\\/"),
    lambda char: "".join(f"%{byte:02x}" for byte in char.encode()),
    lambda char: f"&#{ord(char):03};",
    lambda char: f"&#x{ord(char):X};",
]
secrets = st.text(string.ascii_letters + string.digits + "%&\\/+ \"<'#;=é😀", min_size=8, max_size=20)
filler = st.text("(|)\n", min_size=1, max_size=4)


def escaped(text, escape):
    return "".join(map(escape, text))


@st.composite
def echoes(draw):
    secret = echo = draw(secrets)
    for _ in range(draw(st.integers(0, 2))):
        escapes = draw(st.lists(st.sampled_from(CHARACTER_ESCAPES), min_size=1, max_size=3))
        random = draw(st.randoms(use_true_random=True))
        echo = "".join(random.choice(escapes)(char) for char in echo)
    return secret, echo.encode()


def streamed(redactor, data, cuts):
    masker = redactor.stream()
    pieces = [masker.feed(data[start:end]) for start, end in pairwise([0, *sorted(cuts), len(data)])]
    return b"".join(pieces) + masker.finish(), masker.found


@pytest.mark.parametrize("secret", [SECRET, "OnlyLetters123"])
def test_every_pair_of_escapes_is_seen_through(secret):
    redactor = Redactor([secret])
    for inner, outer in product(CHARACTER_ESCAPES, repeat=2):
        echo = escaped(escaped(secret, inner), outer)
        assert redactor.redact_text(f"[{echo}]") == "[REDACTED]", echo
        assert len(echo.encode()) <= redactor.reach


@given(echoes(), filler, filler)
def test_any_mixture_is_removed_whole(case, before, after):
    secret, echo = case
    before, after = before.encode(), after.encode()
    assert Redactor([secret]).redact(before + echo + after) == before + b"REDACTED" + after


@given(echoes(), st.lists(st.integers(0, 300)))
def test_a_stream_is_masked_wherever_it_is_cut(case, cuts):
    secret, echo = case
    expected = b"(" + b"*" * len(echo) + b")"
    assert streamed(Redactor([secret]), b"(" + echo + b")", cuts) == (expected, True)


@given(echoes(), st.lists(st.sampled_from([b"%41", b"\\u0041 ", b"|" * 600, b"a" * 600]), max_size=6))
def test_echoes_are_found_among_false_keywords_near_and_far(case, noise):
    secret, echo = case
    data = b"|".join([echo, *noise, echo, *noise])
    assert Redactor([secret]).redact(data) == b"|".join([b"REDACTED", *noise] * 2)


@given(echoes(), st.integers(0, 60_000), st.sampled_from([b"", b"%41", b"&#x41;"]), st.booleans())
def test_an_echo_is_found_anywhere_in_a_large_body(case, place, false_keyword, is_base64):
    secret, echo = case
    echo = b64encode(secret.encode()) if is_base64 else echo
    before, after = b"|" * place, b"|" * (60_000 - place) + false_keyword
    assert Redactor([secret]).redact(before + echo + after) == before + b"REDACTED" + after


def test_only_the_surroundings_of_a_chance_keyword_are_searched(monkeypatch):
    redactor = Redactor(["sk_live_abcdef"])
    searched = []
    search = redactor._search
    monkeypatch.setattr(redactor, "_search", lambda data: searched.append(len(data)) or search(data))
    assert not redactor.contains(b"%41".center(100_000, b"|"))
    assert 0 < sum(searched) < 10_000


def test_one_place_of_one_escape_escaped_again_is_seen_through():
    redactor = Redactor(["abcdKefgh"])
    for inner, outer in product(CHARACTER_ESCAPES, repeat=2):
        once = inner("K")
        for place, char in enumerate(once):
            echo = f"abcd{once[:place]}{outer(char)}{once[place + 1 :]}efgh"
            assert redactor.redact_text(f"[{echo}]") == "[REDACTED]", echo


@pytest.mark.parametrize("escape", CHARACTER_ESCAPES)
@pytest.mark.parametrize("secret", ["!?!?-_-_", "пароль"])
def test_a_secret_with_no_ascii_letter_or_digit(secret, escape):
    assert Redactor([secret]).redact_text(f"[{escaped(secret, escape)}]") == "[REDACTED]"


@pytest.mark.parametrize("echo", [b"0123456789abcdef", b"01234567&#x000038;9abcdef"])
def test_a_keyword_may_lie_across_two_windows_of_the_search(echo):
    redactor = Redactor(["0123456789abcdef"])
    for before in range(_WINDOW - 60, _WINDOW + 1):
        assert redactor.redact(b"|" * before + echo + b"|" * 40) == b"|" * before + b"REDACTED" + b"|" * 40


def test_common_escapes_raise_no_suspicion():
    page = b'{"a": "it&#39;s &#8217; &amp; 50% \\"x\\" \\u00e9\\n", "b": "/?q=a%20b%2Fc%3D\\u0026d"}'
    assert not Redactor(["sk_live_abcdef"]).may_contain(page)


def test_a_stream_fed_byte_by_byte_to_its_very_end():
    echo = quote(json.dumps(SECRET)[1:-1]).encode()
    assert streamed(Redactor([SECRET]), echo, range(len(echo))) == (b"*" * len(echo), True)


@given(st.binary(max_size=60) | st.text("%\\&#u0123xsk/;", max_size=60).map(str.encode), st.integers(0, 60))
def test_clean_data_is_left_alone(data, cut):
    redactor = Redactor([SECRET])
    assert redactor.redact(data) is data
    assert streamed(redactor, data, [cut]) == (data, False)


@pytest.mark.parametrize("encode", [b64encode, urlsafe_b64encode])
@pytest.mark.parametrize("before", [b"", b"a", b"ab", b"Bearer "])
def test_base64_at_any_offset(encode, before):
    secret = "key???>>>~~~secret"
    echo = encode(before + secret.encode() + b"!").decode()
    for text in (echo, quote(echo, safe=""), echo.replace("/", "\\/")):
        rest = Redactor([secret]).redact_text(text).split("REDACTED")
        assert len(rest) == 2
        assert len("".join(rest)) <= len(before) * 4 // 3 + 12


def test_base64_of_the_secret_alone_goes_with_its_padding():
    assert Redactor(["ten-bytes!"]).redact(b"<%b>" % b64encode(b"ten-bytes!")) == b"<REDACTED>"


def test_overlapping_secrets_leave_nothing():
    redactor = Redactor(["abcdefgh12", "gh12345678", "abababab"])
    assert redactor.redact(b"(abcdefgh12345678) (ababababab)") == b"(REDACTED) (REDACTED)"
    assert streamed(redactor, b"(abcdefgh12345678)", [11, 12]) == (b"(" + b"*" * 16 + b")", True)


@pytest.mark.parametrize("secret", ["s3cr/t", "hunter2", "204812"])
def test_a_short_secret_is_found_as_a_whole_word(secret):
    redactor = Redactor([secret])
    for echo in (secret, quote(secret, safe=""), b64encode(secret.encode()).decode()):
        for text in ("{}", '"u:{}"', "is%20{}.", "\\n{}&amp;"):
            assert redactor.redact_text(text.format(echo)) == text.format("REDACTED")
            data = text.format(echo).encode()
            masked = text.format("*" * len(echo)).encode()
            assert streamed(redactor, data, range(len(data))) == (masked, True)


@pytest.mark.parametrize("text", [b"7204812", b"2048125", b"0.204812", b"id_204812", b"204812-a"])
def test_a_short_secret_inside_a_word_is_ordinary_text(text):
    redactor = Redactor(["204812"])
    assert redactor.redact(text) is text
    assert streamed(redactor, text, range(len(text))) == (text, False)


def test_five_bytes_are_too_few_to_search_for():
    assert Redactor(["admin", "x", ""]).redact(b'{"role": "admin", "x": 1}') == b'{"role": "admin", "x": 1}'


KEYS = ["key-5hT+9s/Lp20vB6", "P@ss w0rd/#9'é<", "wJalrXUtnFEMI/K7MDENG+bPxRfiCY=="]
ENCODERS = [
    str,
    quote,
    quote_plus,
    html.escape,
    lambda text: quote(text, safe=""),
    lambda text: quote(text, safe="!*'()"),
    lambda text: quote(quote(text, safe="")),
    lambda text: re.sub("%..", lambda match: match[0].lower(), quote_plus(text)),
    lambda text: json.dumps(text).replace("/", "\\/"),
    lambda text: json.dumps(text, ensure_ascii=False).replace("<", "\\u003c"),
]


@pytest.mark.parametrize("secret", KEYS)
@pytest.mark.parametrize("encode", [b64encode, urlsafe_b64encode, hexlify, b16encode])
def test_base64_or_hex_of_an_escaped_secret(secret, encode):
    redactor = Redactor([secret])
    for escape, before in product(ENCODERS, ("?k=", "?ke=", "?key=")):
        echo = encode(f"{before}{escape(secret)}&a".encode())
        for data in (echo, quote(echo, safe="").encode()):
            assert redactor.contains(data)
            assert len(redactor.redact(data)) <= len(REDACTED) + 22


@pytest.mark.parametrize("secret", KEYS)
@pytest.mark.parametrize("line_break", [b"\n", b"\r\n", b"\\n", b"\\r\\n", b"&#13;\n", b"%0A", b"\n    "])
def test_wrapped_base64_wherever_the_line_ends(secret, line_break):
    redactor = Redactor([secret])
    for before in range(60):
        data = encodebytes(bytes(before) + secret.encode() + bytes(60)).replace(b"\n", line_break)
        assert redactor.redact(data).count(REDACTED) == 1
        whole, found = streamed(redactor, data, [])
        assert found
        assert whole.count(b"*") >= len(secret)
        assert streamed(redactor, data, range(70, 90)) == (whole, True)


def test_every_named_reference_of_a_character():
    for name, text in html5.items():
        if name.endswith(";"):
            assert Redactor([f"left{text}right"]).redact_text(f"(left&{name}right)") == "(REDACTED)", name


@pytest.mark.parametrize(
    "echo", ["key-5hT 9s/Lp20vB6", "key-5hT%209s%2FLp20vB6", r"key-5hT\x2b9s\x2fLp20vB6"]
)
def test_a_plus_read_as_a_space_and_javascript_escapes(echo):
    assert Redactor([KEYS[0]]).redact_text(f"({echo})") == "(REDACTED)"


@pytest.mark.parametrize(
    ("secret", "value"),
    [
        ("/starts/with", "a/starts/with"),
        ("not-a-secret", "\not-a-secret"),
        ("e9abcdefgh", "éabcdefgh"),
        ("ends-with\\", 'ends-with"'),
        ("ends-with\\", "ends-with\\"),
        ("rootpass1", "DOMAIN\\rootpass1"),
    ],
)
def test_no_half_of_a_json_escape_is_left(secret, value):
    redactor = Redactor([secret])
    once = json.dumps(value).replace("/", "\\/").encode()
    assert "REDACTED" in json.loads(redactor.redact(once))
    assert "REDACTED" in json.loads(json.loads(redactor.redact(json.dumps(once.decode()).encode())))
    assert "*" in json.loads(streamed(redactor, once, range(len(once)))[0])


def test_the_end_of_an_echo_may_look_like_a_named_reference():
    assert Redactor(["P&ssw0rd1"]).redact(b"Password=P&ssw0rd1;Port=1") == b"Password=REDACTED;Port=1"


def test_the_text_before_an_echo_may_look_like_the_start_of_an_escape():
    assert Redactor(["41abc/defg"]).redact(b"100%41abc&#x2F;defg") == b"100REDACTED"


@pytest.mark.parametrize("text", [b"2048\n1234", b'"2048":"1234"', b"2048 1234", b"2048%2C1234", b": 481234"])
def test_other_text_between_the_characters_is_no_echo(text):
    assert not Redactor(["20481234"]).contains(b"%41 " + text)


def test_json_inside_json_passes_the_prefilter():
    inner = r'{"a": "\u003cb\u003e it\u0026#39;s \u00e9\n", "b": "/?to=%252Fa%253Fb%253D"}'
    assert not Redactor(KEYS).may_contain(json.dumps(inner).encode())


def test_a_header_read_as_latin_1():
    assert Redactor(["pässwörd1"]).redact_text("pässwörd1".encode().decode("latin-1")) == "REDACTED"


def test_only_a_possible_start_is_held_back():
    masker = Redactor(["sk_live_abcdef"]).stream()
    event = b'data: {"text": "100% sk_live \\u0041"}\n\n'
    assert masker.feed(event) == event
    assert masker.feed(b"then sk_li") == b"then "
    assert masker.feed(b"on") == b"sk_lion"
    assert masker.feed(b" sk%5") == b" "
    assert masker.finish() == b"sk%5"
    assert not masker.found


def test_a_long_jwt():
    token = "eyJhbGciOiJSUzI1NiJ9." + urlsafe_b64encode(bytes(range(256)) * 24).decode()
    other = token[:-30] + "x" * 30
    text = f"{other} {escaped(token, json_units)}"
    assert Redactor([token]).redact_text(text) == f"{other} REDACTED"


@pytest.mark.parametrize("unit", [b"\\", b"%25", b"&#0", b"&amp;", b"%73", b"sk%2FLive"])
def test_a_flood_of_near_misses_ends(unit):
    data = b"%41" + unit * (200_000 // len(unit))
    assert Redactor([SECRET]).redact(data) is data


@given(echoes(), st.sampled_from(["utf-16-le", "utf-16-be", "utf-32"]), st.lists(st.integers(0, 600)))
def test_a_stream_of_wide_characters_is_masked_wherever_it_is_cut(case, charset, cuts):
    secret, echo = case
    assume(echo.isascii())
    expected = f"({'*' * len(echo)})".encode(charset)
    assert streamed(Redactor([secret]), f"({echo.decode()})".encode(charset), cuts) == (expected, True)


def test_a_run_of_zeros_is_not_held_back():
    data = b"sk_li" + bytes(10_001)
    assert Redactor(["sk_live_abcdef"]).stream().feed(data) == data
