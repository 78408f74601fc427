"""The `Link` header (RFC 8288), which is how many APIs name their next page."""

import re
from contextlib import suppress

from gateway.model.url import Url, UrlError, resolve_reference

_LINK = re.compile(r'<([^<>]*+)>((?:[^,"<]++|"(?:[^"\\]|\\.)*+"?)*+)')
_PARAMETER = re.compile(r';\s*+([^;=\s]++)\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"?|([^;\s]*+))')
_MOST_RELATIONS = 64


def parse_links(header: str, base: Url) -> dict[str, str]:
    """Each relation's first target, made absolute."""
    links: dict[str, str] = {}
    for reference, parameters in _LINK.findall(header):
        values = (
            quoted or bare for name, quoted, bare in _PARAMETER.findall(parameters) if name.lower() == "rel"
        )
        for relation in next(values, "").lower().split():
            if relation not in links and len(links) < _MOST_RELATIONS:
                # One that is not https is kept as written, so that a loop over pages fails and does not end.
                links[relation] = reference
                with suppress(UrlError):
                    links[relation] = str(resolve_reference(base, reference))
    return links
