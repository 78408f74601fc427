"""Save-time validation of one step or a whole flow. Nothing is resolved or called."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from gateway.model.errors import Fault, InvalidStepError
from gateway.policy.policy import Policy
from gateway.policy.profiles import profiles_by_action
from gateway.step.decoding import check_syntax, utf8_document
from gateway.step.faults import MOST_FAULTS
from gateway.step.planning import TOO_DEEP, Planner
from gateway.step.target import UNKNOWN_ORIGIN

MAX_FLOW_DEPTH = 32

_STEP_LISTS = ("steps", "tasks")
_decode_node = msgspec.json.Decoder(dict[str, Raw] | list[Raw]).decode


class Validity(Struct, omit_defaults=True):
    valid: bool
    origins: list[str]
    templated_origins: list[str] = field(default_factory=list)  # steps whose origin is known only when run


def validate_flow(data: bytes, policy: Policy, caller: str) -> Validity:
    data = utf8_document(data)
    origins, templated, faults = set[str](), list[str](), list[Fault]()
    try:
        check_syntax(data)
        for place, step in _http_steps(Raw(data.strip()), "", True, 0):
            planner = Planner(policy, caller)
            try:
                plan = planner.plan(bytes(step), at_save_time=True)
            except InvalidStepError as error:
                faults += [replace(fault, step=fault.step or place or None) for fault in error.faults]
                if len(faults) >= MOST_FAULTS:
                    break
                continue
            if plan.url.origin == UNKNOWN_ORIGIN:
                templated.append(plan.step.label or place)
            else:
                origins.add(str(plan.url.origin))
    except RecursionError:
        faults.append(TOO_DEEP)
    if faults:
        raise InvalidStepError(faults)
    return Validity(True, sorted(origins), templated)


def _http_steps(raw: Raw, place: str, must_be_step: bool, depth: int) -> Iterator[tuple[str, Raw]]:
    """Steps may sit anywhere in a flow, such as in a branch. Those of other actions are the engine's."""
    if depth > MAX_FLOW_DEPTH:
        raise RecursionError
    node = _decode_node(raw) if _opening(raw) in (b"{", b"[") else None
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _http_steps(item, f"{place}[{index}]", must_be_step, depth + 1)
    elif node is not None and not _is_http_step(node, must_be_step, is_alone=not place):
        for key, item in node.items():
            yield from _http_steps(item, f"{place}.{key[:64]}".lstrip("."), key in _STEP_LISTS, depth + 1)
    elif node is not None or must_be_step:
        yield place, raw


def _is_http_step(node: dict[str, Raw], must_be_step: bool, is_alone: bool) -> bool:
    action = _text(node.get("action_id") or node.get("action"))
    if action in profiles_by_action():
        return True
    if any(key in node for key in _STEP_LISTS):
        return False
    if is_alone:
        return True
    is_another_kind = action is not None or ("type" in node and "parameters" not in node)
    return must_be_step and not is_another_kind


def _opening(raw: Raw) -> bytes:
    return bytes(memoryview(raw)[:1])


def _text(raw: Raw | None) -> Any:
    return msgspec.json.decode(raw) if raw and _opening(raw) == b'"' else None
