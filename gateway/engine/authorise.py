"""The one decision that every hop passes, on every door."""

from gateway.engine.snapshot import Snapshot
from gateway.model.errors import Code, StepError
from gateway.model.url import Url
from gateway.outbound.guard import Addresses
from gateway.policy.rules import Rule
from gateway.telemetry.record import Hop, Record


async def authorise(
    snapshot: Snapshot, caller: str, url: Url, hop: Hop, record: Record
) -> tuple[Rule | None, Addresses]:
    """The rule that allows the hop and the addresses that it may use. Raises if there are none."""
    verdict = snapshot.policy.rules.judge(caller, hop.method, url)
    hop.rule = record.rule = verdict.name
    if verdict.observed:
        record.observed_denial = verdict.observed
    # Rules come first: even a DNS query for a denied host could carry data out.
    if not verdict.allowed:
        by = f"The rule {verdict.name} denies" if verdict.rule else "No rule allows"
        raise StepError(Code.POLICY_DENIED, f"{by} this request.")
    return verdict.rule, await snapshot.guard.check(url.origin, caller)
