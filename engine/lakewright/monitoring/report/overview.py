"""An overview is what the report shows of one table, cut down to a size that a page can hold."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from heapq import nlargest

from lakewright.format.instants import Instant, parse_time
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot

# Each is four times the last, up to the default `max_file_size` and beyond.
SIZE_STEPS = tuple(2**power for power in range(14, 31, 2))

_MAX_LOGS_DRAWN = 24
_MAX_PARTITIONS = 12
# An instant is drawn on the lane that lists its operation or action, or else among the writes.
LANES = {
    "write": (),
    "compaction": ("compaction", "logcompaction", "compact", "log_compact"),
    "clustering": ("clustering", "cluster"),
    "cleaning": ("clean",),
    "rollback": ("rollback", "restore"),
}


class Event:
    """An event is an instant of the timeline, with its times and what it wrote."""

    def __init__(self, instant: Instant, snapshot: Snapshot) -> None:
        timeline, zone = snapshot.timeline, snapshot.properties.zone
        self.instant = instant
        self.began = parse_time(instant.requested, zone)
        self.ended = parse_time(instant.completed, zone) if instant.completed else None
        self.took = self.ended - self.began if self.ended else None
        self.summary = summary = timeline.metadata(instant).summary if instant.requested in timeline.commits else None
        self.rows = summary.rows_inserted + summary.rows_updated + summary.rows_deleted if summary else 0
        operation = summary.operation if summary else instant.action
        self.name = operation.replace("_", " ")
        self.lane = next((lane for lane, operations in LANES.items() if operation in operations), "write")


class Slice:
    """`log_parts` are its logs' sizes in order, the last of them standing for any that follow."""

    def __init__(self, stored: FileSlice) -> None:
        sizes = [log.size for log in stored.logs_to_merge]
        self.partition, self.file_id, self.instant = stored.partition, stored.file_id, stored.instant
        self.base = stored.base.size if stored.base else 0
        self.logs, self.log_bytes = len(sizes), sum(sizes)
        self.log_parts = tuple(filter(None, [*sizes[:_MAX_LOGS_DRAWN], sum(sizes[_MAX_LOGS_DRAWN:])]))
        self.size = self.base + self.log_bytes


class Partition:
    def __init__(self, name: str, slices: Sequence[Slice]) -> None:
        self.name, self.slices = name, len(slices)
        self.base = sum(each.base for each in slices)
        self.log_bytes = sum(each.log_bytes for each in slices)
        self.size = self.base + self.log_bytes


class TableOverview:
    """It holds the latest and the pending events, the slices with the most log data, and the largest partitions."""

    def __init__(self, snapshot: Snapshot, max_events: int, max_slices: int) -> None:
        timeline, stored = snapshot.timeline, snapshot.file_slices
        self.contract = snapshot.contract
        shown = sorted({*timeline.instants[-max_events:], *timeline.pending()[:max_events]}, key=lambda i: i.requested)
        timeline.read_ahead(each for each in shown if each.requested in timeline.commits)
        self.events = [Event(each, snapshot) for each in shown]
        self.base_files = _histogram(each.base.size for each in stored if each.base)
        self.log_files = _histogram(log.size for each in stored for log in each.logs_to_merge)

        slices, by_partition = list(map(Slice, stored)), defaultdict(list)
        for each in slices:
            by_partition[each.partition].append(each)
        partitions = (Partition(name, members) for name, members in by_partition.items())
        self.slices = nlargest(max_slices, slices, key=lambda each: (each.log_bytes, each.base))
        self.partitions = nlargest(_MAX_PARTITIONS, partitions, key=lambda each: each.size)


def _histogram(sizes: Iterable[int]) -> list[int]:
    """Count the sizes below each of `SIZE_STEPS`, then those above them all."""
    counts = Counter(bisect_right(SIZE_STEPS, size) for size in sizes)
    return [counts[step] for step in range(len(SIZE_STEPS) + 1)]
