"""Finds signs in a response that an expression has misread it. No I/O.

JMESPath gives null for a name that does not exist. So a typing mistake, or an error with status 200, can
look like the last page or the end of a job. A function that finds a sign gives its key, or else None.
"""

import re

from stepguard.bodies.outline import MAX_KEYS, Outline

_NAME = r'(?:\w+|"[^"]+")'
_BODY_PATHS = re.compile(rf"(?<![\w.])body(?:\.{_NAME})+").findall
_IS_PATH = re.compile(rf"\w+(?:\.{_NAME}|\[-?[0-9]+\])*").fullmatch
_IS_PLAIN_PATH = re.compile(r"body(?:\.[A-Za-z_]\w*)+", re.ASCII).fullmatch
_NAMED_PATH = r'body(?:\.(?:[A-Za-z_]\w*|"[^"\d][^"]*"))+'  # an outline leaves out numbered keys
_IS_NOT = re.compile(rf"{_NAMED_PATH}\s*!=|!\s*contains\([^)]*,\s*{_NAMED_PATH}\s*\)").search
_NOT_LETTERS = re.compile(r"[^a-z0-9.]+")
# These match a key in the form that `_folded` gives.
_ERROR = re.compile(r"body\.errors?").fullmatch
_SUCCESS = re.compile(r"body\.(?:ok|success)").fullmatch
_HAS_MORE = re.compile(r"\.x?(?:has(?:more|next)(?:pages?|items|results)?|more|istruncated)\Z").search
_IS_LAST = re.compile(r"\.islast(?:page)?\Z").search
_IS_FIRST = re.compile(r"\.(?:first|isfirst(?:page)?)\Z").search
_HAS_PREVIOUS = re.compile(r"\.hasprev(?:ious)?(?:page)?\Z").search
_NEXT = re.compile(
    r"\.x?next(?:page|records|continuation)?(?:ur[il]|link|cursor|token|marker|offset|\.href|\.after)?\Z"
).search


def reported_error(outline: Outline, expression: str) -> str | None:
    """Find a key by which a provider reports an error. One that `expression` reads is data."""
    has_root = len(top_keys(outline)) == 1  # as all XML has
    for key, content in outline.items():
        name = _folded(key)
        if has_root and name.count(".") == 2:
            name = f"body.{name.rpartition('.')[2]}"
        is_error = (_ERROR(name) and content in ("value", "true")) or (_SUCCESS(name) and content == "false")
        if is_error and not any(f"{path}.".startswith(f"{key}.") for path in _body_paths(expression)):
            return key
    return None


def more_pages(outline: Outline) -> str | None:
    """Find a flag, such as `has_more`, that says that a page follows. None may say the opposite."""
    flags = _more_flags(outline)
    return next(iter(flags)) if flags and all(flags.values()) else None


def earlier_pages(outline: Outline) -> str | None:
    """Find a flag that says that this page is not the first."""
    for key, content in outline.items():
        name = _folded(key)
        if (content == "false" and _IS_FIRST(name)) or (content == "true" and _HAS_PREVIOUS(name)):
            return key
    return None


def offered_page(outline: Outline) -> str | None:
    """Find a link or a cursor to a next page, unless a flag says that there is none."""
    if not all(_more_flags(outline).values()):
        return None
    keys = (key for key, content in outline.items() if content == "value" and _NEXT(_folded(key)))
    return next((key for key in keys if not _has_members(outline, key)), None)


def overlooked_page(outline: Outline, source: str) -> str | None:
    """Find what the path `source` was meant to read, if the response does not have that path."""
    path = _unquoted(source)
    if path in outline:
        return None
    return _similar_key(outline, [path]) or offered_page(outline)


def overlooked_items(outline: Outline, items: str) -> str | None:
    """Find a key with nearly the same name, if the body has nothing that `items` reads."""
    return _similar_key(outline, _absent_paths(outline, items))


def overlooked_state(outline: Outline, condition: str) -> str | None:
    """Find an error, or a key with nearly the same name, if the body has nothing that `condition` reads."""
    if not (paths := _absent_paths(outline, condition)):
        return None
    return reported_error(outline, condition) or _similar_key(outline, paths, may_be_empty=True)


def with_similar_keys(outline: Outline, condition: str) -> str | None:
    """Write `condition` with the keys that it was meant to read, if the body has none of those it names."""
    corrected = condition
    for path in _absent_paths(outline, condition):
        # Without a comparison, a key further down is too often a count or a note.
        depth = None if "==" in condition else path.count(".")
        keys = {key: content for key, content in outline.items() if depth in (None, key.count("."))}
        if (key := _similar_key(keys, [path], may_be_empty=True)) and _IS_PLAIN_PATH(key):
            corrected = re.sub(rf"(?<![\w.]){re.escape(path)}(?!\w)", key, corrected)
    return None if corrected == condition else corrected


def is_true_by_absence(outline: Outline, condition: str) -> bool:
    """Whether a true condition says what a value is not, and the body has no such value at all."""
    is_negative = _IS_NOT(condition) is not None and "null" not in condition
    return is_negative and len(outline) < MAX_KEYS and bool(_absent_paths(outline, condition))


def top_keys(outline: Outline) -> frozenset[str]:
    """Name the body's own keys."""
    return frozenset(key.split(".")[1] for key in outline if key.startswith("body."))


def is_path(expression: str) -> bool:
    """Whether the expression only looks a value up. Any other may give null on purpose."""
    return _IS_PATH(expression.strip()) is not None


def _more_flags(outline: Outline) -> dict[str, bool]:
    names = {key: _folded(key) for key, content in outline.items() if content in ("true", "false")}
    return {
        key: (outline[key] == "true") == bool(_HAS_MORE(name))
        for key, name in names.items()
        if _HAS_MORE(name) or _IS_LAST(name)
    }


def _has_members(outline: Outline, path: str) -> bool:
    return any(key.startswith(f"{path}.") for key in outline)


def _absent_paths(outline: Outline, expression: str) -> list[str]:
    """List the paths that `expression` reads in the body, or none if the body has any of them."""
    paths = _body_paths(expression)
    return [] if any(path in outline or _has_members(outline, path) for path in paths) else paths


def _similar_key(outline: Outline, paths: list[str], *, may_be_empty: bool = False) -> str | None:
    keys = (key for key, content in outline.items() if may_be_empty or content == "value")
    return next((key for key in keys for path in paths if _is_similar(path, key)), None)


def _is_similar(path: str, key: str) -> bool:
    """Whether they differ only by case, separators, one wrong or swapped letter, or a missing parent."""
    typed = _folded(path)
    real = _folded(key)
    root, dot, rest = typed.partition(".")
    if rest and real.startswith(root + dot) and real.endswith(dot + rest):
        return True
    while typed and real and typed[0] == real[0]:
        typed = typed[1:]
        real = real[1:]
    while typed and real and typed[-1] == real[-1]:
        typed = typed[:-1]
        real = real[:-1]
    return max(len(typed), len(real)) <= 1 or (len(typed) == 2 and typed == real[::-1])


def _body_paths(expression: str) -> list[str]:
    return [_unquoted(path) for path in _BODY_PATHS(expression)]


def _unquoted(path: str) -> str:
    return path.strip().replace('"', "")


def _folded(key: str) -> str:
    return _NOT_LETTERS.sub("", key.lower())
