"""A table's file groups and orphans are found from its listing, in memory that follows one folder, not the table.

An orphan is a data file that belongs to no commit, and to no work under way.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache

from lakewright.commit.cleanup import never_committed, planned_logs
from lakewright.format import layout
from lakewright.snapshot.files import DataFile, FileSlice, build_slices, by_group, list_folders
from lakewright.snapshot.inventory import DuplicateOutput
from lakewright.snapshot.log_writers import is_rolled_back, with_writer
from lakewright.snapshot.timeline import FileGroup, Moment, Timeline


@dataclass
class ListingScan:
    """A scan passes once over a table's files, and collects possible orphans and the partitions with no row."""

    timeline: Timeline
    orphan_candidates: list[DataFile] = field(default_factory=list)
    empty_partitions: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[list[FileSlice], str | None]]:
        """Yield each file group's slices, with the time of the commit that replaced the group, if one has."""
        timeline, moment, duplicates = self.timeline, Moment(self.timeline), DuplicateOutput(self.timeline)
        replaces = (each for each in timeline.commits.values() if each.action == "replacecommit")
        replaced_at = {FileGroup(*g): each.requested for each in replaces for g in timeline.metadata(each).replaced}
        for folder, entries in list_folders(timeline.storage):
            has_rows = False
            for group, listed in by_group(folder, entries):
                committed = self._committed_files([with_writer(file, timeline) for file in listed], duplicates)
                has_rows |= bool(committed) and group not in replaced_at
                yield build_slices(group, committed, moment), replaced_at.get(group)
            if folder and not has_rows and any(entry.name == layout.PARTITION_METADATA for entry in entries):
                self.empty_partitions.append(folder)

    def _committed_files(self, files: list[DataFile], duplicates: DuplicateOutput) -> list[DataFile]:
        """Return a group's committed files. The rest may be orphans, and so may base files that share an instant."""
        timeline, bases = self.timeline, Counter(file.instant for file in files if not file.is_log)
        committed = [f for f in files if timeline.is_committed(f.instant) and not timeline.is_stray(f.instant)]
        committed = [file for file in committed if file not in duplicates]
        names = {file.name for file in committed}
        self.orphan_candidates += [f for f in files if f.name not in names or (not f.is_log and bases[f.instant] > 1)]
        return committed


def classify_orphans(candidates: Iterable[DataFile], timeline: Timeline) -> tuple[list[DataFile], list[DataFile]]:
    """Return the orphans that the timeline shows were written in vain, and those that may be a lost commit's.

    Load `timeline` after listing the files, so that it has any write that is under way.
    """
    failed, unexplained = list[DataFile](), list[DataFile]()
    stored = cache(lambda partition: {entry.name for entry in timeline.storage.list(partition)})
    suspects = [f for f in candidates if not timeline.get(f.instant) or _is_from_failed_attempt(f, timeline, stored)]
    if not suspects:
        return [], []
    past = timeline.with_archive_since(min(file.instant for file in suspects))
    planned = planned_logs(timeline)
    for file in (file for file in suspects if file.name not in planned):
        if _is_from_failed_attempt(file, past, stored) or file.instant in past.discarded:
            failed.append(file)
        elif never_committed(past, file.instant):
            is_explained = past.rollbacks_of(file.instant) or _is_rolled_back_log(file, timeline)
            (failed if is_explained else unexplained).append(file)
    return failed, unexplained


def _is_rolled_back_log(file: DataFile, timeline: Timeline) -> bool:
    may_be_anyones = not timeline.dialect.names_its_writer(file.parsed)
    return may_be_anyones and (not file.size or is_rolled_back(file, timeline.storage))


def _is_from_failed_attempt(file: DataFile, timeline: Timeline, stored: Callable[[str], set[str]]) -> bool:
    """Tell whether a commit of ours has the file's time, and names another attempt's file in its place."""
    commit = None if file.is_log else timeline.commits.get(file.instant)
    if not commit or not (metadata := timeline.metadata(commit)).extra_metadata:
        return False
    named = {each.name for each in metadata.files if each.partition == file.partition}
    if file.parsed.is_task_output:
        return file.name not in named
    same_group = {name for name in named if name.startswith(f"{file.parsed.file_id}_")}
    return file.name not in named and bool(same_group) and same_group <= stored(file.partition)
