"""The certificates that the proxy door shows to its clients."""

import asyncio
import os
from collections import Counter

from stepguard.runtime.gateway import Gateway
from stepguard.runtime.snapshot import Setup
from stepguard.telemetry.audit import AuditLog
from stepguard.url import parse_origin
from stepguard_mitm.certificate_cache import CertificateCache


async def test_a_burst_of_handshakes_is_spread_over_turns_of_the_loop(tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("version: 1\nproxy: {ca_dir: ca}\n")
    gateway = Gateway(Setup(policy_path=policy), AuditLog(os.open(os.devnull, os.O_WRONLY)))
    cache = CertificateCache(gateway, policy)
    turn = 0

    async def accept():
        await cache.accept(parse_origin("api.test"))
        return turn

    accepted = asyncio.gather(*(accept() for _ in range(100)))
    while not accepted.done():
        turn += 1
        await asyncio.sleep(0)
    await gateway.close()
    assert max(Counter(accepted.result()).values()) == 4
