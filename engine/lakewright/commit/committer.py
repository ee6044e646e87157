"""This module changes a table's timeline: only under the lock, and only by publishing through it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, tzinfo
from typing import Protocol

from lakewright.context import TableContext
from lakewright.errors import BusyError
from lakewright.format.commits import ExtraMetadata
from lakewright.format.instants import Instant
from lakewright.snapshot.snapshot import Snapshot, load_any_properties
from lakewright.snapshot.timeline import Moment, Timeline

_LOCK_WAIT_MINUTES = 15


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
        self.holds_the_lock = self._outcome_unknown = False

    @property
    def waited(self) -> bool:
        return self._lock.waited

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock. Calls may nest. After a failed `publish` it is taken afresh, which settles the outcome."""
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

    def snapshot(self) -> Snapshot:
        """Load the table, if we may change it. Unless the lock is held, it may lack a commit under way."""
        properties = load_any_properties(self.storage)
        properties.require_writable()
        self._zone = properties.zone
        return Snapshot(properties, Moment(Timeline.load(self.storage, properties.version, at_rest=True)))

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

    def _release(self) -> None:
        held, self.holds_the_lock, self._outcome_unknown = self.holds_the_lock, False, False
        if held:
            self._lock.release()
