"""From what a client sent to what may leave."""

from base64 import b64decode

from msgspec import Struct

from stepguard.credentials.spec import CredentialSpec
from stepguard.errors import Code, ProblemError, StepError
from stepguard.messages import CONTROL_CHARACTER, CONTROL_IN_VALUE, METHODS_WITH_BODY, TOKEN, Headers
from stepguard.policy.policy import Policy, fold
from stepguard.policy.rules import Rule
from stepguard.runtime.context import CredentialLookup
from stepguard.steps.planner import NO_SUCH_CREDENTIAL
from stepguard.url import Origin, Url, UrlError, parse_origin, parse_url

SELECTOR = "stepguard-connection"

_REFUSED_METHODS = frozenset({"CONNECT", "TRACE", "TRACK"})  # the last two echo the credential
_TIED_TO_CONNECTION = ("ntlm", "negotiate")  # RFC 4559, section 6


class Head(Struct, gc=False):
    """A request as it arrived. `scheme` and `authority` are empty if its target is only a path."""

    method: str
    scheme: str
    authority: str
    path: str
    headers: Headers
    by_name: dict[str, str]  # lower case, with repeats joined
    length: int | None  # of the body; None if it was not declared

    def __repr__(self) -> str:
        return "Head()"

    @property
    def wants_websocket(self) -> bool:
        return self.by_name.get("upgrade", "").lower() == "websocket" and (self.method, self.length) == (
            "GET",
            0,
        )


class Target(Struct, frozen=True):
    """What a CONNECT asked for. Its token and credential are judged again for each request inside."""

    origin: Origin
    head: Head


def read_head(method: str, scheme: str, authority: str, path: str, headers: Headers, has_body: bool) -> Head:
    """For a request whose header names and framing are known to be well formed."""
    by_name: dict[str, str] = {}
    for name, value in headers:
        if CONTROL_IN_VALUE.search(value):
            raise malformed(CONTROL_CHARACTER)
        name = name.lower()
        joint = "; " if name == "cookie" else ", "  # RFC 9113, section 8.2.3
        by_name[name] = f"{by_name[name]}{joint}{value}" if name in by_name else value
    if not TOKEN.fullmatch(method):
        raise malformed("The method is malformed.")
    if by_name.get("transfer-encoding", "chunked").lower() != "chunked":
        raise malformed("The only Transfer-Encoding that is taken is chunked.")
    length = int(by_name["content-length"]) if "content-length" in by_name else None if has_body else 0
    return Head(method.upper(), scheme, authority, path, headers, by_name, length)


def malformed(detail: str) -> ProblemError:
    return ProblemError(400, "not_http", detail)


def caller_token(head: Head) -> str | None:
    """From `Bearer TOKEN`, or from Basic as `ANY-NAME:TOKEN` or `TOKEN:`."""
    scheme, _, value = head.by_name.get("proxy-authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            user, _, password = b64decode(value).decode().partition(":")
        except ValueError:
            return None
        return password or user
    return value.strip() if scheme.lower() == "bearer" else None


def origin_of(authority: str) -> Origin:
    try:
        return parse_origin(authority)
    except UrlError as error:
        raise ProblemError(400, error.code, str(error)) from None


def url_of(head: Head, connected_to: Origin | None) -> Url:
    """`connected_to` is the CONNECT target, if there was one."""
    if head.scheme not in ("", "https"):
        raise StepError(Code.HTTPS_REQUIRED, "Only https may be called.")
    if head.method == "CONNECT":
        raise _refused("A CONNECT inside another is refused.")
    if not (head.path.startswith("/") and (connected_to or head.authority)):
        raise malformed("This port is a proxy, for HTTPS_PROXY. A request names an https URL with a path.")
    try:
        return parse_url(f"{connected_to or origin_of(head.authority)}{head.path}")
    except UrlError as error:
        raise ProblemError(400, error.code, str(error)) from None


def check_request(head: Head, origin: Origin) -> None:
    """What no policy can allow."""
    if head.method in _REFUSED_METHODS:
        raise _refused(f"{head.method} is refused.")
    for named in (head.authority, head.by_name.get("host")):
        if named and not _is_origin(named, origin):
            raise _refused("The Host differs from the host that was connected to.")


def check_server_name(name: str | None, origin: Origin, is_tunnel: bool) -> None:
    """Without a name, a tunnel would reach whichever site is the default at a shared address."""
    if name is None and (origin.literal or not is_tunnel):
        return
    if not (name and _is_origin(f"{name}:{origin.port}", origin)):
        raise _refused("The TLS server name differs from the CONNECT target.")


def has_one_verdict(policy: Policy, caller: str, origin: Origin) -> bool:
    """Whether every request to `origin` is judged alike, whatever its method and path."""
    for rule in policy.rules.rules_for(caller, origin.host, origin.port):
        if not rule.observe:
            return not (rule.methods or rule.paths)
    return True


async def usable_credential(credentials: CredentialLookup, credential_id: str, origin: Origin) -> str:
    if await credentials.find(credential_id, origin) is None:
        raise ProblemError(403, "unknown_credential", NO_SUCH_CREDENTIAL)
    return credential_id


def outgoing_headers(
    head: Head, policy: Policy, rule: Rule | None, spec: CredentialSpec | None, request_id: str
) -> Headers:
    headers, _ = policy.headers.strip(head.headers)
    if rule is not None and rule.client_auth == "pass":
        headers += [(name, head.by_name[name.lower()]) for name in _own_logins(head)]
    if head.wants_websocket:
        if spec is not None:
            raise _refused("A WebSocket takes no credential: it could echo it unseen.")
        headers += [("Connection", "Upgrade"), ("Upgrade", "websocket")]
    if spec is None:
        return headers
    if "aws-chunked" in head.by_name.get("content-encoding", "") and spec.kind == "aws_sigv4":
        advice = "Set AWS_REQUEST_CHECKSUM_CALCULATION=when_required."
        raise ProblemError(400, "not_signable", f"An aws-chunked body cannot be signed again. {advice}")
    taken = {"accept-encoding", "accept-charset", *map(fold, spec.header_names)}
    headers = [header for header in headers if fold(header[0]) not in taken]
    headers.append(("Accept-Encoding", "identity"))  # so that redaction keeps the response's length
    if spec.id_header and spec.id_header.lower() not in head.by_name:
        headers.append((spec.id_header, request_id))
    return headers


def taints_connection(head: Head, rule: Rule | None) -> bool:
    """Whether the connection that carries this request is unfit for anyone else's."""
    if head.wants_websocket:
        return True
    if head.method not in METHODS_WITH_BODY and head.length != 0:
        return True  # some servers leave such a body unread, and take it for the next request
    is_passed = rule is not None and rule.client_auth == "pass"
    return is_passed and head.by_name.get("authorization", "").lower().startswith(_TIED_TO_CONNECTION)


def _refused(message: str) -> StepError:
    """No rule explains it, so the audit record needs the words too."""
    return StepError(Code.POLICY_DENIED, message, cause=message)


def _own_logins(head: Head) -> list[str]:
    return [name for name in ("Authorization", "Cookie") if name.lower() in head.by_name]


def _is_origin(authority: str, origin: Origin) -> bool:
    try:
        return parse_origin(authority) == origin
    except UrlError:
        return False
