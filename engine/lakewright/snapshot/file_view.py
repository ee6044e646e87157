"""A writer keeps its view of a table's files between commits, and advances it by what the timeline says."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Self

from lakewright.format import layout
from lakewright.format.instants import Instant
from lakewright.snapshot.files import FileSlice, list_data_files
from lakewright.snapshot.inventory import Inventory, while_reading_commits
from lakewright.snapshot.timeline import FileGroup, Moment, Timeline


@dataclass(frozen=True)
class FileView:
    """This holds a table's files at one timeline. A group that has not changed keeps its very slice.

    One that has changed keeps no older slice, so that a stream's commits do not grow dearer until the next cleaning.
    """

    timeline: Timeline
    inventory: Inventory
    slices: Mapping[FileGroup, FileSlice]  # the latest of each group, in the groups' order
    unsound: Set[FileGroup]  # the groups whose latest slice may not be readable
    is_listed: bool  # whether storage was listed for this view, so that it has every uncommitted file

    @classmethod
    def listed(cls, timeline: Timeline, earlier: "FileView | None") -> Self:
        files = while_reading_commits(list_data_files(timeline.storage), timeline)
        inventory = Inventory(files, timeline, lambda _: True)
        empty = cls(timeline, inventory, {}, frozenset(), is_listed=True)
        return empty._with_slices_of(set(inventory.groups), earlier.slices if earlier else {})

    def advanced(self, timeline: Timeline) -> Self | None:
        """Return the view at a later timeline, or None if only a listing can tell what has changed."""
        if (completed := _completed_since(self.timeline, timeline)) is None:
            return None
        inventory, changed = self.inventory.after(completed, timeline)
        view = replace(self, timeline=timeline, inventory=inventory, is_listed=False)
        return view._with_slices_of(changed, self.slices) if changed else view

    def _with_slices_of(self, groups: Set[FileGroup], known: Mapping[FileGroup, FileSlice]) -> Self:
        slices, unsound, moment = dict(self.slices), set(self.unsound - groups), Moment(self.timeline)
        for group in groups:
            if versions := self.inventory.slices(group, moment):
                latest, before = versions[-1], known.get(group)
                if not self.is_listed:
                    self.inventory.forget(versions[:-1])
                slices[group] = before if before and _are_alike(before, latest) else latest
                if not all(file.is_sound for file in latest.files):
                    unsound.add(group)
            else:
                slices.pop(group, None)
        if any(group in slices and group not in self.slices for group in groups):
            slices = {group: slices[group] for group in sorted(slices)}
        return replace(self, slices=slices, unsound=unsound)


def _are_alike(one: FileSlice, other: FileSlice) -> bool:
    return one == other and all(a.notes == b.notes for a, b in zip(one.files, other.files, strict=True))


def _misses_nothing(earlier: Timeline, later: Timeline) -> bool:
    """Return whether no instant can have come between the two and been archived already."""
    if not earlier.commits:
        return not earlier.instants and len(later.commits) == 1 and later.metadata(later.by_completion[0]).is_first
    last = next(reversed(earlier.commits.values()))
    return later.get(last.requested) == last and earlier.start <= later.start <= last.requested


def _completed_since(earlier: Timeline, later: Timeline) -> list[Instant] | None:
    """Return the commits and cleanings that came between, or None unless they tell of every change to the files.

    Another engine's commit may leave files that it does not name, and a rollback or a restore takes commits back.
    """
    if not _misses_nothing(earlier, later):
        return None
    for gone in (each for each in earlier.instants if not later.get(each.requested)):
        # A completed instant may have been archived, and a pending one may have been given up.
        if (gone.state == "completed") != (gone.requested < later.start):
            return None
    completed = []
    for instant in later.instants:
        if (before := earlier.get(instant.requested)) == instant:
            continue
        is_new = before.state != "completed" if before else instant.requested > earlier.latest
        if not is_new or instant.action in ("rollback", "restore"):
            return None
        if instant.state == "completed":
            completed.append(instant)
    later.read_ahead(commits := [each for each in completed if each.action != "clean"])
    are_ours = (each.requested in later.commits and later.metadata(each).extra_metadata for each in commits)
    return completed if all(are_ours) else None


class WarmView:
    """This keeps, for one handle, what its writes have learnt. Its threads may race: each part is right by itself."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._files: FileView | None = None
        self._timeline: Timeline | None = None
        self._without_failed_writes: object = None

    def files_at(self, timeline: Timeline) -> FileView:
        earlier = self._files
        self._files = view = (earlier and earlier.advanced(timeline)) or FileView.listed(timeline, earlier)
        return view

    def with_known_archive(self, timeline: Timeline) -> Timeline:
        """Spare listing the archive and the digests again, unless an instant has left the timeline."""
        earlier = self._timeline
        if earlier and _misses_nothing(earlier, timeline) and timeline.files.includes(earlier.files):
            timeline = replace(timeline, archive=earlier.archive, digests=earlier.digests)
        self._timeline = timeline
        return timeline

    def rules_out_failed_writes(self, timeline: Timeline, tenure: object) -> bool:
        """Return whether no write can have left an uncommitted file lately. Ask under the lock, with its `tenure`.

        A write deletes its files before its instant. If an upload of its may yet land, it leaves a marker.
        """
        is_undoing = any(each.action in ("rollback", "restore") for each in timeline.instants)
        if tenure is None or is_undoing or timeline.unfinished_writes or timeline.extra_metadata.interop.last_commit:
            self._without_failed_writes = None
        elif self._without_failed_writes is not tenure:
            self._without_failed_writes = None if timeline.storage.list(layout.MARKERS) else tenure
        return self._without_failed_writes is not None
