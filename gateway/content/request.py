"""A step's `body` or `file` as the bytes to send."""

from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from gateway.content.form import write_form
from gateway.content.json import is_json
from gateway.content.limits import MAX_DEPTH, expansion_limit
from gateway.content.media import FORM
from gateway.content.upload import Upload, write_multipart
from gateway.content.xml import write_xml
from gateway.model.errors import invalid
from gateway.model.values import decode_exact, encode

__all__ = ["Body", "BodyFormat", "Upload", "encode_body", "encode_upload", "is_json"]

BodyFormat = Literal["json", "form", "raw", "xml", "file", "multipart", "base64_json"]

_LABELS = {"json": "application/json", "form": FORM, "raw": "text/plain", "xml": "application/xml"}
_decode_text = msgspec.json.Decoder(str).decode


class Body(Struct):
    data: bytes
    content_type: str
    """The format's own label."""


def encode_body(body_format: BodyFormat, source: bytes) -> Body:
    """For `json`, `form`, `raw` and `xml`, from JSON. Text is sent as given; anything else is encoded."""
    label = _LABELS[body_format]
    try:
        if source.startswith(b'"'):
            return Body(_decode_text(source).encode(), label)
        if body_format in ("json", "raw"):
            return Body(source, label)
        if not source.startswith(b"{"):
            raise invalid("body", "invalid_type", f"A body in the {body_format} format is text or an object.")
        write = write_form if body_format == "form" else write_xml
        return Body(_join(write(decode_exact(source)), expansion_limit(len(source))), label)
    except RecursionError:
        raise invalid("body", "too_deep", f"The body is nested deeper than {MAX_DEPTH} levels.") from None
    except msgspec.DecodeError:
        message = "The body has half of a surrogate pair, or an integer of more than 4,300 digits."
        raise invalid("body", "invalid_value", message) from None
    except ValueError as error:
        raise invalid("body", "invalid_value", str(error)) from None


def _join(pieces: Iterator[str], limit: int) -> bytes:
    data = bytearray()
    for piece in pieces:
        data += piece.encode()
        if len(data) > limit:
            raise invalid("body", "too_large", f"Encoded, the body grows past its limit of {limit:,} bytes.")
    return bytes(data)


def encode_upload(
    body_format: BodyFormat, upload: Upload | None, file_field: str, fields: list[tuple[str, str]]
) -> Body:
    """For `file`, `multipart` and `base64_json`."""
    if body_format == "multipart":
        if upload is None and not fields:
            raise invalid("file", "required", "The multipart format needs file, fields or both.")
        data, boundary = write_multipart(upload, file_field, fields)
        return Body(data, f"multipart/form-data; boundary={boundary}")
    if upload is None:
        raise invalid("file", "required", f"The {body_format} format needs a file.")
    if body_format == "base64_json":
        return Body(_wrap_in_json(upload, fields), _LABELS["json"])
    if fields:
        raise invalid(
            "fields", "conflict", "The file format sends the file alone. Use multipart to add fields."
        )
    return Body(upload.data, upload.content_type)


def _wrap_in_json(upload: Upload, fields: list[tuple[str, str]]) -> bytes:
    members = [
        *fields,
        ("name", upload.name),
        ("content_type", upload.content_type),
        ("content_base64", upload.data),
    ]
    if len(wrapper := dict(members)) < len(members):
        message = "In base64_json a field cannot repeat, or be called name, content_type or content_base64."
        raise invalid("fields", "conflict", message)
    return encode(wrapper)  # msgspec writes bytes as base64
