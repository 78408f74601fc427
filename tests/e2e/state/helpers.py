import threading

from tests.support.api import reply


class Gate:
    """A reply that waits. `with Gate(answer) as gate` never leaves a server's thread waiting."""

    def __init__(self, answer=None):
        self._answer = reply({"receipt": "r-4711"}) if answer is None else answer
        self._reached, self._opened = threading.Event(), threading.Event()

    def __call__(self, seen):
        self._reached.set()
        self._opened.wait(60)
        return self._answer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()

    def wait_for_request(self):
        assert self._reached.wait(20)

    def open(self):
        self._opened.set()


def write(**changes):
    return {"method": "POST", "body": {"amount": 5}, "operation_id": "pay-1", **changes}


def fate(result):
    """What a runner decides by."""
    error = result.get("error", {})
    return error.get("code"), result["delivery"], error.get("retryable")


def crash(gateway):
    gateway.process.kill()
    gateway.process.wait()
