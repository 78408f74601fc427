"""A profile is one workflow engine's defaults, limits and output shape. They are data, in `policies/`."""

from collections.abc import Callable
from functools import cache, cached_property
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, defstruct, structs

from gateway.content.reading import ParsingRules, Reading
from gateway.policy.retry import RetryPolicy
from gateway.policy.section import Count, Seconds, Section
from gateway.policy.yaml_document import parse_yaml

POLICIES = Path(__file__).parents[2] / "policies"
DEFAULT_PROFILE = "strict"


class Renaming(Section, frozen=True, kw_only=True):
    """How one of an engine's own fields becomes a parameter."""

    to: str
    divide_by: int = 1
    add: int = 0
    values: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it)


class Profile(Section, frozen=True, kw_only=True, dict=True):
    name: str
    action: str | None = None  # an `action` or `action_id` that selects this profile
    fields: dict[str, Renaming] | None = None

    default_method: str
    methods: tuple[str, ...]
    repeatable_methods: frozenset[str]
    default_body_format: Literal["json", "raw", "json_or_raw"]
    file_implies_format: bool = False
    templated_origin: bool = True
    secret_placeholders: bool = False

    timeout_seconds: float
    max_timeout_seconds: float
    longer_timeout: Literal["refuse", "cap"] = "refuse"
    timeout_covers: Literal["attempt", "step"] = "attempt"
    max_request_bytes: int = 20 * 2**20
    max_file_bytes: int | None = None  # the default for a step, which may go up to max_request_bytes
    max_response_bytes: int = 20 * 2**20
    max_response_header_bytes: int = 64 * 2**10
    keep_response_bytes: int | None = None
    max_redirects: int = 5
    credential_leaving_origin: Literal["drop", "refuse"] = "drop"

    retry: RetryPolicy
    retry_unsent_writes: bool = True
    tls_failure_is_network: bool = False
    implied_key_header: str | None = None

    parsing: ParsingRules
    output: str | dict[str, str]  # one fact of the answer, or a name for each of several
    on_error_status: Literal["status", "output", "http", "body"] = "status"

    @cached_property
    def shape_output(self) -> Callable[[Any], Any]:
        """From an answer's facts to `output`. A Struct leaves out the facts that are UNSET."""
        if isinstance(self.output, str):
            return attrgetter(self.output)
        pick, shape = attrgetter(*self.output.values()), defstruct("Output", list(self.output), gc=False)
        return lambda facts: shape(*pick(facts))

    @cached_property
    def reading(self) -> Reading:
        return Reading(
            rules=self.parsing, max_bytes=self.max_response_bytes, keep_bytes=self.keep_response_bytes
        )


class ProfileChanges(Section, frozen=True, kw_only=True):
    """What an operator may change in a profile."""

    enabled: bool = True
    timeout_seconds: Seconds | None = None
    max_timeout_seconds: Seconds | None = None
    max_request_bytes: Count | None = None
    max_file_bytes: Count | None = None
    max_response_bytes: Count | None = None
    max_response_header_bytes: Count | None = None
    keep_response_bytes: Count | None = None
    max_redirects: Annotated[int, Meta(ge=0, le=50)] | None = None

    def applied_to(self, profile: Profile) -> Profile:
        given = {name: value for name, value in structs.asdict(self).items() if value is not None}
        del given["enabled"]
        most = self.max_timeout_seconds or max(profile.max_timeout_seconds, self.timeout_seconds or 0)
        usual = min(self.timeout_seconds or profile.timeout_seconds, most)
        return structs.replace(profile, **given | {"timeout_seconds": usual, "max_timeout_seconds": most})


@cache
def shipped_profiles() -> dict[str, Profile]:
    return {
        path.stem: msgspec.convert({"name": path.stem, **parse_yaml(path.read_bytes())}, Profile)
        for path in sorted((POLICIES / "profiles").glob("*.yaml"))
    }


@cache
def profiles_by_action() -> dict[str, str]:
    return {profile.action: name for name, profile in shipped_profiles().items() if profile.action}
