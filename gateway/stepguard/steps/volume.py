"""Paths and files on the shared volume. All of this blocks, so it runs in threads.

A path is resolved first, so that links which stay inside the root work. It is then opened one name at a
time without following links, so that a link swapped in meanwhile leads nowhere.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from stepguard.bodies.uploads import CHUNK_BYTES
from stepguard.errors import Code, StepError
from stepguard.policy.policy import Policy
from stepguard.steps.draft import outside_root
from stepguard.url import escape

_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
FILE_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK  # without O_NONBLOCK, opening a named pipe would wait for ever


class VolumePath:
    """A path that is known to lie inside one caller's part of the volume."""

    def __init__(self, policy: Policy, caller: str, path: str, field: str) -> None:
        assert policy.file.files.root is not None
        self.written = path
        self.field = field
        self._root = Path(os.path.realpath(policy.file.files.root))
        own = self._root / escape(caller).replace(".", "%2E") if policy.file.callers else self._root
        target = Path(os.path.realpath(own / path))
        if target == own or not target.is_relative_to(own):
            raise outside_root(field)
        *self._folders, self.name = target.relative_to(self._root).parts

    def open_folder(self, create: bool = False) -> int:
        """Open the folder that holds the file, and give its descriptor."""
        folder = os.open(self._root, _FOLDER_FLAGS)
        for name in self._folders:
            try:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                inner = os.open(name, _FOLDER_FLAGS, dir_fd=folder)
            finally:
                os.close(folder)
            folder = inner
        return folder


class VolumeFile:
    """A file to upload. It can be read many times, for as long as it stays as it was found."""

    def __init__(self, location: VolumePath) -> None:
        """Blocks."""
        self._location = location
        with self._open() as file:
            self._version = _version(file)

    def __len__(self) -> int:
        return self._version[0]

    def read(self) -> Iterator[bytes]:
        """Give the file in chunks. Blocks. Raises StepError in place of a chunk that met a change."""
        with self._open() as file:
            for start in range(0, len(self), CHUNK_BYTES):
                chunk = file.read(CHUNK_BYTES)
                if len(chunk) != min(len(self) - start, CHUNK_BYTES) or _version(file) != self._version:
                    raise file_changed()
                yield chunk
            if file.read(1):
                raise file_changed()

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        with failing_as("read", f"The file of {self._location.field}"), ExitStack() as stack:
            folder = self._location.open_folder()
            stack.callback(os.close, folder)
            descriptor = os.open(self._location.name, os.O_RDONLY | FILE_FLAGS, dir_fd=folder)
            stack.callback(os.close, descriptor)
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise StepError(Code.FILE_UNAVAILABLE, f"{self._location.field} is not a regular file.")
            yield stack.enter_context(open(descriptor, "rb", closefd=False))


def _version(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def file_changed() -> StepError:
    message = "The file changed while it was being read. Upload it only once it is complete."
    return StepError(Code.FILE_UNAVAILABLE, message)


@contextmanager
def failing_as(verb: str, what: str = "The file") -> Iterator[None]:
    """Turn the block's OSError into a step's error."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno or errno.EIO).lower()
        raise StepError(Code.FILE_UNAVAILABLE, f"{what} cannot be {verb}: {reason}.") from None
