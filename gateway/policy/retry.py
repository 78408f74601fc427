"""Retry settings, as a profile or a step writes them, and once every gap is filled."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from gateway.policy.section import Section

Backoff = Literal["fixed", "exponential", "exponential_jitter"]
_STATUS = "A status from 300 to 599, or a class such as 5XX."
_Status = (
    Annotated[int, Meta(ge=300, le=599)]
    | Annotated[str, Meta(pattern=r"^[3-5]([0-9]{2}|[Xx]{2})$", max_length=3, description=_STATUS)]
)
_Delay = Annotated[float, Meta(ge=0, le=3600)]


class RetrySettings(Section, frozen=True, kw_only=True, omit_defaults=True):
    max_attempts: Annotated[int, Meta(ge=1, le=100)] | None = None
    on_status: Annotated[tuple[_Status, ...], Meta(max_length=300)] | None = None
    on_network_error: bool | None = None
    backoff: Backoff | None = None
    delay_seconds: _Delay | None = None
    multiplier: Annotated[float, Meta(ge=1, le=100)] | None = None
    max_delay_seconds: _Delay | None = None
    window_seconds: Annotated[float, Meta(ge=1, le=3600)] | None = None


class RetryPolicy(Struct, frozen=True, kw_only=True):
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
