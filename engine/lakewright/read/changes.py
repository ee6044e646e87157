"""This module reads incrementally: the rows that commits changed, by completion time."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import ConfigError, CorruptTableError, TimeRangeError, UnsupportedTableError
from lakewright.execution.lazy import lazy
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import Instant
from lakewright.read.request import ReadRequest
from lakewright.read.scan import Rows, Scan
from lakewright.read.times import Time, instant_time
from lakewright.schema.meta import COMMIT_TIME
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Moment, Timeline

EARLIEST = "earliest"


class Changes(Scan):
    """Scans changes. Give its `until` as the next read's `since`, and no change is missed or read twice."""

    def __init__(self, schema: pa.Schema, rows: Rows, until: str) -> None:
        super().__init__(schema, rows)
        self.until = until


@dataclass(frozen=True)
class CommitRange:
    """A range holds the commits that completed after `since` (empty for the earliest), up to the moment of `end`."""

    since: str
    end: Snapshot

    @classmethod
    def of(cls, snapshot: Snapshot, since: Time, until: Time | None, every_commit: bool) -> Self:
        """Without `every_commit`, a read from the earliest to now needs none of the archive."""
        if since is None:
            raise ConfigError(f"Give `since`: an instant's completion time, a datetime with a zone, or {EARLIEST!r}.")
        zone, timeline = snapshot.properties.zone, snapshot.timeline
        start = "" if since == EARLIEST or not (start := instant_time(since, zone)).strip("0") else start
        last = None if until is None else instant_time(until, zone)
        if last is not None and last < start:
            raise ConfigError(f"`until` ({last}) is before `since` ({start}). Swap them.")
        if start or every_commit or last:
            timeline = timeline.with_archive_since(start if start or every_commit else last or "")
        # A time sorts before the same time with anything after it, so the first bound is exclusive.
        bounds = [(last, "~")] if last else []
        unfinished = timeline.first_unfinished_write
        if unfinished and (sorts_at := timeline.dialect.fixed_completion(unfinished.requested)):
            bounds.append((sorts_at, ""))  # A reader that went past it would miss it.
        commit_range = cls(start, snapshot.at(Moment(timeline, completed_by=min(bounds, default=None))))
        commit_range._refuse_if_restored()
        if last or every_commit:
            commit_range._refuse_if_cleaned(every_commit)
        return commit_range

    def refuse_to_pass(self, rename: str | None) -> None:
        """The changes from before the commit that renamed a column would be null under its new name."""
        times = [commit.requested for commit in self.writes]
        if rename in times[1:]:
            last = self.writes[times.index(rename) - 1].completion[0]
            raise TimeRangeError(
                f"A column of {self.end.storage.location} was renamed within this range, so its changes have two sets "
                f"of names. Read them in two steps: with `until` {last}, and then with that as `since`."
            )

    def _refuse_if_restored(self) -> None:
        """A reader that has seen a discarded commit holds rows that no later change would take back."""
        timeline = self.end.timeline
        last_seen = max((each.last_time for each in timeline.by_completion if each.last_time <= self.since), default="")
        restores = (each for each in timeline.instants if each.action == "restore" and each.requested > self.since)
        for restore in restores if last_seen != self.since else ():
            if min(timeline.undone_by(restore), default="~") <= self.since:
                raise TimeRangeError(
                    f"The restore {restore.requested} of {timeline.storage.location} discarded commits from before "
                    f"{self.since}, so the changes since then are unknown. Start again from {EARLIEST!r}."
                )

    def _refuse_if_cleaned(self, every_commit: bool) -> None:
        """A digest forgets the files that cleaning took, so they would not be missed."""
        timeline, moment = self.end.timeline, self.end.moment
        if not timeline.digest or not (earliest := timeline.earliest_retained):
            return
        end = max(filter(moment.shows, timeline.commits), default=earliest)
        lacks_end = end < earliest and end not in timeline.savepoints
        # A change is found by comparing with the state before its commit.
        if self.commits and (lacks_end or (every_commit and any(each.requested <= earliest for each in self.writes))):
            raise self.end.cleaned_error("that far back")

    @lazy
    def commits(self) -> list[Instant]:
        """The range's commits come in order of completion, and include those of services."""
        timeline, moment = self.end.timeline, self.end.moment
        return [c for c in timeline.by_completion if c.completion[0] > self.since and moment.shows(c.requested)]

    @lazy
    def writes(self) -> list[Instant]:
        timeline = self.end.timeline
        for commit in self.commits:
            if timeline.metadata(commit).is_blank:
                raise CorruptTableError(
                    f"The timeline file of {timeline.storage.location} for the {commit.action} {commit.requested} is "
                    "empty, so what it changed is unknown. Restore it from a backup, or read the snapshot."
                )
        return [commit for commit in self.commits if not timeline.metadata(commit).is_service]

    @property
    def until(self) -> str:
        return self.commits[-1].completion[0] if self.commits else self.since or EARLIEST


def groups_changed_by(timeline: Timeline, commit: Instant) -> set[FileGroup]:
    metadata = timeline.metadata(commit)
    named = ((file.partition, DataFileName.parse(file.name)) for file in metadata.files)
    written = {FileGroup(partition, name.file_id) for partition, name in named if name}
    return written.union(map(FileGroup._make, metadata.replaced))


def latest_changes(commit_range: CommitRange, request: ReadRequest) -> Changes:
    """Whole file groups are merged before the filter, so a late row that lost is no change."""
    timeline = commit_range.end.timeline
    if not commit_range.end.properties.has_meta_columns:
        raise UnsupportedTableError(
            f"{timeline.storage.location} has no meta columns (hoodie.populate.meta.fields=false), so its rows do not "
            "say when they changed, and an incremental read is not possible. Use cdc=True, or read the snapshot."
        )
    if not commit_range.since:
        return Changes(request.schema, request.rows(), commit_range.until)

    # A row has a service's time only if the service lost its own. It may be a change, so it is given.
    times = {commit.requested for commit in commit_range.commits}
    # Clustering moves a changed row to a new group. Compaction leaves it in its own.
    replacing = (commit for commit in commit_range.commits if commit.action == "replacecommit")
    groups = set().union(*(groups_changed_by(timeline, commit) for commit in (*commit_range.writes, *replacing)))
    written = {commit.requested for commit in commit_range.writes}
    changed = pc.field(COMMIT_TIME).isin(pa.array(sorted(times), pa.string()))
    # The archive may have lost commits. One that was requested after `since` cannot have completed before it.
    if unrecorded := commit_range.since < timeline.start:
        changed |= (pc.field(COMMIT_TIME) > commit_range.since) & (pc.field(COMMIT_TIME) < timeline.start)

    def if_touched(each: FileSlice) -> FileSlice | None:
        is_touched = unrecorded or each.group in groups or any(file.instant in written for file in each.files)
        return each if is_touched else None

    return Changes(request.schema, request.with_original_times().matching(changed).rows(if_touched), commit_range.until)
