"""An engine's own field names and units. A dialect only renames: it decides nothing."""

from typing import Annotated, Any

import msgspec

from gateway.model.values import decode_exact, encode
from gateway.policy.profiles import Renaming
from gateway.step.decoding import members_of
from gateway.step.faults import Faults

_Whole = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)]


def translate(data: bytes, fields: dict[str, Renaming], faults: Faults) -> tuple[bytes, dict[str, str]]:
    """The parameters under the gateway's names, and the name that the step used for each renamed one."""
    members: dict[str, Any] = members_of(data, "parameters", faults)
    written_as = {}
    for name in [name for name in fields if name in members]:
        renaming, raw = fields[name], members.pop(name)
        parent, _, key = renaming.to.rpartition(".")
        holder = _object_in(members, parent) if parent else members
        if key in holder:
            faults.add(name, "conflict", f"This is another name for {renaming.to}. Give only one.")
        else:
            holder[key] = _converted(raw, renaming)
            written_as[renaming.to] = name
    return encode(members), written_as


def _object_in(members: dict[str, Any], key: str) -> dict[str, Any]:
    value = members.get(key, {})
    if isinstance(value, msgspec.Raw):
        value = decode_exact(value)
    members[key] = {} if value is None else value
    # Anything but an object is left for the decoder to refuse.
    return members[key] if isinstance(members[key], dict) else {}


def _converted(raw: msgspec.Raw, renaming: Renaming) -> Any:
    if not (renaming.values or renaming.add or renaming.divide_by != 1):
        return raw
    try:
        value = msgspec.json.decode(raw, type=str | _Whole | float)
    except msgspec.DecodeError:
        return raw
    if isinstance(value, str):
        return renaming.values.get(value, value)
    return value / renaming.divide_by if renaming.divide_by != 1 else value + renaming.add
