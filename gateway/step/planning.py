"""Checks one step against the policy, and makes its plan or lists all of its faults."""

from msgspec import Raw
from msgspec.structs import replace

from gateway.content.request import Body
from gateway.model.errors import Fault, InvalidStepError, invalid
from gateway.model.http import Headers
from gateway.model.values import NULL
from gateway.policy.credentials import CredentialSpec
from gateway.policy.headers import Treatment, fold
from gateway.policy.policy import Policy
from gateway.policy.profiles import Renaming
from gateway.step.body import Attachment, request_body
from gateway.step.decoding import Decoder, utf8_document
from gateway.step.descriptor import Parameters, Step
from gateway.step.dialect import conversion_note, translate
from gateway.step.draft import Draft
from gateway.step.expectation import destination_of, reading_of
from gateway.step.faults import Faults
from gateway.step.headers import checked_headers, header_value
from gateway.step.limits import timeout_of
from gateway.step.nesting import check_nesting
from gateway.step.paths import check_path
from gateway.step.placeholders import take_placeholder
from gateway.step.plan import Plan
from gateway.step.selection import select_credential, select_profile
from gateway.step.target import target_url, without_credential_name
from gateway.step.templates import Context, Unrendered

_STEP = Decoder(Step, "")
_PARAMETERS = Decoder(Parameters, "parameters")
_URL_AND_HEADER_ALLOWANCE = 2**18
_NO_NAMES: frozenset[str] = frozenset()
_SET_BY_GATEWAY = ("accept", "accept-encoding", "content-type", "user-agent")
_DEPENDENT_FIELDS = {
    "body_format": ("body", "file"),
    "connection_id": ("credential_type",),
    "content_type": ("body",),
    "file": ("body_format",),
}


def _has_name(headers: Headers, key_headers: list[str], name: str) -> bool:
    return name.lower() in map(str.lower, [*(each for each, _ in headers), *key_headers])


class Planner:
    """Plans one step. `step` is set once the envelope is read, so that an invalid step can be audited."""

    def __init__(self, policy: Policy, caller: str) -> None:
        self._policy = policy
        self._caller = caller
        self._faults = Faults()
        self._renamed: dict[str, Renaming] = {}
        self._undecoded = 0
        self.step: Step | None = None

    def plan(self, data: bytes, lifted: bytes | None = None, *, at_save_time: bool = False) -> Plan:
        """`lifted` is the step's body, if `lift_body` took it out."""
        data = utf8_document(data)
        try:
            if lifted is not None:
                check_nesting(utf8_document(lifted), levels_around=2)
            check_nesting(data)
            self.step = step = _STEP.decode(data, self._faults)
            plan = self._assemble(step, self._draft(step, lifted, at_save_time))
            if plan is not None and not self._faults:
                return plan
        except InvalidStepError as error:
            self._faults += [] if error.faults is self._faults else error.faults
        raise InvalidStepError(self._reported())

    def _draft(self, step: Step, lifted: bytes | None, at_save_time: bool) -> Draft:
        profile = select_profile(step, self._policy)
        data = bytes(step.parameters or step.config or b"")
        if step.parameters and step.config:
            if NULL not in (step.parameters, step.config):
                raise invalid("config", "conflict", "This is another name for parameters. Give only one.")
            data = bytes(step.config) if step.parameters == NULL else data
        if not data:
            raise invalid("parameters", "required", "This key is required.")
        if profile.fields:
            data, self._renamed = translate(data, profile.fields, self._faults)
        parameters = _PARAMETERS.decode(data, self._faults)
        if lifted is not None:
            parameters.body = Raw(lifted)
        self._undecoded = len(self._faults)
        context = None
        if at_save_time or step.context is not None:
            allowance = profile.max_request_bytes * 4 // 3 + _URL_AND_HEADER_ALLOWANCE
            context = (Unrendered if at_save_time else Context)(step.context or {}, allowance)
        return Draft(parameters, profile, context, self._faults)

    def _assemble(self, step: Step, draft: Draft) -> Plan | None:
        given, profile, faults, policy = draft.parameters, draft.profile, self._faults, self._policy
        method = profile.default_method if given.method is None else given.method.upper()
        if method not in profile.methods:
            faults.add("method", "invalid_value", f"Expected one of: {', '.join(profile.methods)}.")
        url = target_url(draft)
        headers = draft.pairs(given.headers, "headers") if given.headers else []
        placeholder = take_placeholder(draft, headers) if profile.secret_placeholders else None
        spec = faults.attempt(select_credential, draft, step, placeholder, url, policy, self._caller)
        if spec is not None and spec.query_name and url is not None:
            url = without_credential_name(draft, url, spec.query_name)
        wants_key = given.idempotent or given.idempotency_key_header is not None
        key_headers = self._key_headers(draft, spec) if wants_key else []
        stripped: list[str] = []
        if headers:
            reserved = (spec.header_names if spec else _NO_NAMES).union(key_headers)
            headers, stripped = checked_headers(draft, headers, policy.headers, reserved)
        if spec is not None and spec.id_header and not _has_name(headers, key_headers, spec.id_header):
            key_headers.append(spec.id_header)
        body = None
        if method not in ("GET", "HEAD"):
            body = faults.attempt(request_body, draft, header_value(headers, "content-type"))
        if body is not None:
            headers = [header for header in headers if header[0].lower() != "content-type"]
        timeout, reading = timeout_of(draft), reading_of(draft, policy.file.files)
        save_to = None if given.save_to is None else destination_of(draft, given.save_to)
        if isinstance(body, Attachment) or save_to is not None:
            self._check_paths(method, body, save_to)
        if url is None:
            return None
        return Plan(
            step,
            profile,
            method,
            url,
            headers,
            stripped,
            body=body if isinstance(body, Body) else None,
            attachment=body if isinstance(body, Attachment) else None,
            credential_id=placeholder.credential_id if placeholder else step.connection_id,
            placeholder=placeholder,
            key_headers=key_headers,
            idempotent=given.idempotent is True,
            timeout=timeout,
            retry=profile.retry.amended(given.retry) if given.retry else profile.retry,
            fail_on_error_status=given.fail_on_error_status is not False,
            reading=reading,
            save_to=save_to,
            max_saved_bytes=given.max_response_bytes or policy.file.files.max_bytes,
        )

    def _key_headers(self, draft: Draft, spec: CredentialSpec | None) -> list[str]:
        name = draft.parameters.idempotency_key_header
        if name is None:
            name = draft.profile.implied_key_header
        if name is None:
            return []
        taken = (*_SET_BY_GATEWAY, *map(fold, spec.header_names if spec else ()))
        if self._policy.headers.treatment(name) is not Treatment.KEEP or fold(name) in taken:
            message = "Name a valid header that neither the transport nor the credential uses."
            self._faults.add("idempotency_key_header", "reserved_name", message)
        return [name]

    def _check_paths(self, method: str, body: Body | Attachment | None, save_to: str | None) -> None:
        paths = {"file.path": body.path if isinstance(body, Attachment) else None, "save_to": save_to}
        for field, path in paths.items():
            if path is not None:
                self._faults.attempt(check_path, path, self._policy.file.files.root, field)
        if save_to is not None and method == "HEAD":
            self._faults.add("save_to", "conflict", "The answer to HEAD has no body to save.")

    def _reported(self) -> list[Fault]:
        """Under the step's own field names, and without faults that only follow from an undecoded field."""
        undecoded, later = self._faults[: self._undecoded], self._faults[self._undecoded :]
        fields = {fault.field.partition(".")[0] for fault in undecoded}
        fields |= {follower for field in fields for follower in _DEPENDENT_FIELDS.get(field, ())}
        label = self.step.label if self.step else None
        faults = dict.fromkeys([*undecoded, *(fault for fault in later if fault.field not in fields)])
        return [self._as_written(replace(fault, step=label)) for fault in faults]

    def _as_written(self, fault: Fault) -> Fault:
        for written, renaming in self._renamed.items():
            if fault.field == renaming.to or fault.field.startswith((f"{renaming.to}.", f"{renaming.to}[")):
                message = fault.message + conversion_note(written, renaming)
                return replace(fault, field=written + fault.field.removeprefix(renaming.to), message=message)
        return fault
