"""Makes a request's body of files on the volume. A large body streams, and is checked as it leaves."""

from collections.abc import AsyncIterator, Iterator
from hashlib import sha256

from msgspec import Struct

from stepguard.bodies.encode import Body
from stepguard.bodies.uploads import CHUNK_BYTES, Layout
from stepguard.errors import Code, StepError
from stepguard.runtime.context import RequestContext
from stepguard.steps.plan import Plan
from stepguard.steps.volume import VolumeFile, VolumePath, file_changed

_MAX_HELD_BYTES = 2**20  # a larger upload streams
_STREAMING_BYTES = 4 * CHUNK_BYTES  # what a streaming upload holds at most
_MIN_HELD_BACK_BYTES = 2**16


class _StreamedUpload(Struct, frozen=True):
    """A body that is read from the volume each time. Its hash is the one that the journal keeps."""

    context: RequestContext
    layout: Layout
    sha256: str

    def __len__(self) -> int:
        return self.layout.size

    async def chunks(self) -> AsyncIterator[bytes]:
        chunks = _verified(self.layout, self.sha256)
        while chunk := await self.context.run_on_disk(next, chunks, b""):
            yield chunk


async def read_upload(context: RequestContext, plan: Plan) -> Body:
    """Make the body of a step's files. A large one is only hashed here, and streams later."""
    attachment = plan.attachment
    assert attachment is not None
    policy = context.snapshot.policy
    files = {}
    for parameter, path in attachment.paths.items():
        location = await context.run_on_disk(VolumePath, policy, context.caller, path, parameter)
        files[parameter] = file = await context.run_on_disk(VolumeFile, location)
        if len(file) > attachment.max_bytes:
            raise _too_large(f"The file of {parameter}", attachment.max_bytes, "max_file_bytes")
    size = sum(map(len, files.values()))
    request_limit = plan.profile.max_request_bytes
    is_raised = attachment.max_bytes > request_limit  # only the step's own max_file_bytes can be
    if is_raised and size > (volume_limit := max(policy.file.files.max_bytes, request_limit)):
        raise _too_large("The upload", volume_limit, "files.max_bytes")
    context.reservation.take(min(size, _STREAMING_BYTES))
    layout = await context.run_on_disk(attachment.lay_out, files)
    context.record.request_bytes = layout.size
    if not is_raised and layout.size > request_limit:
        raise _too_large("With the file in it, the request body", request_limit, "max_request_bytes")
    if size <= _MAX_HELD_BYTES:
        return Body(await context.run_on_disk(b"".join, layout.read()), layout.content_type)
    digest = await context.run_on_disk(_hash, layout)
    return Body(_StreamedUpload(context, layout, digest), layout.content_type)


def _hash(layout: Layout) -> str:
    digest = sha256()
    for chunk in layout.read():
        digest.update(chunk)
    return digest.hexdigest()


def _verified(layout: Layout, expected: str) -> Iterator[bytes]:
    """Hold back the end until the hash is right. A file can change and keep its size and time."""
    digest = sha256()
    held: list[bytes] = []
    unread = layout.size
    for chunk in layout.read():
        digest.update(chunk)
        unread -= len(chunk)
        if unread >= _MIN_HELD_BACK_BYTES:
            yield chunk
        else:
            held.append(chunk)
    if digest.hexdigest() != expected:
        raise file_changed()
    yield b"".join(held)


def _too_large(what: str, limit: int, setting: str) -> StepError:
    return StepError(Code.REQUEST_TOO_LARGE, f"{what} exceeds the limit of {limit:,} bytes ({setting}).")
