"""This gives an object store Hudi's storage-based lock: a lease in one JSON file, changed only by conditional writes.

A lease can run out under a holder that is merely paused. So a holder publishes a file by first recording it in the
lease, a write that fails if anyone has taken the lease since. The next holder finishes what it finds recorded.

A handle that has released the lease can resume as if it were such a paused holder. Its next write takes the lease,
records a file, and proves that nobody has held the lease in between, all in one request.
"""

import base64
import json
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple, Self

from lakewright.clock import Clock
from lakewright.errors import CorruptTableError, LakewrightError, LockLostError, StorageError
from lakewright.storage.base import LEASE_FILE, Storage, TableLock
from lakewright.storage.throttling import LONGEST_BACKOFF_SECONDS, ThrottledError, patience

RENEWALS_PER_EXPIRY = 6

_OURS = "lakewright"
_CLOCK_DRIFT_MS = 500  # Hudi allows the same.
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError)  # Decoding a damaged lease raises these.
_MOST_FAULTS = 3
_MOST_REFUSALS = 200  # Each waiter that joins the queue causes one.
# A free lease is left this long for each waiter ahead, which may have died. It must be well above a poll.
_TURN_SECONDS = 1.0
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.01, 0.25


@dataclass(frozen=True, slots=True)
class _Lease:
    """This is the lock file's content. Hudi knows the first three fields, and ignores the rest."""

    owner: str = ""
    valid_until: int = 0
    expired: bool = True
    is_ours: bool = True
    waiting: tuple[str, ...] = ()  # These owners queue for the lock, in order.
    path: str = ""  # This file was last published.
    content: bytes | None = None  # That file's content is kept for as long as the file may not exist yet.
    outsider: float = 0  # Another engine last held the lock at this time, by the store's clock.
    latest: str = ""  # This is the latest instant time in any name that was published.

    @classmethod
    def decode(cls, stored: bytes) -> Self:
        fields = json.loads(stored)
        ours = fields.get(_OURS, {})
        hudis = fields["owner"], int(fields["validUntil"]), fields["expired"]
        waiting, path, latest = tuple(ours.get("waiting", ())), ours.get("path", ""), ours.get("latest", "")
        content = None if ours.get("content") is None else base64.b64decode(ours["content"])
        return cls(*hudis, _OURS in fields, waiting, path, content, float(ours.get("outsider", 0)), latest)

    def encode(self) -> bytes:
        content = None if self.content is None else base64.b64encode(self.content).decode()
        ours: dict[str, Any] = {"waiting": self.waiting, "path": self.path, "content": content}
        ours |= {"outsider": self.outsider, "latest": self.latest}
        hudis = {"expired": self.expired, "validUntil": self.valid_until, "owner": self.owner}
        return json.dumps({**hudis, _OURS: ours}).encode()


class _Release(NamedTuple):
    lease: _Lease
    version: str | None


class _Holds:
    """This remembers how one handle last left the lease. Of two threads that resume from it, one write succeeds."""

    def __init__(self) -> None:
        self.last_release: _Release | None = None
        self.tenure = object()


class ObjectStore(Storage):
    """An object store has no locks. Its conditional writes decide between racing callers, and make the lock."""

    uploads_whole_files = True
    shares_hudis_lock = True

    def put_if_absent(self, path: str, content: bytes) -> bool:
        return self.replace_if_match(path, content, None) is not None

    def make_folder(self, folder: str) -> None:
        self.touch(f"{folder}/")  # Hadoop's file systems mark an empty folder with such an object.

    def remove_folder(self, folder: str) -> None:
        self.delete(f"{folder}/")

    def table_lock(self, clock: Clock, expiry: timedelta) -> TableLock:
        return LeaseLock(self, clock, expiry)

    def last_release(self) -> object:
        return self.caches.of(_Holds).last_release

    def last_locked_by_outsider(self) -> float:
        with suppress(FileNotFoundError, *_DAMAGE):  # Locking reports damage.
            return _last_held_by_outsider(self, _Lease.decode(self.get(LEASE_FILE)))
        return 0


def _last_held_by_outsider(storage: Storage, lease: _Lease) -> float:
    if lease.is_ours:
        return lease.outsider
    folder, _, name = LEASE_FILE.rpartition("/")
    return max((entry.modified for entry in storage.list(folder) if entry.name == name), default=0)


class _Faults:
    """This counts the failed calls of one change of the lease, and waits before each new try."""

    def __init__(self, clock: Clock) -> None:
        self.count, self._clock, self._started = 0, clock, clock.elapsed()

    def wait_or_raise(self, error: StorageError) -> None:
        self.count += 1
        is_patient = isinstance(error, ThrottledError) and patience.allows(self._clock.elapsed() - self._started)
        if self.count >= _MOST_FAULTS and not is_patient:
            raise error
        self._clock.sleep(min(0.05 * 2.0 ** min(self.count, 10), LONGEST_BACKOFF_SECONDS))


class LeaseLock:
    """A lease serves as the `TableLock`. Times are the store's, so writers agree whatever their clocks say."""

    def __init__(self, store: Storage, clock: Clock, expiry: timedelta) -> None:
        self.waited = False
        self._store, self._clock, self._seconds = store, clock, expiry.total_seconds()
        self._lease = _Lease()
        self._version: str | None = None
        self._owner = self._former_owner = "nobody"
        self._is_publishing = self._is_presumed = False
        self._holds = store.caches.of(_Holds)
        self._writing = threading.Lock()
        self._stop_renewing: Callable[[], None] = lambda: None

    @property
    def latest_published(self) -> str:
        return self._lease.latest

    @property
    def tenure(self) -> object:
        return self._holds.tenure

    def resume(self, last_release: object) -> bool:
        if not isinstance(last_release, _Release) or last_release is not self._holds.last_release:
            return False
        if last_release.lease.waiting or last_release.lease.content is not None:
            return False
        self._owner = self._former_owner = str(self._clock.new_id())
        self._lease, self._version = replace(last_release.lease, owner=self._owner, expired=False), last_release.version
        self.waited, self._is_publishing, self._is_presumed = False, False, True
        self._stop_renewing = self._clock.every(self._seconds / RENEWALS_PER_EXPIRY, self._renew)
        return True

    def acquire(self, timeout: float) -> bool:
        # A new name each time: finding it in the file proves that nobody has held the lease in between.
        self._owner, self.waited, self._is_presumed = str(self._clock.new_id()), False, False
        if not self._take_in_turn(timeout):
            return False
        found, self._former_owner, self._is_publishing = self._lease, self._owner, True
        self._stop_renewing = self._clock.every(self._seconds / RENEWALS_PER_EXPIRY, self._renew)
        try:
            self._write_published_file(found.path, found.content)
        except BaseException:
            self.release()
            raise
        return True

    def confirm(self) -> None:
        with self._writing:
            self._change()

    def publish(self, path: str, content: bytes) -> None:
        latest = max([self._lease.latest, *re.findall(r"\d{17}", path.rpartition("/")[2])])
        with self._writing:
            self._is_publishing = True
            self._change(path=path, content=content, latest=latest)
        self._write_published_file(path, content)

    def release(self) -> None:
        self._stop_renewing()
        # If this fails, the lease expires by itself, and what was published stands.
        with self._writing, suppress(LakewrightError):
            if not self._is_presumed:
                self._change(expired=True, valid_until=self._lease.valid_until)
                self._holds.last_release = _Release(self._lease, self._version)

    def _renew(self) -> None:
        if self._writing.acquire(blocking=False):  # Any other write that is under way renews it too.
            try:
                with suppress(LakewrightError):
                    self._change()
            finally:
                self._writing.release()

    def _write_published_file(self, path: str, content: bytes | None) -> None:
        if content is not None:
            self._store.put_if_absent(path, content)
        self._is_publishing = False

    def _change(self, **changes: Any) -> None:
        """Renew the lease, with these changes to its fields, or raise LockLostError.

        A refused write is not yet a loss: a waiter may have joined the queue, or our own write landed unanswered.
        """
        faults = _Faults(self._clock)
        if self._is_presumed:
            self._is_presumed, self._holds.last_release = False, None
        for _ in range(_MOST_REFUSALS):
            if self._lease.owner != self._owner:
                raise LockLostError(
                    f"The lock of {self._store.location} expired while this process stood still, and another took it. "
                    "Run this again."
                )
            try:
                if faults.count:
                    self._read()
                if self._lease.owner == self._owner:
                    unfinished = self._lease.content if self._is_publishing else None
                    renewed = replace(self._lease, valid_until=self._new_expiry(), content=unfinished)
                    if self._write(replace(renewed, **changes)):
                        return
                    self._read()
            except StorageError as error:
                faults.wait_or_raise(error)
        raise StorageError(f"The store refuses all conditional writes to the lock of {self._store.location}. Check it.")

    def _take_in_turn(self, timeout: float) -> bool:
        started, faults = self._clock.elapsed(), _Faults(self._clock)
        last_state, unchanged_since = None, started
        while True:
            try:
                self._read()
                lease, now = self._lease, self._clock.elapsed()
                if lease.owner == self._owner:
                    return True  # Our write landed, though we were not told so.
                if (state := (lease.owner, self._is_free(lease))) != last_state:
                    last_state, unchanged_since = state, now
                ahead = lease.waiting.index(self._owner) if self._owner in lease.waiting else len(lease.waiting)
                is_our_turn = self._is_free(lease) and now - unchanged_since >= ahead * _TURN_SECONDS
                if is_our_turn and self._take(lease, ahead):
                    return True
                self.waited = True
                if now - started >= timeout:
                    return False
                # Any write to a lease that Spark holds would make it lose the lock.
                if lease.is_ours and (ahead or not self._is_free(lease)) and self._owner not in lease.waiting:
                    self._write(replace(lease, waiting=(*lease.waiting, self._owner)))
                faults = _Faults(self._clock)
                poll = (_FIRST_POLL_SECONDS + (now - unchanged_since) / 20) * (1 + 3 * ahead)
                self._clock.sleep(min(poll, _LONGEST_POLL_SECONDS))
            except StorageError as error:
                faults.wait_or_raise(error)

    def _take(self, free: _Lease, waiters_ahead: int) -> bool:
        """Try to become the owner. Those ahead in the queue have missed their turn, and lose their places."""
        outsider = _last_held_by_outsider(self._store, free)
        if (last := self._holds.last_release) is None or last.version != self._version:
            self._holds.tenure = object()
        self._holds.last_release = None
        ours = replace(free, owner=self._owner, valid_until=self._new_expiry(), expired=False, is_ours=True)
        return self._write(replace(ours, waiting=free.waiting[waiters_ahead + 1 :], outsider=outsider))

    def _is_free(self, lease: _Lease) -> bool:
        overdue = self._store.now() * 1000 > lease.valid_until + _CLOCK_DRIFT_MS
        return lease.expired or overdue or lease.owner == self._former_owner

    def _new_expiry(self) -> int:
        return round((self._store.now() + self._seconds) * 1000)

    def _read(self) -> None:
        found = self._store.get_versioned(LEASE_FILE)
        try:
            self._lease, self._version = (_Lease.decode(found.content), found.version) if found else (_Lease(), None)
        except _DAMAGE as error:
            raise CorruptTableError(
                f"{self._store.location}/{LEASE_FILE} is no lock file. Stop every writer, then delete it."
            ) from error

    def _write(self, lease: _Lease) -> bool:
        if version := self._store.replace_if_match(LEASE_FILE, lease.encode(), self._version):
            self._lease, self._version = lease, version
        return version is not None
