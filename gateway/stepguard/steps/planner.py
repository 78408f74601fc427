"""Check one step against the policy, and make its plan or list all of its faults."""

from collections.abc import Callable
from os.path import normpath
from pathlib import Path, PurePosixPath

from msgspec import Raw
from msgspec.structs import replace

from stepguard.credentials.spec import CredentialSpec
from stepguard.errors import Fault, InvalidStepError, ProblemError, invalid
from stepguard.json_values import NULL
from stepguard.messages import CONTROL_CHARACTER, CONTROL_IN_VALUE, Headers
from stepguard.policy.policy import Policy, Treatment, fold
from stepguard.policy.profiles import Profile, Renaming
from stepguard.policy.schema import Files
from stepguard.steps.attachment import Attachment
from stepguard.steps.body import request_body
from stepguard.steps.decode import Decoder, check_structure, split_body, utf8_document
from stepguard.steps.dialect import conversion_note, translate
from stepguard.steps.draft import (
    UNKNOWN_ORIGIN,
    Draft,
    checked_headers,
    outside_root,
    target_url,
    without_credential_names,
)
from stepguard.steps.placeholder import Placeholder, split_placeholder
from stepguard.steps.plan import Plan, StepIds
from stepguard.steps.reading_checks import NO_READING_PARAMETERS, parse_options, reading_parameters
from stepguard.steps.schema import Parameters, Step
from stepguard.steps.templates import TemplateContext, Unrendered, has_template, render_file_path
from stepguard.url import Origin, Url
from stepguard.validation import MAX_FAULTS, Faults, member

type FindCredential = Callable[[str, Origin | None], CredentialSpec | None]

# One message for three causes, so that a caller cannot learn which credentials others have.
NO_SUCH_CREDENTIAL = "No credential of this name may be used by this caller at this origin."

_STEP = Decoder(
    Step,
    "",
    dict.fromkeys(Parameters.__struct_fields__, "Move it into parameters.")
    | {"params": "Did you mean parameters?"},
)
_PARAMETERS = Decoder(
    Parameters,
    "parameters",
    dict.fromkeys(
        ("profile", "connection_id", "step_id", "run_id", "operation_id", "context"),
        "Move it out of parameters, to the top of the step.",
    )
    | dict.fromkeys(("json", "data"), "Did you mean body?")
    | {"params": "Did you mean query?", "file.content_type": "Move it beside file, or use files for a part."},
)
_NO_OPTIONS = Parameters(url="")
_FAULTY_URL = Url(UNKNOWN_ORIGIN, "/")  # stands in while the other parameters are checked
_MAX_PATH = 4096
_URL_AND_HEADER_CHARACTERS = 2**18
_SET_BY_GATEWAY = ("accept", "accept-encoding", "content-type", "user-agent")
# When a key cannot be decoded, a fault in one of these would only follow from that.
_DEPENDENT_FIELDS = {
    "body_format": ("body", "file"),
    "connection_id": ("credential_type",),
    "content_type": ("body",),
    "file": ("body_format",),
}


def try_to_plan(
    data: bytes, policy: Policy, caller: str, find: FindCredential, body: bytes | None = None
) -> tuple[StepIds | None, Plan | ProblemError]:
    """Give the step's ids, which even an invalid step is audited with, and its plan or its problem."""
    planner = Planner(policy, caller, find)
    try:
        plan = planner.plan(data, body)
    except ProblemError as problem:
        return planner.ids, problem
    return planner.ids, plan


class Planner:
    """Plans one step. `ids` is set once the envelope is read, so that an invalid step can be audited."""

    def __init__(self, policy: Policy, caller: str, find: FindCredential | None = None) -> None:
        """Without `find`, only the policy's own credentials are known."""
        self._policy = policy
        self._find = find or (lambda name, origin: policy.credential_for(name, caller, origin))
        self._faults = Faults()
        self._renamed: dict[str, Renaming] = {}
        self._undecoded = 0
        self.ids: StepIds | None = None

    def plan(self, data: bytes, body: bytes | None = None, *, at_save_time: bool = False) -> Plan:
        """Plan a whole step, or the two parts that `split_body` made of one."""
        if body is None:
            data, body = split_body(data)
        data = utf8_document(data)
        if body is not None:
            utf8_document(body)  # its nesting is checked only where it is decoded
        try:
            check_structure(data)
            step = _STEP.decode(data, self._faults)
            label = step.step_id or step.task_id or step.id
            self.ids = StepIds(step.run_id, step.operation_id, label, (step.step_id, step.task_id, step.id))
            plan = self._assemble(self.ids, step.connection_id, self._draft(step, body, at_save_time))
            if plan is not None and not self._faults:
                return plan
        except InvalidStepError as error:
            if len(self._faults) < MAX_FAULTS:
                self._faults += error.faults
        raise InvalidStepError(self._reported())

    def _draft(self, step: Step, body: bytes | None, at_save_time: bool) -> Draft:
        profile = _select_profile(step, self._policy)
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
        if body is not None:
            parameters.body = Raw(body)
        self._undecoded = len(self._faults)
        if step.context is not None and not at_save_time and has_template(step.operation_id or ""):
            message = "operation_id takes no template, so all such writes would share it. Write it out."
            self._faults.add("operation_id", "templated_name", message)
        context = None
        if at_save_time or step.context is not None:
            max_characters = profile.max_request_bytes * 4 // 3 + _URL_AND_HEADER_CHARACTERS
            context = (Unrendered if at_save_time else TemplateContext)(step.context or {}, max_characters)
        return Draft(parameters, profile, context, self._faults, [])

    def _assemble(self, ids: StepIds, connection_id: str | None, draft: Draft) -> Plan | None:
        given = draft.parameters
        profile = draft.profile
        method = profile.default_method if given.method is None else given.method.upper()
        if method not in profile.methods:
            draft.faults.add("method", "invalid_value", f"Expected one of: {', '.join(profile.methods)}.")
        is_relative = given.url.lstrip().startswith("/")
        url = None if is_relative else target_url(draft)

        headers = draft.pairs(given.headers, "headers") if given.headers else []
        placeholder = None
        if profile.secret_placeholders:
            headers, placeholder = split_placeholder(draft, headers)
        credential_id = placeholder.credential_id if placeholder else connection_id
        try:
            spec = self._select_credential(draft, connection_id, placeholder, url)
        except InvalidStepError as error:
            draft.faults.add_all(error.faults)
            spec = None
        if is_relative and (spec is not None or credential_id is None):  # an unknown one is reported already
            url = _url_below_base(draft, spec)
        if spec is not None and spec.redacted_query and url is not None:
            url = without_credential_names(draft, url, spec.redacted_query)

        plan = Plan(
            ids,
            profile,
            method,
            url or _FAULTY_URL,
            credential_id,
            placeholder,
            profile.timeout_seconds,
            profile.retry,
            profile.reading,
            profile.max_redirects if spec is None or spec.follows_redirects else 0,
        )
        self._add_headers(draft, plan, headers, spec)
        if replace(given, method=None, url="", query=None, headers=None) != _NO_OPTIONS:
            self._add_options(draft, plan, spec)
        return None if url is None else plan

    def _add_options(self, draft: Draft, plan: Plan, spec: CredentialSpec | None) -> None:
        """Replace the profile's defaults with all that the step gives beyond its request's head."""
        given = draft.parameters
        files = self._policy.file.files
        if given.body or given.file or given.files or given.fields or given.body_format:
            _add_body(draft, plan, files)
        if given.timeout_seconds is not None:
            plan.timeout = _timeout(draft, given.timeout_seconds)
        if reading_parameters(given) != NO_READING_PARAMETERS:
            plan.reading = parse_options(draft, files)
        if given.max_redirects is not None:
            plan.max_redirects = _max_redirects(draft, given.max_redirects, spec)
        if given.save_to is not None:
            plan.save_to = draft.faults.attempt(_save_to, draft, plan.method, files)
            plan.max_saved_bytes = given.max_response_bytes or files.max_bytes
        if given.retry:
            plan.retry = plan.retry.amended(given.retry)
        plan.idempotent = given.idempotent is True
        plan.fail_on_error_status = given.fail_on_error_status is not False
        plan.wants_error_body = given.error_body is True
        if (given.paginate or given.poll or given.confirm) and plan.url is not _FAULTY_URL:
            from stepguard.steps.long.planning import plan_loops

            plan.loops = plan_loops(draft, plan, spec, self._policy.headers)
        if draft.ignored:
            plan.ignored = self._names_as_written(draft.ignored)

    def _select_credential(
        self, draft: Draft, credential_id: str | None, placeholder: Placeholder | None, url: Url | None
    ) -> CredentialSpec | None:
        field = "connection_id"
        if placeholder is not None:
            field = member("headers", placeholder.header)
            if credential_id not in (None, placeholder.credential_id):
                message = "A step uses one credential, and connection_id selects another."
                raise invalid(field, "conflict", message)
            credential_id = placeholder.credential_id
        spec = None
        if credential_id is not None:
            origin = None if url is None or url.origin == UNKNOWN_ORIGIN else url.origin
            spec = self._find(credential_id, origin)
            if spec is None:
                raise invalid(field, "unknown_credential", NO_SUCH_CREDENTIAL)
            if placeholder is not None:
                _check_placeholder(placeholder, spec, field)
        declared = draft.parameters.credential_type
        if declared is not None and declared != (spec.kind if spec else "none"):
            message = "Give the type of the credential that connection_id selects, or none without one."
            draft.faults.add("credential_type", "wrong_credential_type", message)
        return spec

    def _add_headers(self, draft: Draft, plan: Plan, headers: Headers, spec: CredentialSpec | None) -> None:
        """Add the step's own headers, the names of those stripped, and of those that carry its key."""
        given = draft.parameters
        wants_key = given.idempotent or given.idempotency_key_header is not None
        key_headers = self._key_headers(draft, spec) if wants_key else []
        if headers:
            reserved = [*spec.header_names, *key_headers] if spec else key_headers
            plan.headers, plan.stripped_headers = checked_headers(
                draft, headers, self._policy.headers, reserved
            )
        if spec is not None and spec.id_header:
            names = [*key_headers, *(name for name, _ in plan.headers)]
            if spec.id_header.lower() not in map(str.lower, names):
                key_headers.append(spec.id_header)
        plan.key_headers = key_headers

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

    def _names_as_written(self, names: list[str]) -> list[str]:
        written = {renaming.to: name for name, renaming in self._renamed.items()}
        return [written.get(name, name) for name in names]

    def _reported(self) -> list[Fault]:
        """List the faults under the step's own names, without those that follow from an undecoded key."""
        undecoded = self._faults[: self._undecoded]
        later = self._faults[self._undecoded :]
        fields = {fault.field.partition(".")[0] for fault in undecoded}
        fields |= {follower for field in fields for follower in _DEPENDENT_FIELDS.get(field, ())}
        label = self.ids.label if self.ids else None
        faults = dict.fromkeys([*undecoded, *(fault for fault in later if fault.field not in fields)])
        return [self._as_written(replace(fault, step=label)) for fault in faults]

    def _as_written(self, fault: Fault) -> Fault:
        for written, renaming in self._renamed.items():
            if fault.field == renaming.to or fault.field.startswith((f"{renaming.to}.", f"{renaming.to}[")):
                message = fault.message + conversion_note(written, renaming)
                return replace(fault, field=written + fault.field.removeprefix(renaming.to), message=message)
        return fault


def _select_profile(step: Step, policy: Policy) -> Profile:
    name = step.profile
    action = step.action_id or step.action
    if action is not None:
        if action not in policy.profiles_by_action:
            field = "action_id" if step.action_id else "action"
            raise invalid(
                field, "unknown_action", f"Expected one of: {', '.join(policy.profiles_by_action)}."
            )
        name = name or policy.profiles_by_action[action]
    profile = policy.profiles.get(name or policy.default_profile)
    if profile is None:
        message = (
            f"This profile is unknown or switched off. In force: {', '.join(policy.profiles) or 'none'}."
        )
        raise invalid("profile", "unknown_profile", message)
    return profile


def _url_below_base(draft: Draft, spec: CredentialSpec | None) -> Url | None:
    """Append a `url` that starts with a slash to `base_url`, which is within the credential's origins."""
    if spec is None or spec.base_url is None:
        message = "The URL must start with https://, unless the step selects a credential with a base_url."
        draft.faults.add("url", "https_required", message)
        return None
    return target_url(draft, spec.base_url.strip().rstrip("/"))


def _check_placeholder(placeholder: Placeholder, spec: CredentialSpec, field: str) -> None:
    if spec.placeholder is None or spec.placeholder[0] != placeholder.header:
        raise invalid(field, "misplaced_secret", "This is not the header that the credential declares.")
    if CONTROL_IN_VALUE.search(placeholder.before + placeholder.after):
        raise invalid(field, "invalid_value", CONTROL_CHARACTER)


def _add_body(draft: Draft, plan: Plan, files: Files) -> None:
    body = draft.faults.attempt(request_body, draft, plan.method, list(plan.headers))
    if body is None:
        return
    plan.headers = [header for header in plan.headers if header[0].lower() != "content-type"]
    if isinstance(body, Attachment):
        plan.attachment = body
        for field, path in body.paths.items():
            draft.faults.attempt(_check_path, path, files.root, field)
    else:
        plan.body = body


def _timeout(draft: Draft, asked: float) -> float:
    limit = draft.profile.max_timeout_seconds
    if draft.profile.longer_timeout == "refuse":
        draft.check_limit("timeout_seconds", asked, limit)
    elif asked > limit:
        draft.ignored.append("timeout_seconds")
    return min(asked, limit)


def _max_redirects(draft: Draft, asked: int, spec: CredentialSpec | None) -> int:
    if spec is not None and not spec.follows_redirects:
        draft.ignored += ["max_redirects"] if asked else []
        return 0
    draft.check_limit("max_redirects", asked, draft.profile.max_redirects)
    return asked


def _save_to(draft: Draft, method: str, files: Files) -> str:
    if method == "HEAD":
        draft.faults.add("save_to", "conflict", "The response to HEAD has no body to save.")
    path = draft.render(render_file_path, draft.parameters.save_to or "", "save_to")
    _check_path(path, files.root, "save_to")
    return path


def _check_path(path: str, root: Path | None, field: str) -> None:
    if root is None:
        raise invalid(field, "no_files_root", "Paths need files.root in the gateway's policy.")
    if len(path) > _MAX_PATH:
        raise invalid(field, "too_long", f"A path may have {_MAX_PATH:,} characters at most.")
    if not PurePosixPath(normpath(root / path)).is_relative_to(normpath(root)):
        raise outside_root(field)
    if "\0" in path or path.rpartition("/")[2] in ("", ".", ".."):
        raise invalid(field, "invalid_value", "Expected the path of a file.")
