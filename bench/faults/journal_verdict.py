"""Holds what runners were told against what the API logged. No I/O."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Arrival:
    write: int
    submission: int
    at: float
    status: int | None  # None if the API hung up instead of answering


@dataclass(frozen=True)
class Submission:
    write: int
    number: int
    began: float
    status: int | None  # the gateway's; None if it did not answer
    answer: dict[str, Any]

    @property
    def kind(self) -> str:
        if self.status == 200:
            return str(self.answer["delivery"])
        return "no answer" if self.status is None else f"status {self.status}"


def duplicates(arrivals: list[Arrival]) -> list[str]:
    return [
        f"write {write} arrived {len(its)} times"
        for write, its in _by_write(arrivals).items()
        if len(its) > 1
    ]


def disagreements(submissions: list[Submission], arrivals: list[Arrival]) -> list[str]:
    by_write = _by_write(arrivals)
    return [
        f"submission {each.number} of write {each.write} ({each.kind}): {fault}"
        for each in submissions
        for fault in _faults(each, by_write[each.write])
    ]


def _faults(submission: Submission, arrivals: list[Arrival]) -> Iterator[str]:
    kind, answer = submission.kind, submission.answer
    if kind not in ("answered", "unknown", "not_sent", "no answer", "status 503"):
        yield "nothing in this run calls for that"
    if kind in ("not_sent", "status 503") and any(each.submission == submission.number for each in arrivals):
        yield "it arrived"
    if kind == "not_sent" and any(each.at < submission.began for each in arrivals):
        yield "an earlier submission had arrived"
    if kind != "not_sent" and answer.get("error", {}).get("retryable"):
        yield "it is called retryable"
    if kind == "answered":
        told = answer["output"] if answer["ok"] else answer["error"]
        if not any(each.status is not None and each.status == told.get("status") for each in arrivals):
            yield "the API gave no such answer"
        if answer["ok"] and told["body"] != {"write": submission.write}:
            yield "it has another write's body"


def _by_write(arrivals: list[Arrival]) -> defaultdict[int, list[Arrival]]:
    grouped = defaultdict(list)
    for arrival in arrivals:
        grouped[arrival.write].append(arrival)
    return grouped
