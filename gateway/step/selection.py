"""Which profile and which credential a step selects."""

from gateway.model.errors import invalid
from gateway.model.http import CONTROL_IN_VALUE
from gateway.model.url import Url
from gateway.policy.credentials import CredentialSpec
from gateway.policy.policy import Policy
from gateway.policy.profiles import DEFAULT_PROFILE, Profile, profiles_by_action
from gateway.step.descriptor import Step
from gateway.step.draft import Draft
from gateway.step.faults import member
from gateway.step.headers import CONTROL_CHARACTER
from gateway.step.placeholders import Placeholder
from gateway.step.target import UNKNOWN_ORIGIN

# One message for three causes, so that a caller cannot learn which credentials others have.
NO_SUCH_CREDENTIAL = "No credential of this name may be used by this caller at this origin."


def select_profile(step: Step, policy: Policy) -> Profile:
    name, action = step.profile, step.action_id or step.action
    if action is not None:
        if action not in profiles_by_action():
            field = "action_id" if step.action_id else "action"
            raise invalid(field, "unknown_action", f"Expected one of: {', '.join(profiles_by_action())}.")
        name = name or profiles_by_action()[action]
    profile = policy.profiles.get(name or DEFAULT_PROFILE)
    if profile is None:
        message = (
            f"This profile is unknown or switched off. In force: {', '.join(policy.profiles) or 'none'}."
        )
        raise invalid("profile", "unknown_profile", message)
    return profile


def select_credential(
    draft: Draft, step: Step, placeholder: Placeholder | None, url: Url | None, policy: Policy, caller: str
) -> CredentialSpec | None:
    credential_id, field = step.connection_id, "connection_id"
    if placeholder is not None:
        field = member("headers", placeholder.header)
        if credential_id not in (None, placeholder.credential_id):
            raise invalid(field, "conflict", "A step uses one credential, and connection_id selects another.")
        credential_id = placeholder.credential_id
    spec = None
    if credential_id is not None:
        origin = None if url is None or url.origin == UNKNOWN_ORIGIN else url.origin
        spec = policy.credential_for(credential_id, caller, origin)
        if spec is None:
            raise invalid(field, "unknown_credential", NO_SUCH_CREDENTIAL)
        if placeholder is not None:
            _check_placeholder(placeholder, spec, field)
    declared = draft.parameters.credential_type
    if declared is not None and declared != (spec.kind if spec else "none"):
        message = "This must be the type of the credential that connection_id selects, or none without one."
        draft.faults.add("credential_type", "wrong_credential_type", message)
    return spec


def _check_placeholder(placeholder: Placeholder, spec: CredentialSpec, field: str) -> None:
    if spec.placeholder is None or spec.placeholder[0] != placeholder.header:
        raise invalid(field, "misplaced_secret", "This is not the header that the credential declares.")
    if CONTROL_IN_VALUE.search(placeholder.before + placeholder.after):
        raise invalid(field, "invalid_value", CONTROL_CHARACTER)
