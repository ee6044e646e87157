"""This module joins a table's files as storage lists them with what its commits say that they wrote.

A file that a commit names and storage lacks is kept here as `missing`. It takes its place in a slice like any
other, so a read that needs it fails by name instead of giving fewer rows.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from posixpath import basename
from typing import Self

from lakewright.errors import CorruptTableError, UnsupportedTableError
from lakewright.execution.lazy import lazy
from lakewright.execution.threads import Executor
from lakewright.format import layout
from lakewright.format.commits import WrittenFile
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import Instant
from lakewright.format.listings import PARTITIONS, partition_of
from lakewright.format.properties import TableProperties
from lakewright.metadata.properties import has_metadata_table
from lakewright.metadata.table import MetadataTable
from lakewright.snapshot.files import DataFile, FileSlice, build_slices, data_files
from lakewright.snapshot.log_writers import with_writer
from lakewright.snapshot.timeline import FileGroup, Moment, Timeline
from lakewright.storage import Entry

# With no digest, files are checked against archived commits too, unless reading those would slow every plan.
_MOST_ARCHIVE_CHECKED = 4 * 2**20


def _commits_to_read(timeline: Timeline) -> tuple[Timeline, list[Instant]]:
    """Return a timeline that has the commits which no digest stands in for, and those commits."""
    if digest := timeline.digest:
        if timeline.start > digest.settled:
            timeline = timeline.with_archive_since(timeline.dialect.fixed_completion(digest.settled) or digest.through)
        return timeline, [
            each
            for each in timeline.commits.values()
            if not digest.covers(each) or each.last_time > timeline.past_from or each.action == "replacecommit"
        ]
    if timeline.digests.stored or timeline.archive.size <= _MOST_ARCHIVE_CHECKED:
        timeline = timeline.with_archive_since("")
    return timeline, list(timeline.commits.values())


def while_reading_commits(listing: Iterable[DataFile], timeline: Timeline) -> Iterable[DataFile]:
    """Where calls wait on a network, list and meanwhile read what `Inventory` will need of the timeline."""
    if not timeline.storage.has_round_trips:
        return listing
    listed: list[DataFile] = []
    Executor(2).run([lambda: listed.extend(listing), lambda: Timeline.read_ahead(*_commits_to_read(timeline))])
    return listed


class Inventory:
    """This holds every file by its group. `uncommitted` are the listed files that no commit accounts for."""

    def __init__(self, listed: Iterable[DataFile], timeline: Timeline, wanted: Callable[[str], bool]) -> None:
        self.uncommitted: list[DataFile] = []
        self._files: dict[FileGroup, dict[str, DataFile]] = defaultdict(dict)
        self._replaced_at: dict[FileGroup, str] = {}
        self._is_listed = True
        self.has_old_slices = True  # all that are stored
        added = (file for file in listed if wanted(file.partition) and self._add_listed(file, timeline))
        task_outputs = [file for file in added if file.parsed.is_task_output]
        if digest := timeline.digest:
            for written in digest.files:
                if wanted(written.partition):
                    self._add_written(written)
            self._replaced_at |= {FileGroup(partition, file_id): time for partition, file_id, time in digest.replaced}
        timeline, commits = _commits_to_read(timeline)
        timeline.read_ahead(commits)
        for commit in commits:
            self._add_commit(commit, timeline, wanted)
        duplicates = DuplicateOutput(timeline)
        for file in task_outputs:
            if self._files[file.group][file.name].committed_size is None and file in duplicates:
                self.uncommitted.append(self._files[file.group].pop(file.name))

    def after(self, completed: Sequence[Instant], timeline: Timeline) -> tuple[Self, set[FileGroup]]:
        """Return a copy that follows these cleanings and commits of ours, with no listing, and the groups they changed.

        Its `uncommitted` are still those of the last listing.
        """
        later, changed = copy(self), set[FileGroup]()
        later._files, later._replaced_at, later._is_listed = copy(self._files), dict(self._replaced_at), False

        def own_files(group: FileGroup) -> dict[str, DataFile]:
            if group not in changed:
                changed.add(group)
                later._files[group] = dict(self._files.get(group, {}))
            return later._files[group]

        # One may have been deleted since, and would pass for a commit's once its time is before the timeline.
        for file in self.uncommitted if self._is_listed else ():
            if (known := own_files(file.group).get(file.name)) and known.committed_size is None:
                del own_files(file.group)[file.name]
        for instant in completed:
            if instant.action == "clean":
                for partition, each in timeline.result(instant)["partitionMetadata"].items():
                    for name in map(basename, each["successDeleteFiles"]):
                        if parsed := DataFileName.parse(name):
                            own_files(FileGroup(partition, parsed.file_id)).pop(name, None)
                continue
            metadata = timeline.metadata(instant)
            for written in metadata.files:
                if parsed := DataFileName.parse(written.name):
                    file = DataFile(written.partition, written.name, written.end, parsed)
                    own_files(file.group)[file.name] = file
            for group in map(FileGroup._make, metadata.replaced):
                own_files(group)
            later._add_commit(instant, timeline, lambda _: True)
        for group in [group for group in changed if not later._files[group]]:
            del later._files[group]
            if self.has_old_slices:  # Otherwise a slice that it has forgotten may still be stored.
                later._replaced_at.pop(group, None)
        return later, changed

    def forget(self, old_slices: Iterable[FileSlice]) -> None:
        """Leave these out of a copy that `after` has just made. They must be of the groups that changed."""
        for each in old_slices:
            self.has_old_slices = False
            for file in each.files:
                del self._files[each.group][file.name]

    def files(self, group: FileGroup) -> Iterable[DataFile]:
        """Return a group's files, missing and uncommitted ones too."""
        return self._files.get(group, {}).values()

    @property
    def groups(self) -> list[FileGroup]:
        return sorted(self._files)

    def replaced_at(self, group: FileGroup, moment: Moment) -> str | None:
        """Return the time of the clustering or overwrite that took the group out of the table, if one has."""
        time = self._replaced_at.get(group)
        return time if time and moment.shows(time) else None

    def slices(self, group: FileGroup, moment: Moment) -> list[FileSlice]:
        """Return a group's slices, oldest first. A replaced group has none."""
        return [] if self.replaced_at(group, moment) else build_slices(group, self.files(group), moment)

    def stored_slices(self, group: FileGroup, moment: Moment) -> list[FileSlice]:
        """Return what storage still has of the group, even if it was replaced."""
        slices = []
        for each in build_slices(group, self.files(group), moment):
            base = each.base if each.base and not each.base.missing else None
            if (stored := replace(each, base=base, logs=tuple(log for log in each.logs if not log.missing))).files:
                slices.append(stored)
        return slices

    def whole_since(self, timeline: Timeline) -> str:
        """Return the earliest commit from which no later moment lacks a file."""
        times = [""]
        for group, files in self._files.items():
            slices = build_slices(group, files.values(), Moment(timeline))
            ends = [*(later.instant for later in slices[1:]), self._replaced_at.get(group, "")]
            times += [end for each, end in zip(slices, ends, strict=False) if any(file.missing for file in each.files)]
        return max(times)

    def _add_listed(self, file: DataFile, timeline: Timeline) -> bool:
        """Return whether the file has joined its group, as all do but the strays."""
        file = with_writer(file, timeline)
        if not timeline.dialect.names_its_writer(file.parsed) and file.parsed.commit == file.parsed.instant:
            # Unless a commit names it later, that commit has been archived, which is all that is known of its age.
            file = replace(file, notes=replace(file.notes, last_write=max(timeline.start, file.instant)))
        is_stray = timeline.is_stray(file.instant)
        if is_stray or not timeline.is_committed(file.instant):
            self.uncommitted.append(file)
        if not is_stray:
            self._files[file.group][file.name] = file
        return not is_stray

    def _add_commit(self, commit: Instant, timeline: Timeline, wanted: Callable[[str], bool]) -> None:
        metadata = timeline.metadata(commit)
        for written in metadata.files:
            if wanted(written.partition):
                self._add_written(written, commit.requested if timeline.version < 8 and not written.start else "")
        for group in map(FileGroup._make, metadata.replaced):
            if wanted(group.partition):
                self._replaced_at.setdefault(group, commit.requested)
                if not self._files[group]:
                    self._add_missing_base(group, "0")

    def _add_written(self, written: WrittenFile, begun_by: str = "") -> None:
        """Record what a commit says of a file. `begun_by` is the commit that began a log, if its name hides that."""
        if (parsed := DataFileName.parse(written.name)) is None:
            return  # a file of Hudi's own change log
        group = FileGroup(written.partition, parsed.file_id)
        files = self._files[group]
        file = files.get(written.name) or DataFile(written.partition, written.name, 0, parsed, missing=True)
        size = max(written.end, file.committed_size or 0)
        notes = written.notes
        if file.is_log and (commit := file.notes.commit or begun_by) and commit != parsed.commit:
            notes = replace(notes, commit=commit)
        files[written.name] = replace(file, committed_size=size, notes=notes)
        # The slice that this one was made from may have left the timeline, and then only this line tells of it.
        previous = None if file.is_log else written.previous
        if previous and previous < file.instant and all(each.parsed.instant != previous for each in files.values()):
            self._add_missing_base(group, previous)

    def _add_missing_base(self, group: FileGroup, instant: str) -> None:
        name = DataFileName(group.file_id, instant, token="*")
        self._files[group][str(name)] = DataFile(group.partition, str(name), 0, name, missing=True)


def commit_vouches_for(timeline: Timeline, log: DataFile, offset: int) -> bool:
    """Return whether bytes of a log belong to a completed commit, and not to a write or a task that failed."""
    if timeline.dialect.names_its_writer(log.parsed):
        commit = timeline.commits.get(log.instant)
        return log.committed_size is not None or commit is None or not timeline.metadata(commit).files
    reaching = timeline.with_archive_since(log.instant)
    return any(
        layout.join(written.partition, written.name) == log.path and written.start <= offset < written.end
        for commit in reaching.commits.values()
        for written in reaching.metadata(commit).files
    )


class DuplicateOutput:
    """A task on a cluster may run twice, and its commit names the files of one run. This finds the other's.

    Only the commit's own list condemns a file, but a digest clears most without reading that.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._named: dict[str, set[tuple[str, str]]] = {}

    def __contains__(self, file: DataFile) -> bool:
        if not file.parsed.is_task_output or (place := (file.partition, file.name)) in self._digested:
            return False
        if file.instant not in self._named:
            timeline, time = self._timeline, file.instant
            is_digested = timeline.digest and time in timeline.digest.completions and not timeline.get(time)
            commit = timeline.find(time) if is_digested else timeline.commits.get(time)
            files = timeline.metadata(commit).files if commit else ()
            self._named[time] = {(each.partition, each.name) for each in files}
        return bool(named := self._named[file.instant]) and place not in named

    @lazy
    def _digested(self) -> set[tuple[str, str]]:
        digest = self._timeline.digest
        return {(each.partition, each.name) for each in digest.files} if digest else set()


def listed_files(timeline: Timeline, wanted: Callable[[str], bool]) -> dict[str, dict[str, int]]:
    """Return the metadata table's files and sizes, by key. Read after the timeline, they include all its commits."""
    pending = {instant.requested for instant in timeline.pending()}
    table = MetadataTable.load(timeline.storage, timeline.dialect)
    return dict(table.listings(pending, lambda key: wanted(partition_of(key))))


def inventory_without_listing(
    properties: TableProperties, timeline: Timeline, wanted: Callable[[str], bool]
) -> Inventory | None:
    """Take the files from the metadata table, or return None where storage must be listed after all."""
    # These two delete files before the metadata table hears of it.
    if not has_metadata_table(properties) or timeline.pending("clean", "restore"):
        return None
    with suppress(CorruptTableError, UnsupportedTableError):
        files: list[DataFile] = []
        for key, sizes in listed_files(timeline, lambda folder: folder != PARTITIONS and wanted(folder)).items():
            files += data_files(partition_of(key), (Entry(name, False, size, 0) for name, size in sizes.items()))
        inventory = Inventory(files, timeline, wanted)
        return None if _lacks_a_current_file(inventory, Moment(timeline)) else inventory
    return None


def _lacks_a_current_file(inventory: Inventory, moment: Moment) -> bool:
    """If the metadata table lacks a current file, a writer has committed without it."""

    def lacks(file: DataFile) -> bool:
        return file.missing or file.size < (file.committed_size or 0)

    groups = (group for group in inventory.groups if any(map(lacks, inventory.files(group))))
    return any(lacks(file) for group in groups for last in inventory.slices(group, moment)[-1:] for file in last.files)
