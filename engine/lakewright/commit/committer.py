"""A table's timeline, as one operation changes it: only under the lock, and only by publishing through it."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, timedelta, tzinfo
from typing import Self

from lakewright.clock import Clock
from lakewright.config.table import TablePolicy
from lakewright.errors import BusyError
from lakewright.interop.writers import Outsiders
from lakewright.snapshot.snapshot import Snapshot, load_properties
from lakewright.snapshot.timeline import Moment, Timeline
from lakewright.storage import Storage

_LOCK_WAIT_MINUTES = 15


class Committer:
    """For one thread. With `take_turns`, other engines are known not to run meanwhile."""

    def __init__(
        self,
        storage: Storage,
        clock: Clock,
        expiry: timedelta,
        take_turns: bool = False,
        builds_metadata_table: bool = False,
    ) -> None:
        self.storage = storage
        self.clock = clock
        self.expiry = expiry
        self.take_turns = take_turns
        self.builds_metadata_table = builds_metadata_table
        self._lock = storage.table_lock(clock, expiry)
        self._depth = 0
        self._last_time = ""
        self._zone: tzinfo | None = UTC
        self._held = self._in_doubt = False

    @classmethod
    def under(cls, policy: TablePolicy, storage: Storage, clock: Clock) -> Self:
        return cls(storage, clock, policy.lock_expiry, policy.outside_writers == "take_turns", policy.metadata_table)

    @property
    def waited(self) -> bool:
        return self._lock.waited

    @property
    def holds_the_lock(self) -> bool:
        return self._held

    @contextmanager
    def locked(self) -> Iterator[None]:
        """May be nested. After a failed `publish` it takes the lock afresh, which settles what became of that."""
        if self._in_doubt:
            self._release()
        if not self._held and not self._lock.acquire(timeout=_LOCK_WAIT_MINUTES * 60):
            raise BusyError(
                f"Another process has held the lock of {self.storage.location} for {_LOCK_WAIT_MINUTES} minutes. "
                "Let it finish, or end it if it hangs, then run this again."
            )
        self._held = True
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._release()

    def snapshot(self) -> Snapshot:
        """The table as it is now, if we may change it. Unless the lock is held, it may lack a commit under way."""
        properties = load_properties(self.storage)
        properties.require_writable()
        self._zone = properties.zone
        return Snapshot(properties, Moment(Timeline.load(self.storage, properties.version, at_rest=True)))

    def outsiders(self, timeline: Timeline, own: str = "") -> Outsiders:
        return Outsiders(timeline, own, self.take_turns)

    def next_time(self, timeline: Timeline) -> str:
        # The last instant may have been taken back, by a process that is still deleting what bears its time.
        after = max(self._last_time, self._lock.latest_published)
        self._last_time = timeline.next_time(self.clock.now(), after, self._zone)
        return self._last_time

    def time_of_completion(self, timeline: Timeline) -> str:
        """For a commit of version 6 to record. From version 8, the name of its file has it."""
        return "" if timeline.version >= 8 else timeline.next_time(self.clock.now(), self._last_time, self._zone)

    def publish(self, path: str, content: bytes) -> None:
        """Make a file appear, if nobody else has held the lock since the caller loaded its snapshot.

        No later time from `next_time` is at or before one in its name.
        """
        self._in_doubt = True
        self._lock.publish(path, content)
        self._in_doubt = False

    def confirm(self) -> None:
        """Raise if another process may have held the lock since the caller took it. No lock fences a delete."""
        self._in_doubt = True
        self._lock.confirm()
        self._in_doubt = False

    def _release(self) -> None:
        held, self._held, self._in_doubt = self._held, False, False
        if held:
            self._lock.release()
