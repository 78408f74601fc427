"""A redirect is a new request, built here and then checked like the first."""

from urllib.parse import unquote_plus

from stepguard.credentials.credential import Credential
from stepguard.errors import Code, StepError
from stepguard.messages import Request
from stepguard.url import Url, UrlError, resolve_reference

REDIRECTS = frozenset({301, 302, 303, 307, 308})

_CONTENT_HEADERS = frozenset(
    {"content-type", "content-encoding", "content-language", "content-location", "content-disposition"}
    | {"content-range", "content-md5", "content-digest"}
)


def redirected(request: Request, status: int, location: str, credential: Credential | None) -> Request:
    """Build the request that follows a redirect.

    `request` is without its credential. `credential` is the step's, even once it has been dropped.
    """
    url = _destination(request.url, location, credential)
    method = request.method
    headers = request.headers
    body = request.body
    # RFC 9110, sections 15.4.2 to 15.4.4
    if (status == 303 and method != "HEAD") or (status in (301, 302) and method == "POST"):
        if status != 303 and body and _has_only_moved(request.url, url):
            message = f"The URL has moved ({status}). Following would drop the POST's body. Use the new URL."
            raise StepError(Code.REDIRECT_REFUSED, message, cause=f"moved to {url.origin}")
        method = "GET"
        body = b""
        headers = [header for header in headers if header[0].lower() not in _CONTENT_HEADERS]
    if url.origin != request.url.origin:
        headers = [header for header in headers if _may_leave_origin(header[0].lower(), bool(body))]
    return Request(method, url, headers, body)


def _destination(base: Url, location: str, credential: Credential | None) -> Url:
    try:
        url = resolve_reference(base, location)
    except UrlError as error:
        if location.lower().startswith("http:"):
            raise StepError(Code.HTTPS_REQUIRED, "The server redirected to plain http.") from None
        message = "The redirect's Location is malformed, is not https, or holds a user name."
        raise StepError(Code.REDIRECT_REFUSED, message, cause=error.code) from None
    if credential is None:
        return url
    for name, value in credential.placement.query:
        url = url.without_pair(name, value)
    # The host is searched as the server wrote it, since parsing folds its case.
    texts = (str(url), location.partition("?")[0], unquote_plus(url.target))
    if any(credential.redactor.contains(text.encode(errors="surrogateescape")) for text in texts):
        raise StepError(Code.REDIRECT_REFUSED, "The redirect's Location holds the credential.")
    return url


def _has_only_moved(old: Url, new: Url) -> bool:
    """Another host or a final slash is a server correcting the URL, and not showing the POST's result."""
    return old.path.rstrip("/") == new.path.rstrip("/") and (old.origin, old.path) != (new.origin, new.path)


def _may_leave_origin(name: str, has_body: bool) -> bool:
    is_content = has_body and name in _CONTENT_HEADERS
    return is_content or name in ("accept", "user-agent", "range") or name.startswith("accept-")
