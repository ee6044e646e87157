"""Services are asked whether they are due on one state of the table, for which no data file is opened."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from lakewright.config.table import TablePolicy
from lakewright.execution.lazy import lazy
from lakewright.format.instants import Instant, parse_time
from lakewright.interop.writers import OtherWriters
from lakewright.services.listing import ListingScan
from lakewright.services.retention import ArchivalPlan, Retention, RetentionCutoff, plan_archival
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot

BACKLOG_COMMITS, BACKLOG_FILES = 50, 50_000


@dataclass
class Reclaimable:
    """This counts what a cleaning would delete. `since` is when the oldest of it was superseded."""

    files: int = 0
    bytes: int = 0
    since: str | None = None
    current_slices: list[FileSlice] = field(default_factory=list)


@dataclass(frozen=True)
class TableState:
    snapshot: Snapshot
    policy: TablePolicy
    retention: Retention
    now: datetime

    def age(self, time: str) -> timedelta:
        return max(self.now - parse_time(time, self.snapshot.properties.zone), timedelta(0))

    def stuck_instants(self, after: timedelta) -> list[Instant]:
        """Return the instants that were requested more than `after` ago, and have not completed."""
        return [each for each in self.snapshot.timeline.pending() if self.age(each.requested) > after]

    @lazy
    def abandoned_instants(self) -> list[Instant]:
        """These instants are pending, and no process works on them."""
        timeline = self.snapshot.timeline
        other_writers = OtherWriters(timeline, take_turns=self.policy.outside_writers == "take_turns")
        return list(filter(other_writers.is_abandoned, timeline.pending()))

    @lazy
    def archival_plan(self) -> ArchivalPlan:
        return plan_archival(self.snapshot, self.policy.timeline_commits)

    @lazy
    def reclaimable(self) -> Reclaimable:
        return self.cleaning_backlog or self._count_reclaimable(self.snapshot.stored_groups())

    @lazy
    def cleaning_backlog(self) -> Reclaimable | None:
        """A backlog is so many files to clean that what their commits say of them might not fit in memory."""
        if count_undigested_commits(self.snapshot) < BACKLOG_COMMITS:
            return None
        reclaimable = self._count_reclaimable(ListingScan(self.snapshot.timeline))
        return reclaimable if reclaimable.files >= BACKLOG_FILES else None

    def _count_reclaimable(self, groups: Iterable[tuple[list[FileSlice], str | None]]) -> Reclaimable:
        retention = Retention.of(self.policy, self.retention)
        cutoff, total = RetentionCutoff(self.snapshot, retention, self.now), Reclaimable()
        for slices, replaced_at in groups:
            total.current_slices += [] if replaced_at else slices[-1:]
            for file_slice, superseded_at in cutoff.obsolete_slices(slices, replaced_at):
                total.files += len(file_slice.files)
                total.bytes += file_slice.size
                total.since = min(total.since or superseded_at, superseded_at)
        return total


def count_undigested_commits(snapshot: Snapshot) -> int:
    """Count the commits that a new handle must read, because no digest covers them."""
    digest = snapshot.timeline.digest
    return sum(not (digest and digest.covers(commit)) for commit in snapshot.timeline.commits.values())
