"""A step can lower a limit, and never raise it."""

from gateway.step.draft import Draft


def lowered[N: (int, float)](draft: Draft, field: str, asked: N | None, most: N) -> N | None:
    if asked is not None and asked > most:
        unit = field.rpartition("_")[2]
        draft.faults.add(
            field, "over_limit", f"The {draft.profile.name} profile allows {most:,.12g} {unit} at most."
        )
    return asked


def timeout_of(draft: Draft) -> float:
    asked, profile = draft.parameters.timeout_seconds, draft.profile
    if asked is None:
        return profile.timeout_seconds
    if profile.longer_timeout == "refuse":
        lowered(draft, "timeout_seconds", asked, profile.max_timeout_seconds)
    return min(asked, profile.max_timeout_seconds)
