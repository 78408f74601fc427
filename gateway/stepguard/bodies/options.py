"""What decides how a response body is parsed: its media type, the profile's rules and the step's options."""

import re
from functools import lru_cache
from typing import Any, Literal

from msgspec import UNSET, Raw, Struct, UnsetType

ResponseFormat = Literal["auto", "json", "form", "xml", "csv", "text", "pdf", "binary"]

FORM = "application/x-www-form-urlencoded"
PDF = "application/pdf"

# RFC 6838, section 4.2. Messages name the type and the charset, so both are held to short, plain names.
_ESSENCE = re.compile(r"\s*([\w!#$&^.+-]{1,127}/[\w!#$&^.+-]{1,127})\s*(?:[;,]|$)", re.ASCII)
_PARAMETER = re.compile(r';\s*([^;=\s]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^;,\s]*))')
_CHARSET = re.compile(r"[\w.:+-]{1,40}", re.ASCII)
# Not JSON Lines or JSON sequences, which hold several documents.
_JSON_TYPE = re.compile(r"(application|text)/(x-)?(amzn?-)?json(-rpc|-patch|-[\d.]+)?|.*\+json")
_CSV_TYPE = re.compile(r"(application|text)/(x-)?([ct]sv|(comma|tab)-separated-values)")
_MAX_HEADER = 1024
_MAX_CHARACTER_BYTES = 8


class MediaType(Struct, frozen=True, gc=False):
    """What a `Content-Type` header says (RFC 9110, section 8.3)."""

    essence: str
    """`type/subtype` in lower case; empty if the header is absent or malformed."""
    charset: str | None
    is_json: bool
    is_xml: bool
    is_binary: bool
    is_csv: bool

    @property
    def is_text(self) -> bool:
        """Whether the type promises text."""
        return self.is_json or self.is_xml or self.is_csv or self.essence.startswith(("text/", FORM))


@lru_cache(maxsize=256)
def parse_media_type(header: str) -> MediaType:
    header = header[:_MAX_HEADER].lower()
    essence = found[1] if (found := _ESSENCE.match(header)) else ""
    is_json = bool(_JSON_TYPE.fullmatch(essence))
    is_xml = essence in ("application/xml", "text/xml") or essence.endswith("+xml")
    is_file = essence == PDF or essence.startswith(("image/", "audio/", "video/", "font/", "multipart/"))
    is_binary = is_file and not (is_json or is_xml)
    return MediaType(
        essence, _charset(header), is_json, is_xml, is_binary, bool(_CSV_TYPE.fullmatch(essence))
    )


def _charset(header: str) -> str | None:
    for name, quoted, bare in _PARAMETER.findall(header):
        if name == "charset" and (label := (quoted or bare).strip("' ")):
            return label if _CHARSET.fullmatch(label) else "unknown"
    return None


class ParsingRules(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a profile makes of a response whose format the step does not name."""

    bad_json: Literal["text", "fail"]
    form_and_xml: Literal["parsed", "text"]
    csv: Literal["text", "rows"]
    not_text: Literal["refuse", "null", "bytes"]
    charsets: Literal["utf-8", "declared"]
    keep_text: bool = False
    """Give `text` and `content` beside the value."""


class ParseOptions(Struct, frozen=True, kw_only=True):
    """How one step wants its response parsed."""

    rules: ParsingRules
    max_bytes: int
    """The body's limit. Parsed output may be `expansion_limit` of it."""
    keep_bytes: int | None = None
    format: ResponseFormat = "auto"
    charset: str | None = None
    """The step's `response_charset`."""
    csv_delimiter: str | None = None
    csv_header: bool | tuple[str, ...] | None = None
    """Whether the first row names the columns, or the names for a file that has no such row."""
    csv_skip_lines: int | None = None
    xml_lists: tuple[str, ...] = ()
    output_mapping: dict[str, str] | None = None
    success_when: str | None = None

    @property
    def expressions(self) -> list[str]:
        """List the expressions of `output_mapping` and `success_when`."""
        return [*(self.output_mapping or {}).values(), *filter(None, [self.success_when])]

    def choose_format(self, media: MediaType) -> ResponseFormat:
        """Give the format that the step names, or else the one that the profile has for the media type."""
        if self.format != "auto":
            return self.format
        if media.is_json:
            return "json"
        if media.is_binary:
            return "pdf" if media.essence == PDF else "binary"
        if self.rules.form_and_xml == "parsed" and (media.is_xml or media.essence == FORM):
            return "xml" if media.is_xml else "form"
        return "csv" if self.rules.csv == "rows" and media.is_csv else "text"

    def falls_back_to_text(self, chosen: ResponseFormat) -> bool:
        """Whether a body that does not parse may stay text. A format that the step names must hold."""
        is_lenient = chosen in ("form", "xml") or (chosen == "json" and self.rules.bad_json == "text")
        return is_lenient and self.format == "auto"

    def bytes_needed(self, reach: int) -> int | None:
        """Give how much of the body's start is needed to read it, or None for all of it."""
        if self.keep_bytes is None or self.format not in ("auto", "text"):
            return None
        if self.output_mapping is not None or self.success_when is not None:
            return None
        # Enough more to see all of a secret or a character that straddles the cut.
        return self.keep_bytes + reach + _MAX_CHARACTER_BYTES


class ParsedBody(Struct, gc=False):
    """A parsed response body. Whatever can be large is `msgspec.Raw` JSON, to be copied into a result."""

    format: str
    value: Any = None
    text: Any = UNSET
    columns: Any = UNSET
    row_count: int | UnsetType = UNSET
    page_count: int | UnsetType = UNSET
    content: Any = UNSET
    mapped: Any = UNSET
    succeeded: bool = True
    redacted: bool = False
    truncated: bool = False

    @property
    def size(self) -> int:
        """Count the bytes of the large fields."""
        fields = (self.value, self.text, self.columns, self.content, self.mapped)
        return sum([len(field) for field in fields if isinstance(field, Raw)])
