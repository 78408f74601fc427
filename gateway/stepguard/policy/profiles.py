"""A profile is one workflow engine's defaults, limits and output shape. They are data, in `policies/`."""

from collections.abc import Callable
from functools import cache, cached_property
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, defstruct, structs

from stepguard.bodies.options import ParseOptions, ParsingRules
from stepguard.policy.yaml_document import parse_yaml
from stepguard.section import Section

Backoff = Literal["fixed", "exponential", "exponential_jitter"]
_STATUS = "A status from 300 to 599, or a class such as 5XX."
_Status = (
    Annotated[int, Meta(ge=300, le=599)]
    | Annotated[str, Meta(pattern=r"^[3-5]([0-9]{2}|[Xx]{2})$", max_length=3, description=_STATUS)]
)
_Delay = Annotated[float, Meta(ge=0, le=3600)]


class RetrySettings(Section, frozen=True, kw_only=True, omit_defaults=True):
    """A step's `retry`. What is left unset comes from the profile."""

    max_attempts: Annotated[
        Annotated[int, Meta(ge=1, le=100)] | None, Meta(description="The most attempts, with the first.")
    ] = None
    on_status: Annotated[
        Annotated[tuple[_Status, ...], Meta(max_length=300)] | None,
        Meta(description="Statuses to retry, or classes such as 5XX."),
    ] = None
    on_network_error: Annotated[bool | None, Meta(description="Whether network failures are retried.")] = None
    backoff: Annotated[Backoff | None, Meta(description="How the delay grows.")] = None
    delay_seconds: Annotated[_Delay | None, Meta(description="The first delay.")] = None
    multiplier: Annotated[
        Annotated[float, Meta(ge=1, le=100)] | None, Meta(description="The growth of an exponential delay.")
    ] = None
    max_delay_seconds: Annotated[_Delay | None, Meta(description="The longest delay.")] = None
    window_seconds: Annotated[
        Annotated[float, Meta(ge=1, le=3600)] | None,
        Meta(description="The time for all attempts, from the first send."),
    ] = None


class RetryPolicy(Struct, frozen=True, kw_only=True):
    """The retry settings in force: the profile's, amended by the step's."""

    max_attempts: int | None = 3  # None: only the window ends the attempts
    on_status: tuple[int | str, ...] = ()
    on_network_error: bool = False
    backoff: Backoff = "exponential"
    delay_seconds: float = 1
    multiplier: float = 2
    max_delay_seconds: float = 30
    window_seconds: float | None = None

    def amended(self, settings: RetrySettings) -> "RetryPolicy":
        given = {name: value for name, value in structs.asdict(settings).items() if value is not None}
        # A step that asks for a long delay, and names no longest, means that delay.
        given.setdefault("max_delay_seconds", max(self.max_delay_seconds, settings.delay_seconds or 0))
        return structs.replace(self, **given)

    def covers(self, status: int) -> bool:
        names = (str(status), f"{status // 100}XX")
        return any(str(listed).upper() in names for listed in self.on_status)


POLICIES = Path(__file__).parents[1] / "policies"
DEFAULT_PROFILE = "strict"

# What `output` can pick from a response.
OutputField = Literal[
    "status",
    "reason",
    "is_success",
    "headers",
    "content_type",
    "size",
    "body",
    "duration_ms",
    "rows",
    "content_encoding",
    "parsed.format",
    "parsed.text",
    "parsed.columns",
    "parsed.row_count",
    "parsed.page_count",
    "parsed.content",
]


class Renaming(Section, frozen=True, kw_only=True):
    """How one of an engine's own fields becomes a parameter."""

    to: str
    divide_by: Annotated[int, Meta(ge=1, le=10**9)] = 1
    add: Annotated[int, Meta(ge=-(10**9), le=10**9)] = 0
    values: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it)

    @property
    def changes_number(self) -> bool:
        return self.add != 0 or self.divide_by != 1


class Profile(Section, frozen=True, kw_only=True, dict=True):
    """One profile, whole. docs/profiles.md describes each key."""

    name: str
    action: str | None = None  # an `action` or `action_id` that selects this profile
    fields: dict[str, Renaming] | None = None

    default_method: str
    methods: tuple[str, ...]
    repeatable_methods: frozenset[str]
    body_on_get: Literal["drop", "send"] = "drop"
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
    output: OutputField | dict[str, OutputField]  # one field of the response, or a name for each of several
    on_error_status: Literal["status", "output", "http", "body"] = "status"

    @cached_property
    def shape_output(self) -> Callable[[Any], Any]:
        """The function that makes `output` from a response's fields. It leaves out those that are UNSET."""
        if isinstance(self.output, str):
            return attrgetter(self.output)
        pick = attrgetter(*self.output.values())
        keys = {f"field{number}": key for number, key in enumerate(self.output)}  # a key may be any text
        shape = defstruct("Output", list(keys), rename=keys, gc=False)
        if len(keys) == 1:  # then attrgetter gives no tuple
            return lambda response: shape(pick(response))
        return lambda response: shape(*pick(response))

    @cached_property
    def reading(self) -> ParseOptions:
        return ParseOptions(
            rules=self.parsing, max_bytes=self.max_response_bytes, keep_bytes=self.keep_response_bytes
        )


@cache
def shipped_profiles() -> dict[str, Profile]:
    return {
        path.stem: msgspec.convert({"name": path.stem, **parse_yaml(path.read_bytes())}, Profile)
        for path in sorted((POLICIES / "profiles").glob("*.yaml"))
    }


@cache
def profiles_by_action() -> dict[str, str]:
    return {profile.action: name for name, profile in shipped_profiles().items() if profile.action}
