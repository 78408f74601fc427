"""A DNS server on loopback."""

import socket
import threading
from contextlib import suppress

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

SERVFAIL, SILENCE = object(), object()


class Nameserver:
    """`records[name]` is a list of addresses, SERVFAIL or SILENCE, or a function from the record type to one.

    Any other name under `.test` is 127.0.0.1, and the rest do not exist.
    """

    def __init__(self):
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._socket.getsockname()[1]}"
        self.reset()
        threading.Thread(target=self._serve, daemon=True).start()

    def reset(self):
        self.records, self.queries, self.ttl = {}, [], 60

    def close(self):
        self._socket.close()

    def _serve(self):
        with suppress(OSError):
            while True:
                data, client = self._socket.recvfrom(4096)
                if response := self._answer(dns.message.from_wire(data)):
                    self._socket.sendto(response.to_wire(), client)

    def _answer(self, query):
        question, response = query.question[0], dns.message.make_response(query)
        name, kind = question.name.to_text(omit_final_dot=True), dns.rdatatype.to_text(question.rdtype)
        self.queries.append((name, kind))
        found = self.records.get(name, ["127.0.0.1"] if name.endswith(".test") else None)
        found = found(kind) if callable(found) else found
        if found is SILENCE:
            return None
        if found is None or found is SERVFAIL:
            response.set_rcode(dns.rcode.SERVFAIL if found else dns.rcode.NXDOMAIN)
        elif addresses := [each for each in found if (":" in each) == (kind == "AAAA")]:
            response.answer.append(dns.rrset.from_text_list(question.name, self.ttl, "IN", kind, addresses))
        return response
