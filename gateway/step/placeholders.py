"""`{{secrets.NAME}}` in a header: another way for a step to select a credential."""

import re

from msgspec import Struct

from gateway.model.http import Headers, Request
from gateway.model.values import encode
from gateway.policy.credentials import CredentialSpec
from gateway.step.draft import Draft
from gateway.step.faults import member
from gateway.step.headers import MAX_HEADER_CHARACTERS, TOO_LONG

_PLACEHOLDER = re.compile(r"\{\{\s*+secrets\.([^{}\s]*+)\s*+\}\}")
_MENTION = re.compile(rb"\{\{(?:\s|\\[tnr])*+secrets[.\[]")
_MISPLACED = "A secret may stand only in the value of the header that its credential declares, once."


class Placeholder(Struct, frozen=True):
    """The header's value is `before`, the credential's bare secret, and `after`."""

    credential_id: str
    header: str
    before: str
    after: str

    def framed(self, request: Request, spec: CredentialSpec) -> Request:
        """`request`, which carries the credential, with the step's own text around the secret."""
        assert spec.placeholder is not None
        scheme = spec.placeholder[1]
        headers = [
            (
                name,
                self.before + value.removeprefix(scheme) + self.after
                if name.lower() == self.header
                else value,
            )
            for name, value in request.headers
        ]
        return Request(request.method, request.url, headers, request.body)


def take_placeholder(draft: Draft, headers: Headers) -> Placeholder | None:
    """Removes the header with a placeholder from `headers`, and refuses a secret anywhere else."""
    if not _MENTION.search(encode(draft.parameters)):
        return None
    for field in draft.parameters.__struct_fields__:
        value = getattr(draft.parameters, field)
        if value and field != "headers" and _MENTION.search(encode(value)):
            draft.faults.add(field, "misplaced_secret", _MISPLACED)
    found = None
    for name, value in [pair for pair in headers if _MENTION.search(pair[1].encode())]:
        headers.remove((name, value))
        pieces = _PLACEHOLDER.split(value)
        if len(value) > MAX_HEADER_CHARACTERS:
            draft.faults.add("headers", "too_long", TOO_LONG)
        elif found or len(pieces) != 3 or "{{" in pieces[0] + pieces[2]:
            draft.faults.add(member("headers", name), "misplaced_secret", _MISPLACED)
        else:
            found = Placeholder(pieces[1], name.lower(), pieces[0], pieces[2])
    return found
