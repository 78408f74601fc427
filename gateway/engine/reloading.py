"""Keeps the snapshot current."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from gateway.engine.snapshot import Setup, Snapshot, load_snapshot
from gateway.policy.loading import PolicyError
from gateway.policy.watched import WatchedFiles

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.1


class Reloader:
    def __init__(self, setup: Setup, snapshot: Snapshot, install: Callable[[Snapshot], None]) -> None:
        self.is_ok = True
        self._setup = setup
        self._snapshot = snapshot
        self._install = install
        self._asked = asyncio.Event()

    def ask(self) -> None:
        self._asked.set()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _poll_seconds(self._snapshot.files))
            try:
                if self._asked.is_set() or await asyncio.to_thread(self._is_due):
                    self._asked.clear()
                    await self._reload()
            except Exception:
                self.is_ok = False
                log.exception("The reload failed. What was loaded before stays in force.")

    def _is_due(self) -> bool:
        return self._snapshot.keyring.stale() or self._snapshot.files.changed()

    async def _reload(self) -> None:
        snapshot, fault = await asyncio.to_thread(self._load)
        # Files that changed while we read them may be half written, or half old and half new.
        await asyncio.sleep(_SETTLE_SECONDS)
        if await asyncio.to_thread(snapshot.files.changed):
            self.ask()
            return
        if fault:
            log.error("The policy was not reloaded. The last good one stays in force.\n%s", fault)
        elif snapshot.policy is not self._snapshot.policy or not self.is_ok:
            log.info("Policy %s is in force.", snapshot.policy.digest)
        self._snapshot, self.is_ok = snapshot, fault is None
        self._install(snapshot)

    def _load(self) -> tuple[Snapshot, str | None]:
        files = WatchedFiles()
        try:
            return load_snapshot(self._setup, files, self._snapshot), None
        except PolicyError as error:
            # A slip in the policy must not keep a revoked secret alive.
            return self._snapshot.with_fresh_secrets(files), str(error)


def _poll_seconds(files: WatchedFiles) -> float:
    """Looking at 10,000 files every second would take a twentieth of a core."""
    return min(1 + files.count / 5000, 2.5)
