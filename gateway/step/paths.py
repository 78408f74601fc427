"""What can be said of a path on the volume without looking. The engine follows its links later."""

from os.path import normpath
from pathlib import Path, PurePosixPath

from gateway.model.errors import InvalidStepError, invalid

_LONGEST_PATH = 4096


def check_path(path: str, root: Path | None, field: str) -> None:
    if root is None:
        raise invalid(field, "no_files_root", "Paths need files.root in the gateway's policy.")
    if len(path) > _LONGEST_PATH:
        raise invalid(field, "too_long", f"A path may have {_LONGEST_PATH:,} characters at most.")
    if not PurePosixPath(normpath(root / path)).is_relative_to(normpath(root)):
        raise outside_root(field)
    if "\0" in path or path.rpartition("/")[2] in ("", ".", ".."):
        raise invalid(field, "invalid_value", "Expected the path of a file.")


def outside_root(field: str) -> InvalidStepError:
    return invalid(field, "outside_root", "The path must name a file inside this caller's files root.")
