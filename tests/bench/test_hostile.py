import subprocess
import sys

import pytest

from bench.faults.hostile_ledger import MARK, Ledger
from tests.support.outside import ROOT


@pytest.mark.timeout(300)
def test_a_short_run_finds_nothing():
    command = [sys.executable, "-m", "bench.faults", "hostile", "--steps=10000"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (run.returncode, run.stdout.splitlines()[-1:]) == (0, ["PASSED"]), run.stdout + run.stderr


@pytest.mark.parametrize(
    ("arrivals", "delivery", "audited_as", "finding"),
    [
        (1, "answered", 0, None),
        (2, "unknown", 0, "write 0 arrived 2 times"),
        (1, "not_sent", 0, "step 0 was not_sent, and arrived 1 times"),
        (0, "answered", 0, "step 0 was answered, and arrived 0 times"),
        (1, "answered", 7, "steps 7 and 0 share a result"),
        (1, "answered", None, "step 0 has no audit record"),
    ],
)
def test_the_ledger_notices_each_disagreement(arrivals, delivery, audited_as, finding):
    ledger = Ledger()
    step = ledger.new_step(is_write=True)
    for _ in range(arrivals):
        ledger.arrived(step)
    ledger.told(step, "ok", delivery)
    ledger.result("id", step)
    if audited_as is not None:
        ledger.record("id", audited_as)
    ledger.settle()
    assert ledger.findings == ([finding] if finding else [])


def test_the_ledger_notices_a_secret():
    ledger = Ledger()
    ledger.search("a result", f"Bearer header{MARK}x1x".encode())
    assert ledger.findings == ["a secret is in a result"]
