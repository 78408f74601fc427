"""Files in a request: their type, and `multipart/form-data` (RFC 7578)."""

import hashlib
from functools import cache
from pathlib import PurePosixPath

from msgspec import Struct

_OFFICE = "application/vnd.openxmlformats-officedocument"
# Common types that Python's table lacks or spells differently from release to release.
_TYPES = {
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".gz": "application/gzip",
    ".md": "text/markdown",
    ".webp": "image/webp",
    ".xml": "application/xml",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}
_NAME_ESCAPES = str.maketrans({'"': "%22", "\r": "%0D", "\n": "%0A", "\0": "%00", "\\": "\\\\"})


class Upload(Struct):
    name: str
    data: bytes

    @property
    def content_type(self) -> str:
        return _known_types().get(PurePosixPath(self.name).suffix.lower(), "application/octet-stream")


@cache
def _known_types() -> dict[str, str]:
    import mimetypes

    # guess_type() and MimeTypes() would read the machine's own files, which differ from pod to pod.
    built_in: dict[str, str] = mimetypes._types_map_default  # type: ignore[attr-defined]
    return built_in | _TYPES


def write_multipart(
    upload: Upload | None, file_field: str, fields: list[tuple[str, str]]
) -> tuple[bytes, str]:
    """The body and its boundary. The file goes last, as stores such as S3 require."""
    parts = [(f"name={_quoted(name)}", value.encode()) for name, value in fields]
    if upload is not None:
        names = f"name={_quoted(file_field)}; filename={_quoted(upload.name)}"
        parts.append((f"{names}\r\nContent-Type: {upload.content_type}", upload.data))
    # No content can hold its own hash, and the same step always gives the same bytes.
    digest = hashlib.sha256()
    for head, content in parts:
        digest.update(head.encode())
        digest.update(content)
    boundary = digest.hexdigest()[:40]
    pieces = []
    for head, content in parts:
        pieces += [
            f"--{boundary}\r\nContent-Disposition: form-data; {head}\r\n\r\n".encode(),
            content,
            b"\r\n",
        ]
    return b"".join([*pieces, f"--{boundary}--\r\n".encode()]), boundary


def _quoted(name: str) -> str:
    """Raw UTF-8, escaped as browsers do. A backslash is doubled, or a final one would escape the quote."""
    return f'"{name.translate(_NAME_ESCAPES)}"'
