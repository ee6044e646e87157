"""Who works on a pending instant, and whether they still live."""

import threading
from contextlib import suppress
from datetime import timedelta
from typing import Self

from lakewright.clock import Clock
from lakewright.errors import StorageError
from lakewright.format import layout
from lakewright.format.instants import Instant
from lakewright.storage import Lock, Storage

# Hudi's defaults: a beat a minute, dead after ten misses.
_BEAT_SECONDS = 60
_SILENCE_OF_THE_DEAD = timedelta(minutes=10)


class Claim:
    """The sole right to work on an instant: a lock for our own processes, and a heartbeat for Hudi's."""

    def __init__(self, storage: Storage, requested: str, lock: Lock) -> None:
        self._storage = storage
        self._requested = requested
        self._lock = lock
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, name="lakewright-heartbeat", daemon=True)

    @classmethod
    def take(cls, storage: Storage, requested: str) -> Self | None:
        """Return None if a live process of ours holds it."""
        lock = storage.lock(_lock_path(requested))
        if not lock.acquire(timeout=0):
            return None
        claim = cls(storage, requested, lock)
        claim._beat()
        claim._heart.start()
        return claim

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        with suppress(StorageError):
            forget_owner(self._storage, self._requested)
        self._lock.release()

    def _beat(self) -> None:
        with suppress(StorageError):  # the work itself will meet the same fault, and report it
            self._storage.touch(layout.join(layout.HEARTBEATS, self._requested))

    def _keep_beating(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            self._beat()


def forget_owner(storage: Storage, requested: str) -> None:
    storage.delete(layout.join(layout.HEARTBEATS, requested))
    storage.delete(_lock_path(requested))


def is_abandoned(storage: Storage, clock: Clock, instant: Instant) -> bool:
    """Whether nobody works on a pending instant. Ask under the table's lock, where claims are taken."""
    if any(entry.name == instant.requested for entry in storage.list(layout.LOCKS)):
        lock = storage.lock(_lock_path(instant.requested))
        if not lock.acquire(timeout=0):
            return False
        lock.release()
        # Releasing may remove the file, which is what shows the instant to be ours.
        storage.touch(_lock_path(instant.requested))
        return True
    beats = [entry.modified for entry in storage.list(layout.HEARTBEATS) if entry.name == instant.requested]
    if not beats and instant.state == "requested" and instant.action in ("compaction", "clean", "rollback"):
        return True  # a plan that waits for someone to execute it
    last_sign = max([instant.requested_at.timestamp(), *beats])
    return clock.now().timestamp() - last_sign > _SILENCE_OF_THE_DEAD.total_seconds()


def _lock_path(requested: str) -> str:
    return layout.join(layout.LOCKS, requested)
