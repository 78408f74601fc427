"""A step's parameters while they are checked, and the checks of its URL, query and headers."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from stepguard.errors import InvalidStepError, invalid
from stepguard.json_values import as_text
from stepguard.messages import CONTROL_CHARACTER, CONTROL_IN_VALUE, Headers
from stepguard.policy.policy import HeaderRules, Treatment, fold
from stepguard.policy.profiles import Profile
from stepguard.steps.schema import Pairs, Parameters
from stepguard.steps.templates import (
    EMPTY_LINK,
    MASK,
    TEMPLATED_NAME,
    Renderer,
    TemplateContext,
    has_template,
    has_templated_origin,
    mask_templates,
    render_link,
    render_query_value,
    render_text,
    render_url,
)
from stepguard.url import (
    MAX_URL_LENGTH,
    Url,
    UrlError,
    escape,
    join_reference,
    parse_origin,
    parse_url,
    resolve_reference,
)
from stepguard.validation import Faults, member

UNKNOWN_ORIGIN = parse_origin("templated.invalid")
"""Stands in, at save time, for an origin that a template will supply."""

MAX_HEADER_CHARACTERS = 64 * 2**10
MAX_PAIRS = 10_000
_MAX_NAME_CHARACTERS = 2**18  # a list repeats its name, so a small step could ask for gigabytes
_TOO_MANY_PAIRS = (
    f"There may be {MAX_PAIRS:,} pairs at most, "
    f"and lists may repeat {_MAX_NAME_CHARACTERS:,} characters of names."
)
_ROW_KEYS = (("name", "value"), ("Key", "Value"), ("Name", "Value"), ("key", "value"))


class Draft(Struct, gc=False):
    """What every check needs, and the two lists in which it notes what it finds."""

    parameters: Parameters
    profile: Profile
    context: TemplateContext | None  # None: `{{` is plain text
    faults: Faults
    ignored: list[str]  # parameters that are given, and have no effect

    def render(self, renderer: Renderer, text: str, field: str) -> str:
        try:
            return text if self.context is None or not has_template(text) else renderer(text, self.context)
        except InvalidStepError as error:
            raise invalid(field, error.faults[0].code, error.faults[0].message) from None

    def is_unrendered(self, text: str) -> bool:
        """Whether this is save time, and `text` has a template whose value is not known yet."""
        return self.context is not None and not self.context.is_rendered and has_template(text)

    def render_strings(self, renderer: Renderer, value: Any, field: str) -> Any:
        """Render each string in a JSON value."""
        if isinstance(value, str):
            return self.render(renderer, value, field)
        if isinstance(value, list):
            return [self.render_strings(renderer, item, field) for item in value]
        if not isinstance(value, dict):
            return value
        if any(map(has_template, value)):
            raise invalid(field, "templated_name", TEMPLATED_NAME)
        return {name: self.render_strings(renderer, item, field) for name, item in value.items()}

    def render_pairs(
        self, renderer: Renderer, pairs: list[tuple[str, str]], field: str
    ) -> list[tuple[str, str]]:
        """Render each value. One that has a fault becomes empty."""
        if self.context is None:
            return pairs
        return [
            (name, self.faults.attempt(self.render, renderer, value, member(field, name)) or "")
            for name, value in pairs
        ]

    def pairs(self, pairs: Pairs, field: str) -> list[tuple[str, str]]:
        """List names and unrendered values as text, in order. A null value leaves its name out."""
        if not pairs:
            return []
        listed = []
        repeated_characters = 0
        for name, value in pairs.items() if isinstance(pairs, dict) else self._rows(pairs, field):
            if self.context is not None and has_template(name):
                self.faults.add(field, "templated_name", TEMPLATED_NAME)
            elif type(value) is str:
                listed.append((name, value))
            else:
                values = self._scalars(value, field, name)
                listed += [(name, each) for each in values]
                repeated_characters += len(name) * len(values)
        if len(listed) > MAX_PAIRS or repeated_characters > _MAX_NAME_CHARACTERS:
            self.faults.add(field, "too_long", _TOO_MANY_PAIRS)
            return []
        return listed

    def check_limit(self, field: str, asked: float | None, limit: float, setting: str = "") -> None:
        """Note a fault if the step asks for more than its profile, or `setting`, allows."""
        if asked is not None and asked > limit:
            unit = field.rpartition("_")[2]
            setting = setting or f"profiles.{self.profile.name}.max_{field.removeprefix('max_')}"
            message = f"The limit is {limit:,.12g} {unit}. {setting} in the policy raises it."
            self.faults.add(field, "over_limit", message)

    def _scalars(self, value: Any, field: str, name: str) -> list[str]:
        texts = []
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, (dict, list)):
                message = "Expected text, a number, true, false or a list of those."
                self.faults.add(member(field, name), "invalid_value", message)
                return []
            if each is not None:
                texts.append(as_text(each))
        return texts

    def _rows(self, rows: list[dict[str, Any]], field: str) -> list[tuple[str, Any]]:
        pairs = []
        for index, row in enumerate(rows):
            name, value = next(((row[n], row[v]) for n, v in _ROW_KEYS if row.keys() == {n, v}), (None, None))
            if not isinstance(name, str):
                message = "Expected {name, value} or {Key, Value}."
                self.faults.add(member(field, index), "invalid_value", message)
            elif name or value not in ("", None):  # editors' tables end with an empty row
                pairs.append((name, value))
        return pairs


def target_url(draft: Draft, base_url: str = "") -> Url | None:
    """Combine `base_url`, `url`, `query` and `page_url`. Return None if `url` has a fault."""
    given = draft.parameters
    try:
        url = _own_url(draft, base_url)
    except InvalidStepError as error:
        draft.faults.add_all(error.faults)
        url = None
    query = None
    if given.query:
        query = draft.render_pairs(render_query_value, draft.pairs(given.query, "query"), "query")
    if url is None:
        return None
    if given.page_url is not None and (page := draft.faults.attempt(_page_url, draft, url, given.page_url)):
        return page
    if not query:
        return url
    if sum([len(name) + len(value) for name, value in query]) <= MAX_URL_LENGTH:  # escaping is slow
        whole = url.with_query("&".join([f"{escape(name)}={escape(value)}" for name, value in query]))
        if len(whole.query) <= MAX_URL_LENGTH:
            return whole
    draft.faults.add("query", "too_long", f"A query may have {MAX_URL_LENGTH:,} characters at most.")
    return url


def without_credential_names(draft: Draft, url: Url, redacted_query: dict[str, str]) -> Url:
    """Refuse the query names that the credential uses. Their echoes in a next-page link are dropped."""
    for name, echo in redacted_query.items():
        url = url.without_pair(name, echo)
        _refuse_query_name(draft, url, name)
    return url


def _refuse_query_name(draft: Draft, url: Url, name: str) -> None:
    # Some servers take `;` as a separator too, and some ignore letter case.
    names = Url(url.origin, url.path, url.query.replace(";", "&")).query_names()
    if name.lower() in (each.lower() for each in names):
        in_query = any(key.lower() == name.lower() for key, _ in draft.pairs(draft.parameters.query, "query"))
        field = "page_url" if draft.parameters.page_url else f"query.{name}" if in_query else "url"
        draft.faults.add(field, "reserved_name", "The selected credential sets this query name. Remove it.")


def _own_url(draft: Draft, base_url: str) -> Url:
    text = draft.parameters.url
    try:
        if base_url:
            return parse_url(base_url + draft.render(render_url, text.lstrip(), "url"))
        if draft.context is None:
            return parse_url(text)
        if not has_templated_origin(text):
            return parse_url(draft.render(render_url, text, "url"))
        if not draft.profile.templated_origin:
            message = "The scheme, host and port must be literal. The path and query may hold templates."
            raise invalid("url", "templated_origin", message)
        rendered = draft.render(render_url, text, "url")
        return parse_url(rendered if draft.context.is_rendered else _with_unknown_origin(text, rendered))
    except UrlError as error:
        raise invalid("url", error.code, str(error)) from None


def _with_unknown_origin(written: str, rendered: str) -> str:
    """Replace a templated origin, and keep all that is literal so that it can be checked."""
    scheme, separator, rest = rendered.partition("://")
    if not separator or MASK in mask_templates(written).partition("://")[0]:
        rest = rest or scheme
        scheme = "https"
    end = min((rest.index(mark) for mark in "/?#" if mark in rest), default=len(rest))
    userinfo = "@" if "@" in rest[:end] else ""
    return f"{scheme}://{userinfo}{UNKNOWN_ORIGIN.authority}{rest[end:]}"


def _page_url(draft: Draft, url: Url, page_url: str) -> Url | None:
    if not page_url:
        raise invalid("page_url", "invalid_value", EMPTY_LINK)
    reference = "" if draft.is_unrendered(page_url) else draft.render(render_link, page_url, "page_url")
    if not reference:
        return None  # the template's value is not known yet, or is null, as it is for the first page
    # Only a reference that starts with a dot segment asks to be resolved. Any other is sent as written.
    is_relative = reference.partition("?")[0].partition("/")[0] in (".", "..")
    try:
        page = (resolve_reference if is_relative else join_reference)(url, reference)
    except UrlError as error:
        raise invalid("page_url", error.code, str(error)) from None
    if page.origin != url.origin and url.origin != UNKNOWN_ORIGIN:
        raise invalid("page_url", "other_origin", "page_url must stay on the origin of url.")
    return page


def checked_headers(
    draft: Draft, given: Headers, rules: HeaderRules, reserved: Iterable[str]
) -> tuple[Headers, list[str] | None]:
    """Return the step's own headers, rendered, and the names of those that were stripped."""
    given = draft.render_pairs(render_text, given, "headers")
    if refuse_long_headers(draft, given):
        return [], None
    headers = []
    has_stripped = False
    taken = {fold(name) for name in reserved}
    for name, value in given:
        treatment = rules.treatment(name)
        if treatment is not Treatment.KEEP:
            has_stripped = True
            if treatment is not Treatment.STRIP:
                _refuse_name(draft, name, treatment)
                continue
        if fold(name) in taken:
            message = "The gateway sets this header, for the credential or the idempotency key. Remove it."
            draft.faults.add(member("headers", name), "reserved_name", message)
        elif not value.isprintable() and CONTROL_IN_VALUE.search(value):
            draft.faults.add(member("headers", name), "invalid_value", CONTROL_CHARACTER)
        else:
            headers.append((name, value.strip(" \t")))
    return rules.strip(headers) if has_stripped else (headers, None)


def _refuse_name(draft: Draft, name: str, treatment: Treatment) -> None:
    if treatment is Treatment.AUTHENTICATION:
        message = "A step never holds a secret. Select a credential with connection_id instead."
        draft.faults.add(member("headers", name), "forbidden_header", message)
    else:  # the name is not shown: it may be a whole pasted line, with its token
        message = "A header's name is not valid. Use letters, digits and hyphens, 256 characters at most."
        draft.faults.add("headers", "invalid_name", message)


def refuse_long_headers(draft: Draft, headers: Headers) -> bool:
    """Note a fault if the headers are too long, and say whether they are."""
    is_too_long = sum([len(name) + len(value) for name, value in headers]) > MAX_HEADER_CHARACTERS
    if is_too_long:
        message = f"The headers are longer than {MAX_HEADER_CHARACTERS:,} characters in all. Send less."
        draft.faults.add("headers", "too_long", message)
    return is_too_long


def outside_root(field: str) -> InvalidStepError:
    """Make the fault of a path that leaves the caller's part of the volume."""
    return invalid(field, "outside_root", "The path must name a file inside this caller's files root.")
