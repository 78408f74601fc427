"""The headers that a step sends."""

from gateway import __version__
from gateway.content.codings import ACCEPT_ENCODING
from gateway.model.http import CONTROL_IN_VALUE, Headers
from gateway.policy.headers import HeaderRules, Treatment, fold
from gateway.step.draft import Draft
from gateway.step.faults import member
from gateway.step.places import render_text

MAX_HEADER_CHARACTERS = 64 * 2**10
TOO_LONG = f"Headers may have {MAX_HEADER_CHARACTERS:,} characters in all."
CONTROL_CHARACTER = "A header's value cannot hold a line break, NUL or another control character."

_DEFAULTS = [
    ("User-Agent", f"stepguard/{__version__}"),
    ("Accept", "*/*"),
    ("Accept-Encoding", ACCEPT_ENCODING),
]


def checked_headers(
    draft: Draft, given: Headers, rules: HeaderRules, reserved: frozenset[str]
) -> tuple[Headers, list[str]]:
    """The step's own headers, rendered, and the names of those that were stripped."""
    headers, size, taken = [], 0, {fold(name) for name in reserved}
    for name, template in given:
        value = (
            template
            if draft.context is None
            else draft.rendered_value(render_text, name, template, "headers")
        )
        size += len(name) + len(value)
        treatment = rules.treatment(name)
        if treatment is Treatment.INVALID:
            # The name is not shown: it may be a whole pasted line, with its token.
            draft.faults.add("headers", "invalid_name", "A header's name is not a valid HTTP field name.")
        elif treatment is Treatment.AUTHENTICATION:
            message = "A step never holds a secret. Select a credential with connection_id instead."
            draft.faults.add(member("headers", name), "forbidden_header", message)
        elif fold(name) in taken:
            message = "The gateway sets this header, for the credential or the idempotency key. Remove it."
            draft.faults.add(member("headers", name), "reserved_name", message)
        elif CONTROL_IN_VALUE.search(value):
            draft.faults.add(member("headers", name), "invalid_value", CONTROL_CHARACTER)
        else:
            headers.append((name, value.strip(" \t")))
    if size > MAX_HEADER_CHARACTERS:
        draft.faults.add("headers", "too_long", TOO_LONG)
    return rules.strip(headers)


def with_defaults(headers: Headers) -> Headers:
    if not headers:
        return _DEFAULTS
    names = {name.lower() for name, _ in headers}
    if "range" in names and "accept-encoding" not in names:
        # Part of a compressed body cannot be decoded.
        return with_defaults([*headers, ("Accept-Encoding", "identity")])
    return headers + [default for default in _DEFAULTS if default[0].lower() not in names]


def header_value(headers: Headers, lower_name: str) -> str | None:
    for name, value in headers:
        if name.lower() == lower_name:
            return value
    return None
