import pytest
from msgspec import UNSET, Raw, defstruct

from stepguard.errors import Delivery
from stepguard.json_values import encode, json_value
from stepguard.steps.result import LARGE_BYTES, Result, encode_in_parts

LARGE = Raw(b'[1.50, "%b"]' % (b"a" * LARGE_BYTES))
Output = defstruct("Output", ["headers", "body", "size", "text"], rename={"body": "the body"})


@pytest.mark.parametrize(
    ("output", "uncopied"),
    [
        (UNSET, 0),
        (Raw(b"[1]"), 0),
        (LARGE, 1),
        (Output({"\0": "\0"}, LARGE, UNSET, LARGE), 2),
    ],
)
def test_the_parts_join_up_to_the_result(output, uncopied):
    result = Result(True, "id", Delivery.UNKNOWN, 1, 1.5, output, mapped=Raw(b"{}"))
    parts = encode_in_parts(result)
    assert b"".join(parts) == encode(result)
    assert sum(isinstance(part, memoryview) for part in parts) == uncopied


@pytest.mark.parametrize("text", [b'"\0"', b'{"\0":1}', b"[\0]", b"1\0", b'"%b\0"' % (b"a" * 100)])
def test_a_providers_json_cannot_hold_the_byte_that_marks_a_gap(text):
    assert json_value(text) is None
