"""Encode a step's `body` as the bytes to send."""

import hashlib
from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from stepguard.bodies.form import write_form
from stepguard.bodies.options import FORM
from stepguard.bodies.output import MAX_DEPTH, expansion_limit
from stepguard.bodies.xml import write_xml
from stepguard.errors import invalid
from stepguard.json_values import decode_exact
from stepguard.messages import Content

BodyFormat = Literal["json", "form", "raw", "xml", "file", "multipart", "base64_json"]

_LABELS = {"json": "application/json", "form": FORM, "raw": "text/plain", "xml": "application/xml"}
_AS_TEXT = "Encode it yourself, and give it as text."
_decode_text = msgspec.json.Decoder(str).decode


class Body(Struct):
    """A request's body and its label. Only a large upload from the volume is not in memory."""

    data: Content
    content_type: str

    def sha256(self) -> str:
        """Hash the body, and give the hash in hex."""
        return hashlib.sha256(self.data).hexdigest() if isinstance(self.data, bytes) else self.data.sha256


class EncodedBody(Body):
    """A body that is in memory."""

    data: bytes


def encode_body(body_format: BodyFormat, source: bytes) -> EncodedBody:
    """Encode the JSON `source` as `json`, `form`, `raw` or `xml`. A string is sent as its text."""
    label = _LABELS[body_format]
    try:
        if source.startswith(b'"'):
            return EncodedBody(_decode_text(source).encode(), label)
        if body_format in ("json", "raw"):
            return EncodedBody(source, label)
        if not source.startswith(b"{"):
            raise invalid("body", "invalid_type", f"A body in the {body_format} format is text or an object.")
        write = write_form if body_format == "form" else write_xml
        return EncodedBody(_join(write(decode_exact(source)), expansion_limit(len(source))), label)
    except RecursionError:
        message = f"The body is nested deeper than {MAX_DEPTH} levels. {_AS_TEXT}"
        raise invalid("body", "too_deep", message) from None
    except msgspec.DecodeError:
        message = "The body has half of a surrogate pair, or an integer of over 4,300 digits. Remove it."
        raise invalid("body", "invalid_value", message) from None
    except ValueError as error:
        raise invalid("body", "invalid_value", str(error)) from None


def _join(pieces: Iterator[str], limit: int) -> bytes:
    data = bytearray()
    for piece in pieces:
        data += piece.encode()
        if len(data) > limit:
            raise invalid("body", "too_large", f"Encoded, the body exceeds {limit:,} bytes. {_AS_TEXT}")
    return bytes(data)
