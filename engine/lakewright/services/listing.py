"""A table's file groups can be found from its listing alone, in memory that follows one folder and not the table."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from lakewright.format import layout
from lakewright.snapshot.files import DataFile, FileSlice, build_slices, by_group, list_folders
from lakewright.snapshot.inventory import DuplicateOutput
from lakewright.snapshot.log_writers import with_writer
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
