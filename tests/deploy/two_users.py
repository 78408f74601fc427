"""Run in a network namespace of its own, which plays a pod. It makes a second one, the outside, and prints
what each user can reach there before and after `stepguard lockdown`, whose command is its arguments.
"""

import ctypes
import json
import os
import select
import socket
import subprocess
import sys
from contextlib import contextmanager

USERS = {"gateway": 8470, "runner": 1000, "root": 0}
POD = {"v4": "192.0.2.1", "v6": "2001:db8::1"}
OUTSIDE = {"v4": "192.0.2.2", "v6": "2001:db8::2"}
LOOPBACK = {"v4": "127.0.0.1", "v6": "::1"}
PORTS = {"provider": 443, "engine": 7233, "statsd": 8125, "dns": 53}
KINDS = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}
FAMILIES = {"v4": socket.AF_INET, "v6": socket.AF_INET6}


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def bring_up(device, addresses):
    ip(
        "link set lo up",
        f"address add {addresses['v4']}/24 dev {device}",
        f"address add {addresses['v6']}/64 dev {device} nodad",
        f"link set {device} up",
    )


@contextmanager
def inside(namespace):
    home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    os.setns(namespace)
    yield
    os.setns(home)


def link_outside():
    pod = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    with inside(pod):
        os.unshare(os.CLONE_NEWNET)
        outside = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        ip(f"link add outside type veth peer name pod netns /proc/{os.getpid()}/fd/{pod}")
        bring_up("outside", OUTSIDE)
    bring_up("pod", POD)
    return outside


def listen(addresses, port):
    """The listening socket for each family and protocol."""
    listeners = {}
    for family, address in addresses.items():
        for protocol, kind in KINDS.items():
            listeners[family, protocol] = listener = socket.socket(FAMILIES[family], kind)
            listener.bind((address, port))
            if protocol == "tcp":
                listener.listen()
    return listeners


def socket_of(uid, family, kind):
    """A socket belongs to the file-system user who made it."""
    set_user = ctypes.CDLL(None).setfsuid
    set_user(uid)
    made = socket.socket(family, kind)
    assert set_user(0) == uid, "this user id is not mapped"
    return made


def arrives(uid, listener):
    """Whether bytes that the user sends get there, which is all that a leak needs."""
    with socket_of(uid, listener.family, listener.type) as client:
        client.settimeout(5)
        try:
            client.connect(listener.getsockname())
            client.send(b"hello")
        except (ConnectionRefusedError, PermissionError):
            return bool(select.select([listener], [], [], 0.01)[0])
        listener.settimeout(5)
        receiver = listener.accept()[0] if listener.type == socket.SOCK_STREAM else listener
        return receiver.recv(5) == b"hello"


def last_bytes_arrive(listener):
    """The gateway closes a socket that still holds unsent bytes, which then have no owner."""
    with socket_of(USERS["gateway"], listener.family, listener.type) as client:
        client.connect(listener.getsockname())
        sent = client.send(bytes(2**24), socket.MSG_DONTWAIT)
    receiver = listener.accept()[0]
    receiver.settimeout(5)
    return len(receiver.makefile("rb").read()) == sent


def reach(places):
    return [
        f"{user} {place} {family} {protocol}"
        for user, uid in USERS.items()
        for place, listeners in places.items()
        for (family, protocol), listener in listeners.items()
        if arrives(uid, listener)
    ]


def main():
    assert not subprocess.check_output(["ip", "route"]), "this is not a new network namespace"
    outside = link_outside()
    with inside(outside):
        places = {name: listen(OUTSIDE, port) for name, port in PORTS.items()}
    places["door"], admin = listen(LOOPBACK, 8470), listen(POD, 8471)
    report = {"before": reach(places)}
    for _ in range(2):  # an init container may run again
        subprocess.run(sys.argv[1:], check=True)
    ip("neighbour flush all")
    report["after"] = reach(places)
    report["last bytes"] = last_bytes_arrive(places["provider"]["v4", "tcp"])
    with inside(outside):
        report["probed"] = [arrives(0, admin[family, "tcp"]) for family in FAMILIES]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
