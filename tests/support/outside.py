"""Things that tests use but the project does not hold: public test suites and other programs."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM_PATH = f"{ROOT}/.tools/bin:{os.environ['PATH']}:/usr/sbin"
_SUITES = Path(os.environ.get("STEPGUARD_TEST_DATA", ROOT.parent / "shared" / "data"))


def suite(name):
    """The folder of a public test suite; skips the test without it."""
    if not (_SUITES / name).is_dir():
        pytest.skip(f"the public suite {name} is absent: set STEPGUARD_TEST_DATA to the folder that holds it")
    return _SUITES / name


def program(name):
    """The path of a program; skips the test without it, except in CI, which installs them all."""
    path = shutil.which(name, path=PROGRAM_PATH)
    if path is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{name} is not installed: see scripts/install-tools")
    return path
