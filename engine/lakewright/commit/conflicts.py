"""Whether a write may still complete, given what reached the timeline after it began. Keys are compared elsewhere."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass

from lakewright.errors import BusyError, WriteConflictError
from lakewright.format.file_names import DataFileName, bucket_of
from lakewright.format.instants import Instant
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Timeline


@dataclass(frozen=True)
class Footprint:
    """What a write changes. `snapshot` is the one that it began from, with the schema that it will record."""

    snapshot: Snapshot
    groups: Set[FileGroup]
    replaces: Callable[[str], bool] | None
    blocking: bool  # whether it needs its file groups to itself

    def rivals(self, now: Timeline) -> list[Instant]:
        """The commits of rows that completed meanwhile. Raise if anything but their keys can be in the way."""
        began, rivals = self.snapshot.timeline, []
        for theirs in now.pending("clustering", "replacecommit"):
            if self._meets(now.clustered_groups(theirs)):
                raise BusyError(
                    f"The clustering {theirs.requested} of {now.storage.location} is rewriting files that this write "
                    "changes. None of this write is visible; let the clustering finish, then run it again."
                )
        for theirs in now.instants:
            before = began.get(theirs.requested)
            if before == theirs:
                continue
            if _is_compaction(now, theirs):
                # One planned before we began is no conflict: our logs join the slice that it makes.
                if before is None and self.blocking and self._meets(now.compacted_groups(theirs)):
                    raise conflict(now, theirs, "took one of its file groups")
            elif theirs.requested in now.commits:
                if reason := self._clash(now, theirs):
                    raise conflict(now, theirs, reason)
                rivals.append(theirs)
        return rivals

    def _clash(self, now: Timeline, theirs: Instant) -> str | None:
        commit = now.metadata(theirs)
        if theirs.action == "replacecommit":
            return "replaced files"
        if commit.avro_schema not in (None, self.snapshot.avro_schema):
            return "recorded another schema"
        if self.replaces and any(self.replaces(file.partition) for file in commit.files):
            return "wrote to a partition that it replaces"
        names = ((file.partition, DataFileName.parse(file.name)) for file in commit.files)
        if self.blocking and self._meets(FileGroup(partition, name.file_id) for partition, name in names if name):
            return "changed one of its file groups"
        return None

    def _meets(self, groups: Iterable[FileGroup]) -> bool:
        def place(group: FileGroup) -> tuple[str, object]:
            # Two new groups for one bucket would have different ids.
            return (group.partition, bucket_of(group.file_id)) if self.snapshot.contract.buckets else group

        return not set(map(place, self.groups)).isdisjoint(map(place, groups))


def conflict(now: Timeline, theirs: Instant, reason: str) -> WriteConflictError:
    return WriteConflictError(
        f"During this write to {now.storage.location}, the {theirs.action} {theirs.requested} {reason}. "
        "None of this write is visible; run it again."
    )


def compactions_after(timeline: Timeline, time: str) -> list[Instant]:
    return [each for each in timeline.instants if each.requested > time and _is_compaction(timeline, each)]


def _is_compaction(timeline: Timeline, instant: Instant) -> bool:
    if instant.state == "completed" and instant.action == "commit":
        return timeline.metadata(instant).summary.operation == "compact"
    return instant.action == "compaction"
