"""A table's instants as they stood at one moment."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from typing import Self

from lakewright.errors import CorruptTableError
from lakewright.format import layout, records
from lakewright.format.commits import CommitMetadata
from lakewright.format.instants import STATES, WRITE_ACTIONS, Instant, format_time, parse_time
from lakewright.snapshot.files import FileGroup
from lakewright.storage import Storage


def path_of(instant: Instant) -> str:
    return layout.join(layout.TIMELINE, instant.file_name)


@dataclass(frozen=True)
class Timeline:
    """Each instant in its furthest state, in order of request. Contents are read when asked for."""

    storage: Storage = field(compare=False)
    instants: tuple[Instant, ...]
    savepoints: frozenset[str]

    @classmethod
    def load(cls, storage: Storage) -> Self:
        found = filter(None, (Instant.parse(entry.name) for entry in storage.list(layout.TIMELINE)))
        in_order = sorted(found, key=lambda instant: (instant.requested, STATES.index(instant.state)))
        # A savepoint has the time of the commit that it saves.
        savepoints = frozenset(instant.requested for instant in in_order if instant.action == "savepoint")
        furthest = {instant.requested: instant for instant in in_order if instant.action != "savepoint"}
        return cls(storage, tuple(furthest.values()), savepoints)

    def get(self, requested: str) -> Instant | None:
        return self._by_requested.get(requested)

    @cached_property
    def commits(self) -> dict[str, Instant]:
        """The completed instants that wrote data files, by requested time and in that order."""
        return {i.requested: i for i in self.instants if i.state == "completed" and i.action in WRITE_ACTIONS}

    def pending(self, *actions: str) -> list[Instant]:
        return [i for i in self.instants if i.state != "completed" and (not actions or i.action in actions)]

    def next_time(self, now: datetime) -> str:
        """A time after every one that is taken, even if the clock has stepped back."""
        latest = max((max(i.requested, i.completed or "") for i in self.instants), default="")
        time = format_time(now)
        return time if time > latest else format_time(parse_time(latest) + timedelta(milliseconds=1))

    def content(self, instant: Instant) -> records.Record:
        path = path_of(instant)
        try:
            return records.decode(self.storage.get(path))
        except (ValueError, FileNotFoundError) as error:
            raise CorruptTableError(
                f"{self.storage.location}/{path} cannot be read: {error}. Restore it from a backup."
            ) from error

    def plan(self, instant: Instant) -> records.Record:
        return self.content(instant.pending("requested"))

    def compacted_groups(self, compaction: Instant) -> set[FileGroup]:
        operations = self.plan(Instant(compaction.requested, "compaction")).get("operations") or ()
        return {FileGroup(operation["partitionPath"], operation["fileId"]) for operation in operations}

    def metadata(self, commit: Instant) -> CommitMetadata:
        return CommitMetadata(self.content(commit))

    def newest_first(self) -> Iterator[CommitMetadata]:
        """Commits' metadata, by completion."""
        return map(self.metadata, sorted(self.commits.values(), key=lambda i: i.completed or "", reverse=True))

    @cached_property
    def checkpoints(self) -> dict[str, str]:
        """Where each source stands. Other engines' commits carry no checkpoints, so look behind them."""
        carried = (commit.checkpoints for commit in self.newest_first())
        return next((found for found in carried if found is not None), {})

    @cached_property
    def earliest_retained(self) -> str | None:
        """The oldest commit that cleaning has left readable. A cleaning counts from the moment it is planned."""
        for instant in reversed(self.instants):
            if instant.action == "clean" and (retained := self.plan(instant).get("earliestInstantToRetain")):
                return str(retained["timestamp"])
        return None

    @cached_property
    def _by_requested(self) -> dict[str, Instant]:
        return {instant.requested: instant for instant in self.instants}
