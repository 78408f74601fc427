"""Rules: the first that matches a request decides it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from msgspec import Meta, Struct
from msgspec.structs import replace

from stepguard.messages import TOKEN
from stepguard.patterns import HostPattern, patterns_matching
from stepguard.section import Count, Port, Section
from stepguard.url import Url, remove_dot_segments

_SEPARATORS = re.compile(r"[/\\]+")
_LIKELY_MISTAKE = re.compile(r"[\s,|]/|\s\Z|\{.*\}|/:[A-Za-z]")
_ESCAPED_DOT = re.compile("%2e", re.IGNORECASE)
_OVERRIDE_HEADER = re.compile(r"x[-_](?:http[-_]method(?:[-_]override)?|method[-_]override)", re.IGNORECASE)
_PARAMETERS = re.compile(r";[^/]*")


class PathPattern:
    """A path in which `*` stands for any text, slashes included."""

    __slots__ = ("_end", "_middle", "_start", "folder")

    def __init__(self, text: str) -> None:
        if not text.startswith(("/", "*")) or "?" in text:
            raise ValueError("write a path such as /v2/*, with no query")
        if _LIKELY_MISTAKE.search(text):  # it would never match, which opens a deny rule
            raise ValueError(
                "give one path in each item, with * for a variable part; percent-encode the rest"
            )
        self._start, *self._middle = (unquote(piece) for piece in text.split("*"))
        self._end = self._middle.pop() if self._middle else None
        # Every match is this path or lies below it, which is how rules are looked up.
        self.folder = self._start if self._end is None else self._start.rpartition("/")[0]

    def matches(self, path: str) -> bool:
        """Whether the whole of a decoded path fits the pattern."""
        if self._end is None:
            return path == self._start
        if not path.startswith(self._start):
            return False
        position = len(self._start)
        for piece in self._middle:
            if (position := path.find(piece, position)) < 0:
                return False
            position += len(piece)
        return path.endswith(self._end, position)


def readings(path: str) -> tuple[str, ...]:
    """List the ways in which servers may read a path, the most resolved one first.

    Servers disagree on `..`, `%2e%2e`, `%2f`, `//` and Tomcat's `..;`. The path is sent as it was written,
    so a request passes only if every reading does.
    """
    if "%" not in path and ";" not in path and "//" not in path and "/." not in path:
        return (path,)
    # Some resolve dot segments before they decode, and some of those take `%2e` for a dot.
    dotted = _ESCAPED_DOT.sub(".", path)
    early = [path, *map(remove_dot_segments, dict.fromkeys([path, dotted, _SEPARATORS.sub("/", dotted)]))]
    found = []
    for decoded in dict.fromkeys(map(unquote, early)):
        merged = [_SEPARATORS.sub("/", each) for each in (decoded, _PARAMETERS.sub("", decoded))]
        found += [*map(remove_dot_segments, dict.fromkeys([*merged, decoded])), decoded]
    return tuple(dict.fromkeys(found))


Action = Literal["allow", "deny"]
DEFAULT_RULE = "default"

# A condition that is left out matches everything, so one whose items were deleted must be an error.
_NOT_EMPTY = Meta(min_length=1)
_ANY = ""


class Method(str):
    """An HTTP method in a rule, in upper case."""

    def __new__(cls, text: str) -> "Method":
        if not (TOKEN.fullmatch(text) and text.isalpha()) or text.upper() in ("ALL", "ANY"):
            raise ValueError("write a method such as GET; to match every method, leave methods out")
        return super().__new__(cls, text.upper())


class Rate(Section, frozen=True, kw_only=True):
    """A limit on the requests that a rule allows: a fixed rate, the provider's own quota, or both."""

    per_second: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    burst: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    per: Literal["rule", "caller", "credential"] = "rule"
    learn: bool = False

    def __post_init__(self) -> None:
        if self.per_second is None and not self.learn:
            raise ValueError("give per_second, or learn: true, or both")
        if self.per_second is None and self.burst != 1:
            raise ValueError("burst goes with per_second")


class Rule(Section, frozen=True, kw_only=True):
    """Allows or denies the requests that meet all of its conditions."""

    name: Annotated[str, _NOT_EMPTY]
    action: Action
    callers: Annotated[tuple[str, ...], _NOT_EMPTY] = ()
    hosts: Annotated[tuple[HostPattern, ...], _NOT_EMPTY] = ()
    ports: Annotated[frozenset[Port], _NOT_EMPTY] = frozenset()
    methods: Annotated[frozenset[Method], _NOT_EMPTY] = frozenset()
    paths: Annotated[tuple[PathPattern, ...], _NOT_EMPTY] = ()
    observe: bool = False
    rate: Rate | None = None
    max_in_flight: Count | None = None
    breaker: bool = False
    credential: str | None = None
    client_auth: Literal["strip", "pass"] = "strip"
    tunnel: bool = False

    def __post_init__(self) -> None:
        if self.action == "allow" and self.observe:
            raise ValueError("observe goes with action: deny")
        if self.action == "deny" and (self.has_limits or self.credential or self.tunnel):
            raise ValueError("rate, max_in_flight, breaker, credential and tunnel go with action: allow")
        if self.tunnel and (self.methods or self.paths or self.credential or not self.hosts):
            raise ValueError("a tunnel is opaque: give it hosts, and no methods, paths or credential")
        if self.tunnel and self.rate and self.rate.learn:
            raise ValueError("a tunnel's responses cannot be read: remove learn, and give per_second")

    @property
    def has_limits(self) -> bool:
        """Whether the rule can delay or refuse a request that it allows."""
        return self.rate is not None or self.max_in_flight is not None or self.breaker


class Verdict(Struct, frozen=True, gc=False):
    """Whether the rules allow a request, and which rule decided."""

    allowed: bool
    name: str = DEFAULT_RULE
    rule: Rule | None = None
    observed: str | None = None  # a rule that would have denied, were it not only observing
    tenant_rule: Rule | None = None  # the tenant's own rule, whose limits hold too

    @property
    def limited_by(self) -> tuple[Rule, ...]:
        """The rules whose limits the request must pass, in order."""
        own = (self.tenant_rule,) if self.tenant_rule and self.tenant_rule.has_limits else ()
        return (*own, self.rule) if self.rule and self.rule.has_limits else own


type _FolderIndex = dict[str, list[int]]  # the positions of the rules for each folder


class Rulebook:
    """The rules, indexed by caller, host and folder, so only those that can match are tried."""

    def __init__(self, rules: Sequence[Rule], default_action: Action, observe_default: bool = False) -> None:
        self._rules = rules
        self._has_methods = any(rule.methods for rule in rules)
        self._verdicts = [Verdict(rule.action == "allow", rule.name, rule) for rule in rules]
        observing = observe_default and default_action == "deny"
        self._default = Verdict(
            default_action == "allow" or observing, observed=DEFAULT_RULE if observing else None
        )
        self._by_caller_and_host: dict[tuple[str, str], _FolderIndex] = defaultdict(dict)
        self._deepest = 0
        for position, rule in enumerate(rules):
            folders = {pattern.folder for pattern in rule.paths} if rule.paths else {_ANY}
            self._deepest = max(self._deepest, *(folder.count("/") for folder in folders))
            for caller, host, folder in product(rule.callers or [_ANY], rule.hosts or [_ANY], folders):
                self._by_caller_and_host[caller, str(host)].setdefault(folder, []).append(position)
        self._indexes = lru_cache(maxsize=16_384)(self._find_indexes)

    def judge(self, caller: str, method: str, url: Url, headers: Sequence[tuple[str, str]] = ()) -> Verdict:
        """Decide one request. If any reading of its method and path is denied, it is denied."""
        indexes = self._indexes(caller, url.origin.host)
        if not indexes:
            return self._default
        methods = [method, *_overrides(url, headers)] if self._has_methods else [method]
        first, *others = product(methods, readings(url.path))
        verdict = self._first_match(indexes, first[0], url.origin.port, first[1])
        for other_method, path in others:
            other = self._first_match(indexes, other_method, url.origin.port, path)
            if verdict.allowed and not other.allowed:
                return other
            if other.observed and not verdict.observed:
                verdict = Verdict(verdict.allowed, verdict.name, verdict.rule, other.observed)
        return verdict

    def rules_for(self, caller: str, host: str, port: int) -> list[Rule]:
        """List, in order, the rules that some request to this host and port could match."""
        positions = {p for index in self._indexes(caller, host) for listed in index.values() for p in listed}
        rules = (self._rules[position] for position in sorted(positions))
        return [rule for rule in rules if not rule.ports or port in rule.ports]

    def _find_indexes(self, caller: str, host: str) -> list[_FolderIndex]:
        keys = product((caller, _ANY), (*patterns_matching(host), _ANY))
        return [self._by_caller_and_host[key] for key in keys if key in self._by_caller_and_host]

    def _first_match(self, indexes: list[_FolderIndex], method: str, port: int, path: str) -> Verdict:
        folders = [_ANY]
        if self._deepest:
            for segment in path.split("/", self._deepest + 1)[1 : self._deepest + 1]:
                folders.append(f"{folders[-1]}/{segment}")
        positions = [p for index in indexes for folder in folders if folder in index for p in index[folder]]
        positions.sort()
        verdict = self._default
        observed = None
        for position in positions:
            rule = self._rules[position]
            if not _matches(rule, method, port, path):
                continue
            if not rule.observe:
                verdict = self._verdicts[position]
                break
            # An observing rule decides nothing, so that adding one never opens what a later rule closes.
            observed = observed or rule.name
        return Verdict(verdict.allowed, verdict.name, verdict.rule, observed) if observed else verdict


class NarrowedRulebook(Rulebook):
    """A tenant's rules on top of the operator's: a request must pass both.

    The tenant's are named `TENANT/NAME`, so they share no rate bucket or metric with another's.
    """

    def __init__(self, operators: Rulebook, tenant: str, rules: Sequence[Rule]) -> None:
        super().__init__([replace(rule, name=f"{tenant}/{rule.name}") for rule in rules], "allow")
        self._operators = operators

    def judge(self, caller: str, method: str, url: Url, headers: Sequence[tuple[str, str]] = ()) -> Verdict:
        verdict = self._operators.judge(caller, method, url, headers)
        if not verdict.allowed:
            return verdict
        own = super().judge(caller, method, url, headers)
        if not own.allowed:
            return own
        return replace(
            verdict,
            name=verdict.name if verdict.rule else own.name,
            rule=_with_credential(verdict.rule, own.rule),
            observed=verdict.observed or own.observed,
            tenant_rule=own.rule,
        )

    def rules_for(self, caller: str, host: str, port: int) -> list[Rule]:
        """List the rules that could match. If the tenant's look at methods or paths, they come first."""
        operators = self._operators.rules_for(caller, host, port)
        own = super().rules_for(caller, host, port)
        deciding = next((rule for rule in own if not rule.observe), None)
        return own + operators if deciding and (deciding.methods or deciding.paths) else operators + own


def _with_credential(operators: Rule | None, own: Rule | None) -> Rule | None:
    """Give the operator's rule with the tenant's `credential`. Its own names one of the main policy."""
    credential = own.credential if own else None
    if operators is None:
        return Rule(name=own.name, action="allow", credential=credential) if own and credential else None
    if operators.tunnel or not (operators.credential or credential):
        return operators
    return replace(operators, credential=credential)


def _overrides(url: Url, headers: Sequence[tuple[str, str]]) -> set[str]:
    """Give the methods that many frameworks would use in place of the request's own."""
    named = [value for name, value in headers if _OVERRIDE_HEADER.fullmatch(name)]
    if url.query and "_method" in url.query_names():
        named += [value for name, value in parse_qsl(url.query) if name == "_method"]
    return {method.strip().upper() for value in named for method in value.split(",")}


def _matches(rule: Rule, method: str, port: int, path: str) -> bool:
    if (rule.ports and port not in rule.ports) or (rule.methods and method not in rule.methods):
        return False
    for pattern in rule.paths:
        if pattern.matches(path):
            return True
    return not rule.paths
