"""JSON and XML show where they end, so a cut can be seen even in an answer that states no length."""

import re
from codecs import BOM_UTF8

import msgspec

from gateway.content.media import MediaType
from gateway.model.values import skim

_JSON_OPENING = re.compile(rb"\s*+[\[{]")
_XML_ROOT = re.compile(
    rb"(?>\s++|<!--.*?-->|<\?[^>]*+>|<!DOCTYPE[^>]*+>)*+<([\w:.-]++)[^>]*+(?<!/)(?:>|\Z)", re.S
)


def stops_midway(body: bytes, media: MediaType) -> bool:
    """Whether the body begins the document that its label promises, and leaves it open."""
    body = body.removeprefix(BOM_UTF8)
    if media.is_xml and (root := _XML_ROOT.match(body)):
        return re.search(rb"</%b\s*+>" % re.escape(root[1]), body) is None
    if media.is_json and _JSON_OPENING.match(body):
        try:
            skim(body.rstrip(b"+-.eE"))  # msgspec calls half a number invalid, not truncated
        except (msgspec.DecodeError, RecursionError) as error:
            return "truncated" in str(error)
    return False
