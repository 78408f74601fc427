"""Bodies pass through at the slower side's pace, and the door tells the truth about what was sent."""

import queue
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.e2e.proxy.rig import SELECT, Door, Http2, head, read_answer, read_rest, read_until
from tests.support.api import CLOSE, reply
from tests.support.ports import eventually

MIB = 2**20
LARGE = 100 * MIB
BOTH_VERSIONS = pytest.mark.parametrize("version", ["--http1.1", "--http2"])
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@contextmanager
def little_memory(door):
    process, done = psutil.Process(door.gateway.process.pid), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    assert max(sizes) - sizes[0] < 30 * MIB


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "zeros"
    with path.open("wb") as file:
        file.truncate(LARGE)
    return path


def download(_):
    yield b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % LARGE
    yield from [bytes(MIB)] * (LARGE // MIB)


@BOTH_VERSIONS
def test_a_large_download_is_not_held(door, api, version):
    with little_memory(door):
        done = door.curl(
            version, "-H", f"{SELECT}: crm", "-o/dev/null", "-w%{size_download}", api.on("/", download)
        )
    assert (done.returncode, int(done.stdout)) == (0, LARGE)


@pytest.mark.parametrize(("host", "version"), [("serve", 1), ("serve", 2), ("mitmdump", 1)])
def test_a_client_that_does_not_read_holds_the_server_back(door, api, request, host, version):
    if host == "mitmdump":  # whose loop has other transports
        world = request.getfixturevalue("world")
        door, api = Door(world, host=host), world.api
    sent = []
    api.on("/", lambda seen: (sent.append(piece) or piece for piece in download(seen)))
    with little_memory(door):
        if version == 1:
            (sock := door.secure(api)).sendall(head(api))
        else:
            (client := Http2(door, api)).send()
            sock = client.sock
        with sock:
            time.sleep(0.7)
            assert 0 < len(sent) < 30


@BOTH_VERSIONS
def test_a_large_upload_to_a_slow_server_is_not_held(door, raw, large_file, version):
    def serve(sock):
        size = len(read_until(sock, b"\r\n\r\n").partition(b"\r\n\r\n")[2])
        time.sleep(0.7)
        while size < LARGE and (piece := sock.recv(MIB)):
            size += len(piece)
        sock.sendall(reply(str(size)))

    raw.serve = serve
    with little_memory(door):
        done = door.curl(version, "-H", f"{SELECT}: raw", "-T", large_file, raw.url)
    assert int(done.stdout) == LARGE


def test_a_refused_upload_is_not_held_and_its_client_hears_why(door, api, large_file):
    with little_memory(door), large_file.open("rb") as body:
        answer = door.request("DELETE", f"{api.url}/v2/a", data=body)  # sends it all before it reads
        done = door.curl("--http2", "-XDELETE", "-T", large_file, f"{api.url}/v2/a")
    assert (answer.json()["code"], api.connections) == ("policy_denied", 0)
    assert b"policy_denied" in done.stdout


def test_continue_comes_only_for_an_allowed_request(door, api):
    for path, status in (("/v2/a", b"403"), ("/v1/a", b"100")):
        with door.secure(api) as sock:
            sock.sendall(head(api, path, "DELETE", "Expect: 100-continue\r\nContent-Length: 5\r\n"))
            assert sock.recv(100).split()[1] == status


def test_events_are_not_held_back(door, api):
    heard = threading.Semaphore(0)

    def events(_):
        yield CHUNKED
        for number in range(3):
            yield b"9\r\ndata: %d\n\n\r\n" % number
            assert heard.acquire(timeout=10)
        yield b"0\r\n\r\n"

    with door.session() as session:
        pieces = session.get(
            api.on("/", events), headers={SELECT: "crm"}, stream=True, timeout=5
        ).iter_content(None)
        for number in range(3):
            assert next(pieces) == b"data: %d\n\n" % number
            heard.release()


def test_a_write_that_gets_no_answer_is_unknown_and_not_repeated(door, api):
    before = door.gateway.metric("unknown_writes_total")
    door.get(api.url)
    answer = door.request("POST", api.on("/pay", CLOSE), data=b"1")
    assert (answer.status_code, answer.json()["delivery"], len(api.requests)) == (502, "unknown", 2)
    assert "may have been carried out" in answer.json()["detail"]
    assert door.record(answer)["delivery"] == "unknown"
    assert door.gateway.metric("unknown_writes_total") == before + 1


def test_a_read_on_a_connection_that_the_server_drops_is_tried_once_more(door, api):
    door.get(api.url)
    assert door.get(api.on("/once", CLOSE, reply("again"))).text == "again"
    assert door.get(api.on("/always", CLOSE)).status_code == 502
    assert [seen.path for seen in api.requests[1:]] == ["/once", "/once", "/always", "/always"]


def test_a_streamed_write_that_never_connects_was_not_sent(door, api):
    answer = door.request("POST", f"https://wrong-name.test:{api.port}/", data=iter([bytes(MIB)] * 2))
    assert (answer.status_code, answer.json()["code"], answer.json()["delivery"]) == (
        502,
        "tls_failed",
        "not_sent",
    )


def test_an_upload_that_breaks_off_is_never_completed(door, raw):
    began, received = threading.Event(), queue.Queue()

    def serve(sock):
        data = read_until(sock, b"hello")
        began.set()
        received.put(data + read_rest(sock))

    raw.serve = serve
    with door.secure(raw) as sock:
        sock.sendall(head(raw, "/?broken=1", "POST", "Transfer-Encoding: chunked\r\n") + b"5\r\nhello\r\n")
        assert began.wait(10)
    assert received.get(timeout=10).endswith(b"hello\r\n")
    record = door.record_with(query_names=["broken"])
    assert (record["outcome"], record["delivery"], record["request_bytes"]) == ("caller_gone", "unknown", 5)


def test_a_reset_right_behind_a_request_frees_its_place(door, api):
    for _ in range(100):
        with door.secure(api) as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.sendall(head(api, "/", "POST", "Transfer-Encoding: chunked\r\n") + b"2\r\nab\r\n")
    assert door.get(api.url).ok
    eventually(lambda: door.gateway.metric("in_flight") == 0)


def test_a_small_write_that_breaks_off_is_not_sent(door, api):
    with door.secure(api) as sock:
        sock.sendall(head(api, "/?short=1", "POST", "Expect: 100-continue\r\nContent-Length: 10\r\n"))
        read_until(sock, b"100")
        sock.sendall(b"half")
    assert (door.record_with(query_names=["short"])["delivery"], api.connections) == ("not_sent", 0)


def test_an_answer_before_the_upload_ends_is_passed_on_and_retires_the_connection(door, raw):
    ended = threading.Event()

    def serve(sock):
        read_until(sock, b"\r\n\r\n")
        sock.sendall(reply("too large", 413))
        read_rest(sock)
        ended.set()

    raw.serve = serve
    with door.secure(raw) as sock:
        sock.sendall(head(raw, "/", "POST", f"Content-Length: {LARGE}\r\n") + b"start")
        assert read_answer(sock).body == b"too large"
        assert ended.wait(10)


@BOTH_VERSIONS
@pytest.mark.parametrize(
    "start", [CHUNKED + b"2\r\nab\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nab"]
)
def test_an_answer_cut_short_fails_in_the_client(door, api, version, start):
    assert door.curl(version, api.on("/", [start, CLOSE])).returncode in (18, 92)


@pytest.mark.parametrize("version", ["--http1.0", "--http1.1", "--http2"])
def test_each_framing_arrives_whole(door, api, version):
    urls = [
        api.on("/chunked", [CHUNKED, b"1\r\na\r\n", b"0\r\n\r\n"]),
        api.on("/none", b"HTTP/1.1 204 No Content\r\n\r\n"),
        api.on("/same", b"HTTP/1.1 304 Not Modified\r\nContent-Length: 7\r\n\r\n"),
        api.on("/closing", [b"HTTP/1.1 200 OK\r\n\r\n", b"b", CLOSE]),
        api.on("/empty", [CHUNKED + b"0\r\n\r\n"]),
    ]
    done = door.curl(version, "--max-time", 10, "-w%{http_code} ", *urls)
    assert (done.stdout, done.stderr) == (b"a200 204 304 b200 200 ", b"")
    url = api.on("/head", b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\n")
    assert b"content-length: 7" in door.curl(version, "-I", url).stdout.lower()


def test_pipelined_requests_split_at_every_byte_are_answered_in_order(door, api):
    api.on("/", lambda seen: reply(seen.body + seen.headers["x-n"].encode()))
    data = b"".join(head(api, "/", "POST", f"X-N: {n}\r\nContent-Length: 2\r\n") + b"n=" for n in range(3))
    for pieces in ([data], [bytes([byte]) for byte in data]):
        with door.secure(api) as sock:
            for piece in pieces:
                sock.sendall(piece)
            answers = read_until(sock, b"n=2").split(b"HTTP/1.1 200")[1:]
            assert [each[-3:] for each in answers] == [b"n=0", b"n=1", b"n=2"]


def test_a_header_that_is_not_utf_8_passes_as_it_is(door, raw):
    raw.serve = lambda sock: sock.sendall(
        reply(read_until(sock, b"\r\n\r\n"), headers={"Connection": "close"})
    )
    assert b"X-Name: Jos\xe9\r\n" in door.get(raw.url, headers={"X-Name": "José"}).content


def test_one_stalled_http2_upload_does_not_stall_the_others(door, raw):
    done = threading.Event()

    def serve(sock):
        if b"/stalled" in read_until(sock, b"\r\n\r\n"):
            done.wait(20)
        sock.sendall(reply(headers={"Connection": "close"}))

    raw.serve, client = serve, Http2(door, raw)
    stalled = client.send("/stalled", "POST", end=False)
    client.sock.settimeout(0.3)
    with suppress(TimeoutError):
        for _ in range(LARGE // 2**14):
            while client.h2.local_flow_control_window(stalled) < 2**14:
                client.h2.receive_data(client.sock.recv(2**16))
            client.h2.send_data(stalled, bytes(2**14))
            client.flush()
        pytest.fail("the window never closed")
    client.sock.settimeout(10)
    assert client.status(client.send("/other")) == 200
    client.h2.reset_stream(stalled)
    client.flush()
    eventually(lambda: door.gateway.metric("in_flight") == 0)
    done.set()


def test_new_clients_share_the_connection_to_the_server(door, api):
    for _ in range(3):
        door.get(api.url)
    door.curl("--http2", api.url, api.url)
    assert (len(api.requests), api.connections) == (5, 1)


@pytest.mark.parametrize("options", [{"data": b"body"}, {"headers": {"Authorization": "Negotiate abc"}}])
def test_a_connection_that_one_request_may_have_changed_is_not_shared(door, api, options):
    door.get(f"{api.url}/own", **options)
    door.get(api.url)
    assert api.connections == 2


def test_a_client_may_ask_for_a_close_in_any_letter_case(door, api):
    with door.secure(api) as tls:
        tls.sendall(head(api, headers="Connection: Close\r\n"))
        assert read_answer(tls).headers["Connection"] == "close"
        assert read_rest(tls) == b""
