"""Follow one call through its submissions: read each response, then wait or raise."""

import json
import random
from contextlib import suppress
from decimal import Decimal
from time import monotonic
from typing import cast

import httpx

from stepguard_client.repeats import Failure, Step, may_repeat
from stepguard_client.results import Delivery, Document, Result, StepguardError

_FIRST_DELAY_SECONDS = 0.25
_MAX_DELAY_SECONDS = 4
# The gateway has already retried the provider's failures, as often as the step allows.
_GATEWAY_CODES = ("shutting_down", "overloaded")
_SENTENCES: dict[Delivery, str] = {
    "not_sent": "Nothing was sent.",
    "unknown": "The request may have been carried out.",
    "answered": "The request was sent and answered.",
}


class Submissions:
    """The submissions of one step. Both clients send them, and leave every decision to this class."""

    def __init__(self, step: Step, durable_journal: bool, retry_seconds: float) -> None:
        self._step = step
        self._durable_journal = durable_journal
        self._retry_seconds = retry_seconds
        self._delivery: Delivery = "not_sent"
        self._delay = _FIRST_DELAY_SECONDS
        self._deadline: float | None = None

    def wait_after(self, failure: Failure) -> float:
        """Give the seconds to wait before the next submission. Raises StepguardError if there is none."""
        if failure.delivery != "not_sent":  # a refusal says nothing about the submissions before it
            self._delivery = failure.delivery
        if self._deadline is None:
            self._deadline = monotonic() + self._retry_seconds
        wait = max(failure.retry_after_seconds or 0, random.uniform(self._delay / 2, self._delay))
        self._delay = min(2 * self._delay, _MAX_DELAY_SECONDS)
        retryable = may_repeat(self._step, failure, self._durable_journal)
        if retryable and _is_gateway_away(failure) and monotonic() + wait < self._deadline:
            return wait
        raise as_error(failure, self._delivery, retryable)


def _is_gateway_away(failure: Failure) -> bool:
    if failure.result is not None:
        return failure.code in _GATEWAY_CODES
    return failure.code != "gateway_timeout"  # the caller's time is used up


def as_error(failure: Failure, delivery: Delivery, retryable: bool) -> StepguardError:
    """Make the exception for a call's last failure."""
    message = failure.message
    if delivery != failure.delivery:
        message = f"{message} That is about the last submission. An earlier one may have been carried out."
    return StepguardError(
        f"{failure.code}: {message}",
        code=failure.code,
        delivery=delivery,
        retryable=retryable,
        retry_after_seconds=failure.retry_after_seconds,
        result=failure.result,
        problem=failure.problem,
    )


def read_result(response: httpx.Response | httpx.RequestError) -> Result | Failure:
    """Give the result of a step that is ok, or else how the submission failed."""
    document = read_document(response)
    if isinstance(document, Failure):
        return document
    if not document.keys() >= {"ok", "request_id", "delivery"}:
        return _foreign(200)
    result = cast(Result, document)
    if result["ok"]:
        return result
    error = result["error"]
    wait = error.get("retry_after_seconds")
    return Failure(error["code"], error["message"], result["delivery"], wait, result=result)


def read_document(response: httpx.Response | httpx.RequestError) -> Document | Failure:
    """Give the JSON of a 200, or else how the request failed."""
    if isinstance(response, httpx.RequestError):
        return _without_response(response)
    document = None
    with suppress(ValueError, RecursionError):
        document = json.loads(response.content, parse_int=_whole_number)
    if not isinstance(document, dict):
        return _foreign(response.status_code)
    if response.status_code == 200:
        return document
    is_problem = response.headers.get("content-type") == "application/problem+json"
    if not (is_problem and document.keys() >= {"status", "code", "detail", "request_id"}):
        return _foreign(response.status_code)
    faults = [f"{fault['field']}: {fault['message']}" for fault in document.get("errors", ())]
    wait = response.headers.get("retry-after", "")
    return Failure(
        document["code"],
        " ".join([document["detail"], *faults]),
        "unknown" if response.status_code == 500 else "not_sent",  # a bug can come after the send
        int(wait) if wait.isdecimal() else None,
        problem=document,
    )


def _whole_number(digits: str) -> int | Decimal:
    """`int` refuses more than 4,300 digits, and the step's result would be lost for one such number."""
    try:
        return int(digits)
    except ValueError:
        return Decimal(digits)


def _without_response(error: httpx.RequestError) -> Failure:
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        cause = str(error) or "no connection in time"
        return _own("gateway_unreachable", f"The gateway cannot be reached ({cause}).", "not_sent")
    if isinstance(error, httpx.TimeoutException):
        return _own("gateway_timeout", "The gateway did not respond within `timeout`.", "unknown")
    return _own("gateway_lost", "The connection to the gateway ended before its response did.", "unknown")


def _foreign(status: int) -> Failure:
    """A proxy in between can give any status, 503 too, after it has passed the step on."""
    return _own("gateway_lost", f"Status {status} came without a Stepguard response.", "unknown")


def _own(code: str, cause: str, delivery: Delivery) -> Failure:
    return Failure(code, f"{cause} {_SENTENCES[delivery]}", delivery)
