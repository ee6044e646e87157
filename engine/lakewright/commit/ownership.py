"""This module tells who works on a pending instant, and whether they are still alive.

A wrong verdict costs only work: what may commit is decided on the timeline, under the table's lock.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Self

from lakewright.clock import Clock
from lakewright.errors import StorageError
from lakewright.format import layout
from lakewright.format.instants import Instant
from lakewright.snapshot.timeline import Timeline
from lakewright.storage import Lock, Storage
from lakewright.storage.base import LOCK_FILES
from lakewright.storage.lease import RENEWALS_PER_EXPIRY

# Hudi's defaults: a beat a minute, dead after ten misses.
_HUDI_BEAT_SECONDS, _HUDI_EXPIRY_SECONDS = 60, 600


@dataclass(frozen=True, slots=True)
class Claim:
    """This shows that this process works on an instant: by a heartbeat, and by a lock where the storage has those."""

    _lock: Lock | None
    stop_beating: Callable[[], None]

    @classmethod
    def take(cls, storage: Storage, clock: Clock, requested: str, expiry: timedelta) -> Self | None:
        """Return None if a live process holds its lock."""
        lock = storage.process_lock(_lock_path(requested))
        if lock and not lock.acquire(timeout=0):
            return None

        def beat() -> None:
            with suppress(StorageError):  # the work itself will meet the same fault, and report it
                # Hudi looks only at the time. The content tells our own processes how long to wait.
                storage.touch(layout.join(layout.HEARTBEATS, requested), str(expiry.total_seconds()).encode())

        beat()
        return cls(lock, clock.every(min(expiry.total_seconds() / RENEWALS_PER_EXPIRY, _HUDI_BEAT_SECONDS), beat))

    def release(self) -> None:
        self.stop_beating()
        if self._lock:
            self._lock.release()


@dataclass(frozen=True, slots=True)
class _Heartbeat:
    time: float
    our_expiry: float | None
    asked_at: float = field(compare=False)  # before the listing, which may be slow

    @classmethod
    def of(cls, storage: Storage, requested: str) -> Self | None:
        now = storage.now()
        for entry in storage.list(layout.HEARTBEATS):
            if entry.name == requested:
                with suppress(FileNotFoundError, ValueError):
                    return cls(entry.modified, float(storage.get(layout.join(layout.HEARTBEATS, requested))), now)
                return cls(entry.modified, None, now)
        return None

    @property
    def has_stopped(self) -> bool:
        return self.asked_at - self.time > (self.our_expiry or _HUDI_EXPIRY_SECONDS)


def remove_heartbeat(storage: Storage, requested: str) -> None:
    """Delete an instant's heartbeat and its lock file."""
    storage.delete(layout.join(layout.HEARTBEATS, requested))
    if storage.process_lock(_lock_path(requested)):
        storage.delete(_lock_path(requested))


def is_abandoned(timeline: Timeline, instant: Instant) -> bool:
    """Return whether nobody works on a pending instant. Ask under the table's lock, where claims are taken."""
    storage = timeline.storage
    lock = storage.process_lock(_lock_path(instant.requested))
    if lock and any(entry.name == instant.requested for entry in storage.list(LOCK_FILES)):
        if not lock.acquire(timeout=0):
            return False
        lock.release()
        # Releasing may remove the file, which is what shows the instant to be ours.
        storage.touch(_lock_path(instant.requested))
        return True
    if heartbeat := _Heartbeat.of(storage, instant.requested):
        return heartbeat.has_stopped
    if instant.state == "requested" and instant.action in ("compaction", "clean", "rollback", "restore"):
        return True  # a plan that waits for someone to execute it
    now = storage.now()
    listed = storage.list(timeline.dialect.timeline_folder)
    began = (entry.modified for entry in listed if entry.name.startswith(instant.requested))
    return _Heartbeat(max(began, default=now), None, now).has_stopped


def wait_for_beat_or_expiry(storage: Storage, clock: Clock, instant: Instant) -> None:
    """Where only silence shows that a process of ours has died, wait for its next beat or for its expiry."""
    if storage.process_lock(_lock_path(instant.requested)):
        return
    last = _Heartbeat.of(storage, instant.requested)
    while last and last.our_expiry and not last.has_stopped:
        clock.sleep(last.our_expiry / RENEWALS_PER_EXPIRY / 2)
        latest = _Heartbeat.of(storage, instant.requested)
        last = latest if latest == last else None


def claim_if_abandoned(storage: Storage, clock: Clock, name: str, expiry: timedelta) -> Claim | None:
    """Claim work that has a name instead of an instant. Return None if a live process has it."""
    wait_for_beat_or_expiry(storage, clock, Instant(name, "commit"))
    heartbeat = None if storage.process_lock(_lock_path(name)) else _Heartbeat.of(storage, name)
    return None if heartbeat and not heartbeat.has_stopped else Claim.take(storage, clock, name, expiry)


def last_attempt(storage: Storage, requested: str) -> int:
    """Return the number of a plan's latest attempt. The first is 0, and each takeover publishes one more file."""
    return sum(entry.name.isdigit() for entry in storage.list(layout.attempts(requested)))


def _lock_path(requested: str) -> str:
    return layout.join(LOCK_FILES, requested)
