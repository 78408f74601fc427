"""Validate one step or a whole flow when it is saved. Nothing is resolved or called.

Engines nest steps in branches and loops of their own design, so the whole document is searched. Whatever
could be an HTTP step is checked as one, and the steps that are left to the engine are named in the result.
"""

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct, field
from msgspec.structs import replace

from stepguard.errors import Fault, InvalidStepError
from stepguard.json_values import NULL
from stepguard.policy.policy import Policy
from stepguard.steps.decode import (
    REPEATED_KEY,
    Members,
    check_structure,
    check_syntax,
    lost_a_key,
    split_body,
    utf8_document,
)
from stepguard.steps.draft import UNKNOWN_ORIGIN
from stepguard.steps.planner import FindCredential, Planner
from stepguard.validation import Faults, member

MAX_FLOW_DEPTH = 32

_STEP_LISTS = ("steps", "tasks")
_SETTINGS = ("parameters", "config")
_IDS = ("step_id", "task_id", "id")
_LIKENESS_OF_A_TYPO = 0.9
_decode_node = msgspec.json.Decoder(dict[str, Raw] | list[Raw]).decode


class Validity(Struct, omit_defaults=True):
    """What was learned about a valid flow."""

    valid: Annotated[bool, Meta(description="Always true: an invalid flow gets 422.")]
    origins: Annotated[list[str], Meta(description="The origins that the flow names.")]
    templated_origins: Annotated[
        list[str], Meta(description="Steps whose origin is known only when they run.")
    ] = field(default_factory=list)
    skipped: Annotated[list[str], Meta(description="Steps of other kinds, which the engine must check.")] = (
        field(default_factory=list)
    )


def validate_flow(data: bytes, policy: Policy, caller: str, find: FindCredential | None = None) -> Validity:
    """Check every HTTP step in `data`. Raises ProblemError, which lists the faults if `data` is JSON."""
    data = utf8_document(data)
    check_structure(data, is_decoded=False)
    check_structure(split_body(data)[0])  # a single step may have as large a body as when it runs
    check_syntax(data)
    search = _StepFinder(policy.profiles_by_action)
    origins = set()
    templated = []
    for place, step in search.document(Raw(data.strip())):
        try:
            plan = Planner(policy, caller, find).plan(bytes(step), at_save_time=True)
        except InvalidStepError as error:
            search.faults.add_all(replace(fault, step=fault.step or place or None) for fault in error.faults)
            continue
        if plan.url.origin == UNKNOWN_ORIGIN:
            templated.append(plan.ids.label or place)
        else:
            origins.add(str(plan.url.origin))
    if search.faults:
        raise InvalidStepError(search.faults)
    return Validity(True, sorted(origins), templated, search.skipped)


class _StepFinder:
    """Finds each HTTP step, and its place in the document."""

    def __init__(self, actions: Collection[str]) -> None:
        self._actions = actions
        self.faults = Faults()
        self.skipped: list[str] = []

    def document(self, raw: Raw) -> Iterator[tuple[str, Raw]]:
        """Search a document. One that holds no step, and no list of them, is taken for a single step."""
        node = _node(raw)
        is_flow = isinstance(node, list) or (node is not None and _has_steps(node))
        if is_flow or (node is not None and "parameters" not in node):
            for found in self._value(raw, "", 0, is_listed=isinstance(node, list)):
                is_flow = True
                yield found
        if not is_flow:
            yield "", raw

    def _value(
        self, raw: Raw, place: str, depth: int, is_listed: bool = False, is_data: bool = False
    ) -> Iterator[tuple[str, Raw]]:
        """Search a value. `is_listed`: it is in a list of steps. `is_data`: in another step's settings."""
        node = _node(raw)
        if node is None:
            if is_listed and raw != NULL:
                yield place, raw
        elif depth > MAX_FLOW_DEPTH:
            message = f"Outside its HTTP steps, a flow may nest {MAX_FLOW_DEPTH} deep at most."
            self.faults.add_all([Fault(step=place, field="", code="too_deep", message=message)])
        elif isinstance(node, list):
            for index, item in enumerate(node):
                yield from self._value(item, member(place, index), depth + 1, is_listed, is_data)
        elif _is_http_step(node, self._actions) or (
            is_listed and not (_is_another_kind(node) or _has_steps(node))
        ):
            yield place, raw
        else:
            self._note_container(raw, node, place, is_listed)
            for key, item in node.items():
                inner = member(place, key)
                if key in _STEP_LISTS and not is_data:
                    yield from self._steps(item, inner, depth + 1)
                else:
                    yield from self._value(item, inner, depth + 1, is_data=is_data or key in _SETTINGS)

    def _steps(self, raw: Raw, place: str, depth: int) -> Iterator[tuple[str, Raw]]:
        """Search a list of steps, or an object that names each."""
        node = _node(raw)
        if not isinstance(node, dict) or _is_http_step(node, self._actions):
            yield from self._value(raw, place, depth, is_listed=True)
            return
        self._note_container(raw, node, place, False)
        for name, item in node.items():
            yield from self._value(item, member(place, name), depth + 1, is_listed=True)

    def _note_container(self, raw: Raw, node: Members, place: str, is_listed: bool) -> None:
        if lost_a_key(bytes(raw), node):  # the lost value may hold steps
            self.faults.add_all(
                [Fault(step=place or None, field="", code="repeated_key", message=REPEATED_KEY)]
            )
        is_step = (is_listed and _is_another_kind(node)) or (_has_settings(node) and not _has_steps(node))
        if is_step and place:
            self.skipped.append(_text(node, *_IDS) or place)


def _is_http_step(node: Members, actions: Collection[str]) -> bool:
    action = _text(node, "action_id", "action")
    if action in actions or ("profile" in node and _has_settings(node) and not _has_steps(node)):
        return True
    if action is not None:
        is_misspelt = get_close_matches(action.lower(), actions, 1, _LIKENESS_OF_A_TYPO)
        return bool(is_misspelt) and any(_has_url(node, key) for key in _SETTINGS)
    return _has_url(node, "parameters")


def _is_another_kind(node: Members) -> bool:
    return _text(node, "action_id", "action") is not None or ("type" in node and "parameters" not in node)


def _has_settings(node: Members) -> bool:
    return any(key in node for key in _SETTINGS)


def _has_steps(node: Members) -> bool:
    return any(key in node for key in _STEP_LISTS)


def _has_url(node: Members, key: str) -> bool:
    settings = _node(node[key]) if key in node else None
    return isinstance(settings, dict) and "url" in settings


def _node(raw: Raw) -> Members | list[Raw] | None:
    node: Members | list[Raw] | None = _decode_node(raw) if _opening(raw) in (b"{", b"[") else None
    return node


def _text(node: Members, *keys: str) -> str | None:
    """Return the start of the first of these members that is text."""
    texts = (node[key] for key in keys if key in node and _opening(node[key]) == b'"')
    return next((msgspec.json.decode(raw, type=str)[:256] for raw in texts), None)


def _opening(raw: Raw) -> bytes:
    return bytes(memoryview(raw)[:1])
