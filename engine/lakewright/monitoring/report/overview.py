"""An overview is what the report shows of one table, cut down to a size that a page can hold."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from heapq import nlargest
from typing import NamedTuple, Self

from lakewright.config.table import TableContract
from lakewright.format.instants import CommitSummary, Instant, parse_time
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot

# Each is four times the last, up to the default `max_file_size` and beyond.
SIZE_STEPS = tuple(2**power for power in range(14, 31, 2))

_MAX_LOGS_DRAWN = 24
_MAX_PARTITIONS = 12
_LANES = {
    "compaction": "compaction",
    "logcompaction": "compaction",
    "compact": "compaction",
    "log_compact": "compaction",
    "clustering": "clustering",
    "cluster": "clustering",
    "clean": "cleaning",
    "rollback": "rollback",
    "restore": "rollback",
}


class Event(NamedTuple):
    instant: Instant
    began: datetime
    ended: datetime | None
    summary: CommitSummary | None

    @property
    def name(self) -> str:
        return self.summary.operation.replace("_", " ") if self.summary else self.instant.action

    @property
    def lane(self) -> str:
        return _LANES.get(self.summary.operation if self.summary else self.instant.action, "write")

    @property
    def took(self) -> timedelta | None:
        return self.ended - self.began if self.ended else None

    @property
    def rows(self) -> int:
        summary = self.summary
        return summary.rows_inserted + summary.rows_updated + summary.rows_deleted if summary else 0


class Slice(NamedTuple):
    """`log_parts` are its logs' sizes in order, the last of them standing for any that follow."""

    partition: str
    file_id: str
    instant: str
    base: int
    logs: int
    log_parts: tuple[int, ...]

    @classmethod
    def of(cls, stored: FileSlice) -> Self:
        sizes = [log.size for log in stored.logs_to_merge]
        parts = [*sizes[:_MAX_LOGS_DRAWN], sum(sizes[_MAX_LOGS_DRAWN:])]
        base = stored.base.size if stored.base else 0
        return cls(stored.partition, stored.file_id, stored.instant, base, len(sizes), tuple(filter(None, parts)))

    @property
    def log_bytes(self) -> int:
        return sum(self.log_parts)

    @property
    def size(self) -> int:
        return self.base + self.log_bytes


class Partition(NamedTuple):
    name: str
    slices: int
    base: int
    log_bytes: int

    @property
    def size(self) -> int:
        return self.base + self.log_bytes


class TableOverview(NamedTuple):
    """`base_files` and `log_files` are histograms: a count below each of `SIZE_STEPS`, then one above them all."""

    contract: TableContract
    version: int
    events: tuple[Event, ...]  # the latest, and older ones that are pending
    base_files: tuple[int, ...]
    log_files: tuple[int, ...]
    slices: tuple[Slice, ...]  # those with the most log data, then the largest
    partitions: tuple[Partition, ...]  # the largest

    @classmethod
    def of(cls, snapshot: Snapshot, max_events: int, max_slices: int) -> Self:
        timeline, zone = snapshot.timeline, snapshot.properties.zone
        shown = sorted({*timeline.instants[-max_events:], *timeline.pending()[:max_events]}, key=lambda i: i.requested)
        timeline.read_ahead(each for each in shown if each.requested in timeline.commits)
        events = (
            Event(
                each,
                parse_time(each.requested, zone),
                parse_time(each.completed, zone) if each.completed else None,
                timeline.metadata(each).summary if each.requested in timeline.commits else None,
            )
            for each in shown
        )
        stored = snapshot.file_slices
        slices, by_partition = list(map(Slice.of, stored)), defaultdict(list)
        for each in slices:
            by_partition[each.partition].append(each)
        partitions = (
            Partition(name, len(members), sum(each.base for each in members), sum(each.log_bytes for each in members))
            for name, members in by_partition.items()
        )
        return cls(
            contract=snapshot.contract,
            version=snapshot.properties.version,
            events=tuple(events),
            base_files=_histogram([each.base.size for each in stored if each.base]),
            log_files=_histogram([log.size for each in stored for log in each.logs_to_merge]),
            slices=tuple(nlargest(max_slices, slices, key=lambda each: (each.log_bytes, each.base))),
            partitions=tuple(nlargest(_MAX_PARTITIONS, partitions, key=lambda each: each.size)),
        )


def _histogram(sizes: Sequence[int]) -> tuple[int, ...]:
    counts = [0] * (len(SIZE_STEPS) + 1)
    for size in sizes:
        counts[bisect_right(SIZE_STEPS, size)] += 1
    return tuple(counts)
