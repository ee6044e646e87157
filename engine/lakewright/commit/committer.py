"""This module changes a table's timeline: only under the lock, and only by publishing through it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import UTC, tzinfo
from typing import Protocol

from lakewright.context import TableContext
from lakewright.errors import BusyError, RetryableError
from lakewright.format.commits import ExtraMetadata
from lakewright.format.instants import Instant
from lakewright.format.properties import TableProperties
from lakewright.snapshot.file_view import WarmView
from lakewright.snapshot.reading import Reading, shared_reading, stop_sharing
from lakewright.snapshot.snapshot import Snapshot, load_any_properties
from lakewright.snapshot.timeline import Moment, Timeline

_LOCK_WAIT_MINUTES = 15
# Only an engine that takes no lock can outdate a reading unnoticed, and none begins and commits in this time.
_READING_SECONDS = 2.0


class OtherEngines(Protocol):
    """This holds the rules for sharing a table with other engines. `interop` implements it."""

    def refuse_if_unlocked(self, timeline: Timeline, own: str = "") -> None:
        """Raise BusyError if one may be at work without the table's lock. `own` is the caller's pending instant."""

    def is_abandoned(self, timeline: Timeline, pending: Instant) -> bool:
        """Return whether no process of any engine works on a pending instant."""

    def carry_forward(self, extra: ExtraMetadata, now: Timeline, instant: str) -> ExtraMetadata:
        """Add what the commit `instant` must repeat of their state."""

    def streamer_checkpoint(self, timeline: Timeline) -> str | None:
        """Return Hudi Streamer's checkpoint, which is stored under its own keys."""

    def move_streamer(self, extra: ExtraMetadata, now: Timeline, end: str) -> ExtraMetadata:
        """Record a new checkpoint under Hudi Streamer's keys."""


class CommitListener:
    """This keeps something that is derived from the table in step with it. It hears of every transaction."""

    def before_commit(self, committer: "Committer", now: Timeline, completed: Instant, content: bytes) -> None:
        """Run under the lock, just before the completed file is published. An error here fails the commit."""

    def before_undo(self, committer: "Committer", requested: str) -> None:
        """Run while an instant that `before_commit` may have seen is still pending, but can no longer complete."""


class Committer:
    """This gives one thread the table's lock, and the times and files that only its holder may make."""

    def __init__(self, context: TableContext, other_engines: OtherEngines, listeners: Sequence[CommitListener]) -> None:
        self.context = context
        self.storage = context.storage
        self.clock = context.clock
        self.other_engines = other_engines
        self.listeners = listeners
        self._lock = self.storage.table_lock(self.clock, context.policy.lock_expiry)
        self._depth = 0
        self._last_time = ""
        self._zone: tzinfo | None = UTC
        self.holds_the_lock = self._outcome_unknown = self._is_writing = False
        self._reading: Reading | None = None  # the last one for a write
        self.is_resumed = False  # whether the lock is held on from this handle's last release

    @property
    def waited(self) -> bool:
        return self._lock.waited

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock. Calls may nest. After a failed `publish` it is taken afresh, which settles the outcome."""
        stop_sharing()
        if self._outcome_unknown:
            self._release()
        if not self.holds_the_lock and not self._lock.acquire(timeout=_LOCK_WAIT_MINUTES * 60):
            raise BusyError(
                f"Another process has held the lock of {self.storage.location} for {_LOCK_WAIT_MINUTES} minutes. "
                "Let it finish, or end it if it hangs, then run this again."
            )
        self.holds_the_lock = True
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._release()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Take snapshots from the view that this handle keeps between writes. A failure drops that view."""
        self._is_writing = True
        try:
            yield
        except RetryableError:
            raise
        except BaseException:
            self.storage.caches.of(WarmView).clear()
            raise
        finally:
            self._is_writing = False

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Hold the lock for a short write, if this handle was the last to hold it. Otherwise do nothing.

        The reading from before the lock then serves under it. If another process has had the lock after all, the
        first `publish` raises LockLostError.
        """
        if self.holds_the_lock or self.storage.last_release() is None:
            yield
            return
        if not self._has_recent_reading:
            stop_sharing()
            self.snapshot_for_staging()
        assert self._reading
        snapshot = Snapshot.of(self._reading)
        is_quiet = not (snapshot.properties.is_repaired or snapshot.timeline.unfinished_writes)
        if is_quiet and self._lock.resume(self._reading.last_release):
            # A later time is another process's, so the attempt would be in vain.
            self.holds_the_lock = self.is_resumed = snapshot.timeline.latest <= self._lock.latest_published
            if not self.is_resumed:
                self._lock.release()
        with self.locked() if self.is_resumed else nullcontext():
            yield

    def stop_resuming(self) -> None:
        """Let others have the lock that `resumed` holds, since the write is not short after all."""
        if self.is_resumed:
            self._release()

    @property
    def unchanged_snapshot(self) -> Snapshot | None:
        """Return the snapshot that a resumed write began from, unless the table must be read again to commit."""
        if not (self.is_resumed and self._reading and self._has_recent_reading):
            return None
        snapshot = Snapshot.of(self._reading)
        return None if snapshot.timeline.has_active_commit_of_others else snapshot

    def snapshot(self) -> Snapshot:
        """Load the table, if we may change it. Unless the lock is held, it may lack a commit under way."""
        if not self._is_writing:
            properties = load_any_properties(self.storage)
            self._admit(properties)
            return Snapshot(properties, Moment(Timeline.load(self.storage, properties.version, at_rest=True)))
        reading = self._reading if self.is_resumed and self._reading else Reading.begin(self.storage, self.clock)
        snapshot = Snapshot.of(reading)
        self._admit(snapshot.properties)
        view, tenure = self.storage.caches.of(WarmView), self._lock.tenure if self.holds_the_lock else None
        return replace(snapshot, has_no_failed_write=view.rules_out_failed_writes(snapshot.timeline, tenure))

    def snapshot_for_staging(self) -> Snapshot:
        """Load the table without the lock, for a write that `resumed` may go on with."""
        self._reading = shared_reading(self.storage) or Reading.begin(self.storage, self.clock)
        snapshot = Snapshot.of(self._reading)
        self._admit(snapshot.properties)
        return snapshot

    def next_time(self, timeline: Timeline) -> str:
        """Take a time that no instant has had."""
        # The last instant may have been taken back, by a process that is still deleting what bears its time.
        after = max(self._last_time, self._lock.latest_published)
        self._last_time = timeline.next_time(self.clock.now(), after, self._zone)
        return self._last_time

    def present_time(self, timeline: Timeline) -> str:
        """Return a time after all that are taken, without taking it."""
        return timeline.next_time(self.clock.now(), self._last_time, self._zone)

    def publish(self, path: str, content: bytes) -> None:
        """Make a file appear, if nobody else has held the lock since the caller loaded its snapshot.

        No later time from `next_time` is at or before one in its name.
        """
        self._outcome_unknown = True
        self._lock.publish(path, content)
        self._outcome_unknown = False

    def confirm(self) -> None:
        """Raise if another process may have held the lock since the caller took it. No lock fences a delete."""
        self._outcome_unknown = True
        self._lock.confirm()
        self._outcome_unknown = False

    @property
    def _has_recent_reading(self) -> bool:
        return self._reading is not None and self.clock.elapsed() - self._reading.began <= _READING_SECONDS

    def _admit(self, properties: TableProperties) -> None:
        properties.require_writable()
        self._zone = properties.zone

    def _release(self) -> None:
        self.is_resumed = False
        held, self.holds_the_lock, self._outcome_unknown = self.holds_the_lock, False, False
        if held:
            self._lock.release()
