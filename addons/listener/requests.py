"""Turns a client's bytes into requests, without I/O. llhttp does the parsing."""

import httptools

from gateway.model.errors import ProblemError

MAX_HEAD_BYTES = 64 * 2**10

_FRAMING = (b"content-length", b"transfer-encoding")


class Incoming:
    """A request whose head has arrived, or whose `problem` says why it never will."""

    def __init__(self) -> None:
        self.method = self.target = b""
        self.headers: dict[bytes, bytes] = {}
        self.chunks: list[bytes] = []
        self.complete = self.keep_alive = False
        self.problem: ProblemError | None = None

    @property
    def path(self) -> bytes:
        return self.target.partition(b"?")[0]

    def header(self, lower_name: bytes) -> str | None:
        value = self.headers.get(lower_name)
        return None if value is None else value.decode("latin-1").strip()


class RequestReader:
    def __init__(self) -> None:
        self.requests: list[Incoming] = []
        self.is_broken = False
        self._parser = httptools.HttpRequestParser(self)
        self.reading: Incoming | None = None  # begun, and not yet complete
        self._in_body = self._progressed = False
        self._allowance = MAX_HEAD_BYTES

    def feed(self, data: bytes) -> None:
        # httptools has no limit of its own, so a head is counted before it is fed.
        while data and not self.is_broken:
            size = len(data) if self._in_body else self._allowance
            piece, data = data[:size], data[size:]
            self._progressed = False
            data = self._parse(piece) + data
            self._allowance = MAX_HEAD_BYTES if self._progressed else self._allowance - len(piece)
            if self._allowance <= 0:
                self.fail(
                    ProblemError(431, "too_large", f"Headers may have {MAX_HEAD_BYTES:,} bytes at most.")
                )

    def fail(self, problem: ProblemError) -> None:
        """Ends the request being read. Those before it are still answered."""
        if self.is_broken:
            return
        self.is_broken = True
        request, self.reading = self.reading or Incoming(), None
        request.problem, request.keep_alive = problem, False
        if not self._in_body:
            self.requests.append(request)

    def stop(self) -> None:
        """Drops the requests that wait, and ignores all that follows. Call it once."""
        self.is_broken, self.reading = True, None
        self.requests.clear()
        del self._parser  # its callbacks hold this reader, which would have to wait for the collector

    def _parse(self, data: bytes) -> bytes:
        """Returns what is left to feed."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade()
            return data[upgrade.args[0] :]
        except httptools.HttpParserError:
            self.fail(ProblemError(400, "not_http", "The request is not valid HTTP/1.1."))
        return b""

    def _decline_upgrade(self) -> None:
        """Java's client offers h2c with every request, and httptools then skips the body.

        A new parser is shown a head with the same framing and no offer, and so reads it.
        """
        request = self.requests[-1]
        request.complete, self.reading, self._in_body = False, request, True
        framing = [
            b"%s: %s\r\n" % (name, request.headers[name]) for name in _FRAMING if name in request.headers
        ]
        self._parser = httptools.HttpRequestParser(self)
        self._parse(b"POST / HTTP/1.1\r\n%s\r\n" % b"".join(framing))

    # httptools' callbacks. Once in a body, header-like things are trailers or the stand-in head above.

    def on_url(self, part: bytes) -> None:
        if not self._in_body:
            self.reading = request = self.reading or Incoming()
            request.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.reading is not None and not self._in_body:
            self.reading.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if (request := self.reading) is not None and not self._in_body:
            request.method, request.keep_alive = self._parser.get_method(), self._parser.should_keep_alive()
            self.requests.append(request)
            self._in_body = self._progressed = True
            coding = request.headers.get(b"transfer-encoding")
            if coding is not None and coding.strip().lower() != b"chunked":
                raise ValueError  # stops llhttp, which would pass the still-coded bytes on as the body

    def on_body(self, chunk: bytes) -> None:
        if self.reading is not None:
            self.reading.chunks.append(chunk)
            self._progressed = True

    def on_message_complete(self) -> None:
        if self.reading is not None:
            self.reading.complete = True
        self.reading, self._in_body = None, False
