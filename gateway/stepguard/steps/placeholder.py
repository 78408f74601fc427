"""Find `{{secrets.NAME}}` in one of a step's headers, and refuse it anywhere else."""

import re

from msgspec import Struct

from stepguard.credentials.spec import CredentialSpec
from stepguard.json_values import encode
from stepguard.messages import Headers, Request
from stepguard.steps.draft import Draft, refuse_long_headers
from stepguard.validation import member

_PLACEHOLDER = re.compile(r"\{\{\s*+secrets\.([^{}\s]*+)\s*+\}\}")
_MENTION = re.compile(rb"\{\{(?:\s|\\[tnr])*+secrets[.\[]")
_SLICE = 2**19
_MISPLACED = "A secret may stand only in the value of the header that its credential declares, once."


class Placeholder(Struct, frozen=True):
    """A header written as `before{{secrets.NAME}}after`. The credential's bare secret goes in the middle."""

    credential_id: str
    header: str
    before: str
    after: str

    def framed(self, request: Request, spec: CredentialSpec) -> Request:
        """Put the step's own text around the secret, in a request that already carries the credential."""
        assert spec.placeholder is not None
        headers = list(request.headers)
        for index, (name, value) in enumerate(headers):
            if name.lower() == self.header:
                headers[index] = (name, self.before + value.removeprefix(spec.placeholder[1]) + self.after)
        return Request(request.method, request.url, headers, request.body)


def split_placeholder(draft: Draft, headers: Headers) -> tuple[Headers, Placeholder | None]:
    """Separate the header with a placeholder from the others, and refuse a secret anywhere else."""
    if not _mentions_secret(draft.parameters):
        return headers, None
    for field in draft.parameters.__struct_fields__:
        value = getattr(draft.parameters, field)
        if value and field != "headers" and _mentions_secret(value):
            draft.faults.add(field, "misplaced_secret", _MISPLACED)
    if refuse_long_headers(draft, headers):
        return [], None
    others = []
    found = None
    for name, value in headers:
        pieces = _PLACEHOLDER.split(value)
        if not _mentions_secret(value):
            others.append((name, value))
        elif found or len(pieces) != 3 or "{{" in pieces[0] + pieces[2]:
            draft.faults.add(member("headers", name), "misplaced_secret", _MISPLACED)
        else:
            found = Placeholder(pieces[1], name.lower(), pieces[0], pieces[2])
    return others, found


def _mentions_secret(value: object) -> bool:
    """Search the value's JSON in overlapping slices, so that other threads can run."""
    data = encode(value)
    return any(_MENTION.search(data, at, at + _SLICE + 1024) for at in range(0, len(data), _SLICE))
