"""A sync looks at all partitions, or only at those that commits have touched since the last sync."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from lakewright.format.instants import Instant
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import WRITING, Timeline

_MAX_REGISTERED_KEPT = 2000


@dataclass(frozen=True, slots=True)
class SyncMark:
    """A mark names each commit that a sync saw, since version 6 does not say in which order they completed."""

    entries: str  # a hash of what the catalog was told
    commits: frozenset[str]
    pending: frozenset[str]
    registered: tuple[str, ...]  # partitions that the catalog has, the last written first
    unmet: str | None = None  # what the catalog refused, while it took the rest

    @classmethod
    def of(cls, recorded: Mapping[str, Any]) -> Self:
        commits, pending = frozenset(recorded["commits"]), frozenset(recorded["pending"])
        return cls(recorded["entries"], commits, pending, tuple(recorded["registered"]), recorded["unmet"])

    def to_json(self) -> dict[str, Any]:
        lists = {"commits": sorted(self.commits), "pending": sorted(self.pending), "registered": list(self.registered)}
        return {"entries": self.entries, "unmet": self.unmet, **lists}

    def commits_since(self, timeline: Timeline) -> list[Instant] | None:
        """Return the commits that this mark has not seen, or None if the table was restored or archived past it."""
        if timeline.start and timeline.start not in self.commits | self.pending:
            return None
        vanished = {time for time in self.commits | self.pending if not timeline.get(time)}
        if vanished & self.pending or any(time >= timeline.start or time in timeline.discarded for time in vanished):
            return None
        return [commit for commit in timeline.by_completion if commit.requested not in self.commits]


@dataclass(frozen=True, slots=True)
class PartitionChanges:
    """The `present` partitions have files, and the `gone` ones no longer do. If `is_complete`, there are no others."""

    present: tuple[str, ...]
    gone: tuple[str, ...]
    is_complete: bool
    is_redefined: bool  # the entries are not what the last sync made them
    mark: SyncMark

    @classmethod
    def since(cls, mark: SyncMark | None, snapshot: Snapshot, entries: str) -> Self:
        timeline = snapshot.timeline

        def next_mark(*registered: str) -> SyncMark:
            pending = frozenset(instant.requested for instant in timeline.pending(*WRITING))
            kept = tuple(dict.fromkeys(registered))[:_MAX_REGISTERED_KEPT]
            return SyncMark(entries, frozenset(timeline.commits), pending, kept, mark.unmet if mark else None)

        is_redefined = mark is None or mark.entries != entries
        if not snapshot.properties.partitioning.columns:
            return cls((), (), False, is_redefined, next_mark())
        commits = mark.commits_since(timeline) if mark else None
        if mark is None or commits is None:
            present = _partitions_with_files(snapshot)
            return cls(present, (), True, is_redefined, next_mark(*present))

        timeline.read_ahead(commits)
        written = {file.partition for commit in commits for file in timeline.metadata(commit).files}
        emptied: set[str] = set()
        for metadata in map(timeline.metadata, commits):
            emptied |= {partition for partition, _ in metadata.replaced} - {file.partition for file in metadata.files}
        gone = emptied.difference(_partitions_with_files(snapshot.within(sorted(emptied)))) if emptied else set()
        # A partition that was emptied and written again may have been dropped by a sync that then failed.
        known = [path for path in mark.registered if path not in emptied]
        present = tuple(sorted((written | emptied) - gone))
        new = tuple(sorted(set(present).difference(known)))
        return cls(new, tuple(sorted(gone)), False, is_redefined, next_mark(*present, *known))

    def __bool__(self) -> bool:
        return bool(self.is_complete or self.is_redefined or self.present or self.gone)


def _partitions_with_files(snapshot: Snapshot) -> tuple[str, ...]:
    """List the partitions that have files, the last written first."""
    slices = sorted(snapshot.latest_slices, key=lambda each: each.last_write, reverse=True)
    return tuple(dict.fromkeys(each.partition for each in slices))
