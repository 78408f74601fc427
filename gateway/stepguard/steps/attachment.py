"""Check a step's `file`, `files` and `fields`. Files on the volume are only named here, and not read."""

from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePosixPath

from msgspec import Struct
from msgspec.structs import replace

from stepguard.bodies.encode import BodyFormat
from stepguard.bodies.uploads import FileUpload, Layout, Piece, lay_out
from stepguard.errors import invalid
from stepguard.messages import CONTROL_CHARACTER, CONTROL_IN_VALUE
from stepguard.steps.draft import Draft
from stepguard.steps.schema import File
from stepguard.steps.templates import TEMPLATED_NAME, has_template, render_file_path, render_text

_BASE64_SLICE = 2**20


class AttachedFile(Struct, frozen=True):
    """One file of a step. With a `path`, its upload has no data yet."""

    parameter: str  # `file`, or such as `files[0]`
    upload: FileUpload
    path: str | None


class Attachment(Struct, frozen=True, kw_only=True):
    """An upload without the bytes of the volume's files. Those are read when the step runs."""

    format: BodyFormat
    files: list[AttachedFile]
    fields: list[tuple[str, str]]
    label: str | None
    max_bytes: int  # for each file

    @property
    def paths(self) -> dict[str, str]:
        """The paths on the volume, by the parameter that gave each."""
        return {f"{file.parameter}.path": file.path for file in self.files if file.path is not None}

    def lay_out(self, contents: Mapping[str, Piece]) -> Layout:
        """Lay out the body. `contents` has the keys of `paths`."""
        uploads = [
            file.upload
            if file.path is None
            else replace(file.upload, data=contents[f"{file.parameter}.path"])
            for file in self.files
        ]
        layout = lay_out(self.format, uploads, self.fields)
        return Layout(layout.pieces, self.label or layout.content_type)


def plan_attachment(draft: Draft, body_format: BodyFormat, label: str | None) -> Attachment:
    """Check and render the files and fields. Raises InvalidStepError."""
    given = draft.parameters
    if given.files and (given.file or body_format != "multipart"):
        raise invalid("files", "conflict", "To send files, set body_format to multipart, and give no file.")
    _check_field_name(draft, given.file_field, "file_field")
    if given.file_field is not None and body_format != "multipart":
        draft.ignored.append("file_field")
    limit = draft.profile.max_request_bytes
    if not any(file and file.path is not None for file in (given.file, *(given.files or ()))):
        draft.check_limit("max_file_bytes", given.max_file_bytes, limit)  # on the volume, files.max_bytes
    max_bytes = given.max_file_bytes or min(draft.profile.max_file_bytes or limit, limit)
    fields = draft.render_pairs(render_text, draft.pairs(given.fields, "fields"), "fields")
    default_field = given.file_field or "file"
    max_inline = min(max_bytes, limit)
    files = [_attached(draft, given.file, "file", default_field, None, max_inline)] if given.file else []
    for index, part in enumerate(given.files or ()):
        parameter = f"files[{index}]"
        _check_field_name(draft, part.field, f"{parameter}.field")
        part_label = _part_label(draft, part.content_type, f"{parameter}.content_type")
        files.append(_attached(draft, part, parameter, part.field or default_field, part_label, max_inline))
    return Attachment(format=body_format, files=files, fields=fields, label=label, max_bytes=max_bytes)


def _check_field_name(draft: Draft, name: str | None, parameter: str) -> None:
    if draft.context is not None and has_template(name or ""):
        draft.faults.add(parameter, "templated_name", TEMPLATED_NAME)


def _part_label(draft: Draft, written: str | None, parameter: str) -> str:
    label = draft.render(render_text, written or "", parameter).strip(" \t")
    if CONTROL_IN_VALUE.search(label):
        raise invalid(parameter, "invalid_value", CONTROL_CHARACTER)
    return label


def _attached(
    draft: Draft, file: File, parameter: str, field: str, label: str | None, max_bytes: int
) -> AttachedFile:
    is_inline = file.content_base64 is not None
    if is_inline == (file.path is not None) or (is_inline and not file.name):
        raise invalid(parameter, "invalid_value", "Give name and content_base64, or path.")
    path = None if file.path is None else draft.render(render_file_path, file.path, f"{parameter}.path")
    name = draft.render(render_text, file.name or "", f"{parameter}.name") or PurePosixPath(path or "").name
    data = (
        _inline_file(draft, file.content_base64, f"{parameter}.content_base64")
        if file.content_base64
        else b""
    )
    if len(data) > max_bytes:
        settings = "max_file_bytes, up to the profile's max_request_bytes"
        raise invalid(
            parameter, "too_large", f"The file exceeds the limit of {max_bytes:,} bytes ({settings})."
        )
    return AttachedFile(parameter, FileUpload(name, data, field, label), path)


def _inline_file(draft: Draft, content: str, parameter: str) -> bytes:
    if draft.is_unrendered(content):
        return b""
    text = draft.render(render_text, content, parameter).encode()
    text = text.translate(None, b" \t\r\n")  # the `base64` command wraps its lines
    starts = range(0, len(text), _BASE64_SLICE)  # slices let other threads run
    with suppress(ValueError):
        if b"=" not in text[:-2]:
            return b"".join(b64decode(text[at : at + _BASE64_SLICE], validate=True) for at in starts)
    raise invalid(parameter, "invalid_value", "Expected standard, padded base64.")
