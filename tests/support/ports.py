"""Loopback ports, and waiting for what happens on them."""

import socket
import time


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def free_port():
    return free_ports(1)[0]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def poll(check, seconds, pause=0.02):
    """The first true value of `check()`, or its last when the time is up."""
    deadline = time.monotonic() + seconds
    while not (value := check()) and time.monotonic() < deadline:
        time.sleep(pause)
    return value


def eventually(check, seconds=10):
    """Waits until `check()` gives something true, and returns it."""
    value = poll(check, seconds)
    assert value, f"not true within {seconds} s"
    return value
