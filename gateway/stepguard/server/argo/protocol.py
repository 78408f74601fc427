"""Argo's messages, and a step's result as a node's. No I/O."""

from contextlib import suppress

import msgspec
from msgspec import UNSET, Raw, Struct, field
from msgspec.structs import replace

from stepguard.errors import Fault, InvalidStepError, ProblemError
from stepguard.json_values import decode_members, encode
from stepguard.policy.profiles import Profile
from stepguard.steps.decode import utf8_document
from stepguard.steps.plan import Plan
from stepguard.steps.result import Result

NOT_OURS = b"{}"  # Argo then asks its next plugin
MAX_OUTPUT_BYTES = 256 * 2**10  # a patch that Kubernetes refuses fails every node that is in it

_PLUGIN = "stepguard"
_OUTPUTS = ("status", "delivery", "body", "headers")
_PAGE_OUTPUTS = ("items", "pages")
_MAX_MESSAGE_CHARACTERS = 4000


class _Named(Struct):
    name: str | None = None


class _Workflow(Struct):
    metadata: _Named


class _Outputs(Struct):
    parameters: tuple[_Named, ...] = ()


class _Template(_Named):
    outputs: _Outputs = field(default_factory=_Outputs)
    plugin: dict[str, Raw] = field(default_factory=dict)


class _Arguments(Struct):
    workflow: _Workflow
    template: _Template


class Task(Struct, frozen=True):
    """What one call asks for."""

    workflow: str | None
    template: str | None
    step: bytes
    declared: list[str]  # output parameters


def read_task(data: bytes) -> Task | None:
    """Read a call's JSON. Gives None for another plugin's template."""
    try:
        arguments = msgspec.json.decode(utf8_document(data), type=_Arguments)
        template = arguments.template
        if _PLUGIN not in template.plugin:
            return None
        step = _text(template.plugin[_PLUGIN]).encode()
    except (msgspec.DecodeError, RecursionError):
        raise ProblemError(400, "not_json", "Expected Argo's JSON, with a workflow and a template.") from None
    declared = [each.name for each in template.outputs.parameters if each.name]
    return Task(arguments.workflow.metadata.name, template.name, step, declared)


def check_task(task: Task, plan: Plan, is_durable: bool) -> None:
    """Refuse a step that is unsafe under Argo, which repeats a call after a lost response or a restart."""
    faults = []
    if plan.is_write and plan.ids.operation_id is None:
        message = f"Argo may repeat a call, so a {plan.method} needs an id that is the same on every try."
        faults.append(Fault(field="operation_id", code="required", message=message))
    if plan.is_write and not (is_durable or plan.idempotent):
        message = (
            f"Argo would repeat this {plan.method} after a restart, which empties this gateway's journal. "
            "Set state.url in the gateway's policy."
        )
        faults.append(Fault(field="operation_id", code="no_state_store", message=message))
    outputs = (*_OUTPUTS, *(_PAGE_OUTPUTS if plan.loops and plan.loops.paginate else ()))
    if not {*outputs, *(plan.reading.output_mapping or ())}.issuperset(task.declared):
        message = f"Declare only {', '.join(outputs)} and the names in output_mapping."
        faults.append(Fault(field="outputs.parameters", code="unknown_key", message=message))
    if faults:
        raise InvalidStepError(faults)


def running(message: str, requeue_seconds: float) -> bytes:
    """Tell Argo to call again."""
    return encode({"node": {"phase": "Running", "message": message}, "requeue": f"{requeue_seconds}s"})


def refused(task: Task, error: ProblemError, request_id: str) -> bytes:
    """Fail the node of a step that got a problem instead of a result."""
    faults = error.faults if isinstance(error, InvalidStepError) else ()
    details = [f"{fault.field}: {fault.message}".removeprefix(": ") for fault in faults]
    message = " ".join([f"{error.code}: {error.detail}", *details])[:_MAX_MESSAGE_CHARACTERS]
    return _ended_node(False, f"{message} (request {request_id})", dict.fromkeys(task.declared, ""))


def finished(task: Task, result: Result, profile: Profile, status: int | None) -> bytes:
    """End the node with a step's result as its outputs."""
    values = _output_fields(result.output, profile)
    error = result.error
    if error is not None and error.body is not None:
        values["body"] = Raw(encode(error.body))
        error = replace(error, body=None)
    elif error is not None and error.http is not None and error.http.body is not UNSET:
        values["body"] = Raw(encode(error.http.body))
        error = replace(error, http=replace(error.http, body=UNSET))
    always_given = {"status": str(status or ""), "delivery": str(result.delivery)}
    mapped = {} if result.mapped is UNSET else decode_members(encode(result.mapped))
    if result.pages is not None:
        values["pages"] = Raw(encode(result.pages))
    if result.items is not UNSET:
        values["items"] = Raw(encode(result.items))
    wanted = task.declared or [*_OUTPUTS, *(name for name in _PAGE_OUTPUTS if name in values), *mapped]
    texts = {name: _text(value) for name, value in values.items() if name in wanted} | always_given
    texts |= {name: _text(value) for name, value in mapped.items()}
    parameters = {name: texts.get(name, "") for name in wanted}
    summary = f"{error.code}: {error.message}" if error else f"Status {status}."
    summary += f" (delivery: {result.delivery}, request {result.request_id})"
    rest = replace(result, output=UNSET, mapped=UNSET, items=UNSET, error=error)
    response = _ended_node(not error, summary, parameters, encode(rest).decode())
    if len(response) <= MAX_OUTPUT_BYTES:
        return response
    message = (
        f"response_too_large: The outputs exceed the limit of {MAX_OUTPUT_BYTES:,} bytes. Declare only "
        f"values of output_mapping, or use save_to. {summary}"
    )
    return _ended_node(False, message, dict.fromkeys(wanted, "") | always_given)


def _output_fields(output: object, profile: Profile) -> dict[str, Raw]:
    """Undo the profile's naming, so that `body` is the body in all of them."""
    if output is UNSET:
        return {}
    if isinstance(profile.output, str):
        return {profile.output: Raw(encode(output))}
    return {profile.output.get(key, key): value for key, value in decode_members(encode(output)).items()}


def _text(value: Raw) -> str:
    """Turn JSON into a parameter's value: a string's text, nothing for null, or else the JSON."""
    text = bytes(value).decode()
    if text.startswith('"'):
        with suppress(msgspec.DecodeError):  # half a surrogate pair is no text, so it stays JSON
            return msgspec.json.decode(value, type=str)
    return "" if text == "null" else text


def _ended_node(ok: bool, message: str, parameters: dict[str, str], result: str = "") -> bytes:
    pairs = [{"name": name, "value": value} for name, value in parameters.items()]
    outputs = {"parameters": pairs, "result": result}
    phase = "Succeeded" if ok else "Failed"
    return encode({"node": {"phase": phase, "message": message, "outputs": outputs}})
