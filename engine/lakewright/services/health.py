"""A table's health, from its timeline and its listing: no data file is opened."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from statistics import median
from typing import Literal

from lakewright.config.table import TablePolicy
from lakewright.execution.lazy import lazy
from lakewright.format.instants import Instant, parse_time
from lakewright.interop.writers import Outsiders, OutsideWriter, unlocked_writer
from lakewright.services import archival, clustering, compaction, expiry, log_compaction
from lakewright.services.retention import Horizon, Retention
from lakewright.services.sorting import Sorting
from lakewright.services.walk import Walk
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot

# In the order in which they run on one table: each leaves less for the next, and archival waits for cleaning.
Service = Literal["rollback", "expire", "cluster", "compact", "compact_logs", "clean", "archive"]

# A benefit is in bytes that a query need no longer read. These say what other things are worth in them.
_PER_FILE = 2**20  # opening a file on an object store takes as long as reading this
_PER_LOG_BYTE = 4  # merging is slower than reading
_PER_STORED_BYTE = 0.1
_PER_INSTANT = 2**16
_PER_DEAD_INSTANT = 2**30  # it holds up cleaning and archival
_LEAST_ARCHIVED = 10  # as in Hudi, which archives at 30 commits down to 20
BACKLOG_COMMITS, BACKLOG_FILES = 50, 50_000


@dataclass(frozen=True, slots=True)
class Need:
    """A service that is due. It will read `bytes` and handle `files`."""

    service: Service
    reason: str
    bytes: int
    files: int
    benefit: float


@dataclass(frozen=True, slots=True)
class Health:
    """Counts are of the current slices, but for what is `reclaimable`. An age is None if there is nothing to be old."""

    file_groups: int
    bytes: int
    partitions: int
    partition_skew: float  # the largest partition's bytes, over the median's
    log_files: int
    log_bytes: int
    read_optimized_age: timedelta | None  # since the oldest change that this view lacks
    small_files: int  # those that a clustering could join
    reclaimable_files: int
    reclaimable_bytes: int
    reclaimable_age: timedelta | None  # since the oldest of them was superseded
    timeline_length: int
    archival_held_by: str | None
    savepoints: tuple[str, ...]
    stuck: tuple[Instant, ...]
    last_write: Instant | None
    last_write_age: timedelta | None
    needs: tuple[Need, ...]
    later_needs: tuple[Need, ...] = ()  # what may be due once those are met
    outside_writer: OutsideWriter | None = None  # another engine that shares no lock with us


@dataclass
class _Tally:
    """What a cleaning would delete, and the current slices."""

    files: int = 0
    bytes: int = 0
    since: str | None = None
    slices: list[FileSlice] = field(default_factory=list)


def stuck_instants(snapshot: Snapshot, after: timedelta, now: datetime) -> list[Instant]:
    zone = snapshot.properties.zone
    return [each for each in snapshot.timeline.pending() if now - parse_time(each.requested, zone) > after]


@dataclass(frozen=True)
class Examination:
    snapshot: Snapshot
    policy: TablePolicy
    retention: Retention
    now: datetime

    def health(self, stuck_after: timedelta) -> Health:
        timeline, reclaimable = self.snapshot.timeline, self._reclaimable
        slices = self._backlog.slices if self._backlog else self.snapshot.file_slices
        logs = [log for each in slices for log in each.logs_to_merge]
        sizes: Counter[str] = Counter()
        for each in slices:
            sizes[each.partition] += each.size
        small = Counter(each.partition for each in slices if clustering.is_small(each, self.policy))
        writes = (each for each in reversed(timeline.by_completion) if not timeline.metadata(each).is_service)
        last_write = next(writes, None)
        last_written = last_write.last_time if last_write else max((each.last_write for each in slices), default=None)
        oldest_logs = (timeline.completion_of(each.logs[0].instant) for each in slices if each.logs)
        needs = tuple(self.needs()) if self.snapshot.properties.is_ours else ()
        return Health(
            file_groups=len(slices),
            bytes=sizes.total(),
            partitions=len(sizes),
            partition_skew=max(sizes.values()) / max(median(sizes.values()), 1) if sizes else 1.0,
            log_files=len(logs),
            log_bytes=sum(log.size for log in logs),
            read_optimized_age=self._age(min(oldest_logs, default=None)),
            small_files=0 if clustering.why_never(self.snapshot) else sum(n for n in small.values() if n > 1),
            reclaimable_files=reclaimable.files,
            reclaimable_bytes=reclaimable.bytes,
            reclaimable_age=self._age(reclaimable.since),
            timeline_length=len(timeline.instants),
            archival_held_by=None if self._backlog else self._archival.held_by,
            savepoints=tuple(sorted(timeline.savepoints)),
            stuck=tuple(stuck_instants(self.snapshot, stuck_after, self.now)),
            last_write=last_write,
            last_write_age=self._age(last_written),
            needs=needs,
            later_needs=(self._surplus,) if needs and self._surplus and self._surplus not in needs else (),
            outside_writer=unlocked_writer(self.snapshot, self.policy),
        )

    def needs(self) -> Iterator[Need]:
        """What one service takes is left out of the later ones."""
        snapshot, policy, timeline = self.snapshot, self.policy, self.snapshot.timeline
        outsiders = Outsiders(timeline, take_turns=policy.outside_writers == "take_turns")
        idle = list(filter(outsiders.is_abandoned, timeline.pending()))
        waiting = [each for each in idle if each in compaction.scheduled(timeline)]
        if dead := [each for each in idle if each not in waiting and each.action != "clean" and self._is_ours(each)]:
            reason = f"nothing works on the {dead[0].action} {dead[0].requested}"
            yield Need("rollback", reason, 0, len(dead), _PER_DEAD_INSTANT * len(dead))

        if self._backlog:
            yield from self._cleaning_need(idle)
            return

        taken = set()
        if policy.partition_ttl and (
            old := expiry.plan(snapshot, policy.partition_ttl, policy.partition_ttl_by, self.now)
        ):
            taken = {each.group for each in old}
            reason = f"{_counted(len({each.partition for each in old}), 'partition')} past `partition_ttl`"
            yield Need("expire", reason, 0, len(old), sum(each.size + _PER_FILE for each in old))

        sorting = Sorting(policy.sort_by, policy.sort_order)
        sorting.check(snapshot.schema)
        rewrites = clustering.plan(snapshot, policy, sorting, due_only=True)
        if ill := [each for rewrite in rewrites for each in rewrite.slices if each.group not in taken]:
            taken |= {each.group for each in ill}
            yield self._clustering_need(ill, sorting)

        why = partial(compaction.why_due, snapshot=self.snapshot, policy=policy, now=self.now)
        due = [each for each in compaction.plan(snapshot, why) if each.group not in taken]
        reasons = [f"{_counted(n, 'slice')} past `{name}`" for name, n in Counter(map(why, due)).items()]
        reasons += [f"the plan {each.requested} waits" for each in waiting]
        due += [each for plan in waiting for each in compaction.scheduled_slices(snapshot, plan)]
        if reasons:
            taken |= {each.group for each in due}
            benefit = sum(map(_merging_cost, due)) + _PER_DEAD_INSTANT * len(waiting)
            yield Need("compact", ", ".join(reasons), *_extent(due), benefit)

        joinable = log_compaction.plan(snapshot, policy.memory_budget, log_compaction.DUE_AT_LOGS)
        if many := [log_compaction.as_read(each) for each in joinable if each.group not in taken]:
            reason = f"{_counted(len(many), 'slice')} with {log_compaction.DUE_AT_LOGS} or more small logs"
            yield Need("compact_logs", reason, *_extent(many), sum(_PER_FILE * (len(each.logs) - 1) for each in many))

        yield from self._cleaning_need(idle)

        if self._surplus and (self._archival.instants or archival.undigested(timeline) > policy.timeline_commits):
            yield self._surplus

    @lazy
    def _surplus(self) -> Need | None:
        """The need for archival, were nothing to hold it up."""
        commits, kept = len(self.snapshot.timeline.commits), self.policy.timeline_commits
        if (surplus := commits - kept) < min(_LEAST_ARCHIVED, kept):
            return None
        return Need("archive", f"{_counted(commits, 'commit')} on the timeline", 0, surplus, _PER_INSTANT * surplus)

    def _is_ours(self, pending: Instant) -> bool:
        """Another engine's clustering or log compaction is left for it to execute."""
        timeline = self.snapshot.timeline
        undone = pending in timeline.unfinished_writes or timeline.is_revocable(pending)
        return undone or pending.action in ("rollback", "restore")

    def _clustering_need(self, slices: list[FileSlice], sorting: Sorting) -> Need:
        small = [each for each in slices if clustering.is_small(each, self.policy)]
        large = [each for each in slices if clustering.is_oversized(each, self.policy)]
        unsorted = [each for each in slices if clustering.is_unsorted(each, sorting)]
        kinds = {"small file": small, "oversized file": large, "unsorted file": unsorted}
        reason = ", ".join(_counted(len(some), kind) for kind, some in kinds.items() if some)
        benefit = _PER_FILE * len(small) + sum(each.size / 2 for each in (*large, *unsorted))
        return Need("cluster", reason, *_extent(slices), benefit + sum(map(_merging_cost, slices)))

    def _cleaning_need(self, idle: list[Instant]) -> Iterator[Need]:
        files, unfinished = self._reclaimable.files, sum(each.action == "clean" for each in idle)
        if files or unfinished:
            benefit = _PER_STORED_BYTE * (self._reclaimable.bytes + _PER_FILE * files)
            reason = f"{_counted(files, 'file')} past the retention" if files else "a cleaning is unfinished"
            yield Need("clean", reason, 0, files, benefit + _PER_DEAD_INSTANT * unfinished)

    @lazy
    def _reclaimable(self) -> _Tally:
        return self._backlog or self._tally(self.snapshot.stored_groups())

    @lazy
    def _backlog(self) -> _Tally | None:
        """So many files to clean that what their commits say might not fit in memory. The other services then wait."""
        if archival.undigested(self.snapshot.timeline) < BACKLOG_COMMITS:
            return None
        tally = self._tally(Walk(self.snapshot.timeline))
        return tally if tally.files >= BACKLOG_FILES else None

    def _tally(self, groups: Iterable[tuple[list[FileSlice], str | None]]) -> _Tally:
        horizon, tally = Horizon(self.snapshot, self.retention, self.now), _Tally()
        for stored, replaced_at in groups:
            tally.slices += [] if replaced_at else stored[-1:]
            for each, end in horizon.obsolete(stored, replaced_at):
                tally.files += len(each.files)
                tally.bytes += each.size
                tally.since = min(tally.since or end, end)
        return tally

    @lazy
    def _archival(self) -> archival.ArchivalPlan:
        return archival.plan(self.snapshot, self.policy.timeline_commits)

    def _age(self, time: str | None) -> timedelta | None:
        return max(self.now - parse_time(time, self.snapshot.properties.zone), timedelta(0)) if time else None


def _merging_cost(file_slice: FileSlice) -> float:
    return sum(_PER_FILE + _PER_LOG_BYTE * log.size for log in file_slice.logs_to_merge)


def _extent(slices: list[FileSlice]) -> tuple[int, int]:
    return sum(each.size for each in slices), sum(len(each.files) for each in slices)


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
