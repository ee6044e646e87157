"""Goes through a table's file groups by the listing alone, in memory that follows a folder and not the table."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from lakewright.format import layout
from lakewright.snapshot.duplicate_output import DuplicateOutput
from lakewright.snapshot.files import DataFile, FileSlice, build_slices, by_group, list_folders
from lakewright.snapshot.log_writers import attributed
from lakewright.snapshot.timeline import FileGroup, Moment, Timeline


@dataclass
class Walk:
    """One pass over a table's files. It gathers the `suspects` that may be orphans, and the partitions with no row."""

    timeline: Timeline
    suspects: list[DataFile] = field(default_factory=list)
    vacated: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[list[FileSlice], str | None]]:
        """Each group's slices, and when it was replaced."""
        timeline, moment, surplus = self.timeline, Moment(self.timeline), DuplicateOutput(self.timeline)
        replacing = (each for each in timeline.commits.values() if each.action == "replacecommit")
        replaced = {FileGroup(*g): each.requested for each in replacing for g in timeline.metadata(each).replaced}
        for folder, entries in list_folders(timeline.storage):
            is_live = False
            for group, listed in by_group(folder, entries):
                files = [attributed(file, timeline) for file in listed]
                bases = Counter(file.instant for file in files if not file.is_log)
                committed = [f for f in files if timeline.is_committed(f.instant) and not timeline.is_stray(f.instant)]
                committed = [file for file in committed if file not in surplus]
                counted = {file.name for file in committed}
                self.suspects += [f for f in files if f.name not in counted or (not f.is_log and bases[f.instant] > 1)]
                is_live |= bool(committed) and group not in replaced
                yield build_slices(group, committed, moment), replaced.get(group)
            if folder and not is_live and any(entry.name == layout.PARTITION_METADATA for entry in entries):
                self.vacated.append(folder)
