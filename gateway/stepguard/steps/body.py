"""Make the body that a step sends. Its label is the value of its Content-Type header."""

import re

from stepguard.bodies.charsets import UTF_8, choose_charset, encode_text, is_known_charset
from stepguard.bodies.encode import Body, BodyFormat, EncodedBody, encode_body
from stepguard.bodies.options import FORM, MediaType, parse_media_type
from stepguard.errors import InvalidStepError, invalid
from stepguard.json_values import encode, is_json
from stepguard.messages import CONTROL_CHARACTER, CONTROL_IN_VALUE, Headers
from stepguard.steps.attachment import Attachment, plan_attachment
from stepguard.steps.decode import exact_value
from stepguard.steps.draft import Draft
from stepguard.steps.templates import (
    MASK,
    Renderer,
    TemplateContext,
    mask_templates,
    render_form,
    render_json,
    render_json_string,
    render_query_value,
    render_text,
    render_xml,
)

_UPLOAD_FORMATS = ("file", "multipart", "base64_json")
_NO_BODY = (b"", b"null", b'""')
_MAX_LABEL = 1024
_TEXT_RENDERERS: dict[str, Renderer] = {"json": render_json, "form": render_form, "xml": render_xml}
# For the strings of an object, which the format escapes when it encodes them.
_STRING_RENDERERS: dict[str, Renderer] = {"form": render_query_value, "xml": render_text}
_ESCAPED_BRACE = re.compile(rb"\\u007[bB]")
_NON_ASCII_ESCAPE = re.compile(rb"%[89A-F]")


def request_body(draft: Draft, method: str, headers: Headers) -> Body | Attachment | None:
    """Encode `body`, or `file` and `fields`. Return None if the request has no body."""
    given = draft.parameters
    source = bytes(given.body or b"")
    may_have_body = method == "GET" and draft.profile.body_on_get == "send" and given.method is not None
    if method in ("GET", "HEAD") and not may_have_body:
        _drop_body(draft, method, source)
        return None
    label = draft.faults.attempt(_label, draft, headers) if headers or given.content_type else None
    named = given.body_format or ("file" if given.file and draft.profile.file_implies_format else None)
    if given.files and named is None:
        named = "multipart"
    if named in _UPLOAD_FORMATS:
        if source not in _NO_BODY:
            draft.faults.add("body", "conflict", f"The {named} format sends file and fields, not body.")
        return _upload(draft, named, label)
    if given.file or given.files or given.fields:
        formats = ", ".join(_UPLOAD_FORMATS)
        raise invalid("body_format", "conflict", f"To send file or fields, choose one of: {formats}.")
    return None if source in _NO_BODY else _within_limit(draft, _from_source(draft, source, named, label))


def _drop_body(draft: Draft, method: str, source: bytes) -> None:
    given = draft.parameters
    contents = {
        "body": source not in _NO_BODY,
        "file": given.file,
        "files": given.files,
        "fields": given.fields,
    }
    dropped = [name for name, content in contents.items() if content]
    if dropped and given.method is None:
        message = f"The default method is {method}, which sends no {dropped[0]}. Set method, such as POST."
        raise invalid("method", "required", message)
    draft.ignored += dropped


def _within_limit(draft: Draft, body: Body) -> Body:
    if len(body.data) > (limit := draft.profile.max_request_bytes):
        message = f"The request body exceeds the limit of {limit:,} bytes (the profile's max_request_bytes)."
        raise invalid("body", "too_large", message)
    return body


def _label(draft: Draft, headers: Headers) -> str | None:
    """Return `content_type`, else the first Content-Type header."""
    labels = [value for name, value in headers if name.lower() == "content-type"]
    if draft.parameters.content_type:
        label = draft.render(render_text, draft.parameters.content_type, "content_type").strip(" \t")
        if len(label) > _MAX_LABEL:
            message = f"content_type is longer than {_MAX_LABEL:,} characters."
            raise invalid("content_type", "too_long", message)
        if CONTROL_IN_VALUE.search(label):
            raise invalid("content_type", "invalid_value", CONTROL_CHARACTER)
        labels.insert(0, label)
    if len(set(labels)) > 1:
        draft.ignored.append("headers.Content-Type")
    return labels[0] if labels else None


def _label_conflict(draft: Draft, message: str) -> InvalidStepError:
    field = "content_type" if draft.parameters.content_type else "headers.Content-Type"
    return invalid(field, "conflict", message)


def _labelled_format(
    draft: Draft, media: MediaType, named: BodyFormat | None, is_text: bool
) -> BodyFormat | None:
    """Return the format that the label promises, if any. Refuse a body that would break the promise."""
    labelled: BodyFormat | None = (
        "json" if media.is_json else "xml" if media.is_xml else "form" if media.essence == FORM else None
    )
    sent = "json" if named == "raw" and not is_text else named
    if labelled and sent in _TEXT_RENDERERS and sent != labelled:
        message = f"The label says {labelled}, but body_format sends {sent}. Change or remove one of them."
        raise _label_conflict(draft, message)
    if media.essence.startswith("multipart/") and not is_text:
        message = "For multipart, remove the label, set body_format to multipart, and give fields or file."
        raise _label_conflict(draft, message)
    return labelled


def _from_source(draft: Draft, source: bytes, named: BodyFormat | None, label: str | None) -> Body:
    """Make the body from the JSON of the `body` parameter."""
    is_text = source.startswith(b'"')
    media = parse_media_type(label or "")
    labelled = _labelled_format(draft, media, named, is_text)
    is_json_lines = media.essence.endswith(("ndjson", "jsonl"))
    if (media.is_csv and not is_text) or (is_json_lines and source.startswith(b"[")):
        raise _label_conflict(draft, "This body would be sent as JSON, not as lines. Give it as text.")
    wanted = labelled or named or draft.profile.default_body_format
    is_templated = draft.context is not None and b"{{" in _ESCAPED_BRACE.sub(b"{", source)
    if is_templated:
        value = exact_value(source, "body")
        if not is_text:
            renderer = _STRING_RENDERERS.get(wanted, render_json_string)
        elif is_json_lines:
            renderer = render_json
        elif labelled or named or (wanted == "json" and not label):
            renderer = _TEXT_RENDERERS.get(wanted, render_text)
        else:
            renderer = _render_unlabelled
        source = encode(draft.render_strings(renderer, value, "body"))
    elif not is_text and wanted in ("form", "xml"):
        exact_value(source, "body")  # refuses a repeated key, which encoding would lose
    if wanted == "json_or_raw":
        wanted = "json" if not is_text or is_json(encode_body("raw", source).data) else "raw"
    body = encode_body(wanted, source)
    body.content_type = label or body.content_type
    media = parse_media_type(body.content_type)
    if is_text and media.is_json and not is_json(body.data):
        fix = "change its Content-Type" if label else "set body_format to raw, form or xml"
        raise invalid("body", "not_json", f"The body is not JSON. Correct it, or {fix}.")
    if media.charset is None and not media.is_xml:
        return body
    is_literal = is_text and not media.is_json and not (is_templated and media.essence == FORM)
    return EncodedBody(_in_charset(draft, body.data, media, is_literal), body.content_type)


def _render_unlabelled(text: str, context: TemplateContext) -> str:
    """Render text whose syntax neither label nor format gives: as JSON if it is shaped like JSON."""
    masked = mask_templates(text).lstrip().replace(MASK, "1")
    is_like_json = masked.startswith("{") or (masked.startswith(("[", '"')) and is_json(masked.encode()))
    return (render_json if is_like_json else render_text)(text, context)


def _in_charset(draft: Draft, data: bytes, media: MediaType, is_literal: bool) -> bytes:
    """Convert UTF-8 to the charset that the label or the XML declaration names.

    Only literal text is converted. JSON, and the forms and XML that the gateway writes, are always UTF-8.
    """
    charset = media.charset or choose_charset(data, None, is_xml=media.is_xml)
    if charset in (UTF_8, "utf8"):
        return data
    try:
        is_unaffected = data.isascii() and not is_known_charset(charset)
        converted = data if is_unaffected else encode_text(data.decode(), charset)
    except ValueError as error:
        raise invalid("body", "invalid_value", str(error)) from None
    if not is_literal and (converted != data or (media.essence == FORM and _NON_ASCII_ESCAPE.search(data))):
        raise _label_conflict(draft, "This body is sent in UTF-8. Make the charset utf-8, or remove it.")
    return converted


def _upload(draft: Draft, body_format: BodyFormat, label: str | None) -> Body | Attachment:
    """Make the body from files and fields, or an Attachment if a file is on the volume."""
    if body_format == "multipart" and label:
        raise _label_conflict(draft, "A multipart body's label holds its boundary. Leave it unset.")
    attachment = plan_attachment(draft, body_format, label)
    # With empty files in place of the volume's, for the faults that do not depend on their bytes.
    layout = attachment.lay_out(dict.fromkeys(attachment.paths, b""))
    body = EncodedBody(b"".join(layout.read()), layout.content_type)
    _within_limit(draft, body)
    if body_format == "base64_json":
        media = parse_media_type(body.content_type)
        _labelled_format(draft, media, "json", is_text=False)
        _in_charset(draft, body.data, media, is_literal=False)
    return attachment if attachment.paths else body
