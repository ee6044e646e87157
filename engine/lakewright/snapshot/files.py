"""The data files in a table's folder, and the file slices that committed ones form."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lakewright.format import layout
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import Instant
from lakewright.storage import Storage


class FileGroup(NamedTuple):
    partition: str
    file_id: str


@dataclass(frozen=True, slots=True)
class DataFile:
    """A base file or a log file. `path` starts at the table's root."""

    partition: str
    name: str
    size: int
    parsed: DataFileName

    @property
    def path(self) -> str:
        return layout.join(self.partition, self.name)

    @property
    def instant(self) -> str:
        return self.parsed.instant

    @property
    def position(self) -> tuple[str, int, str]:
        """Sorts a group's files in the order they apply. Overlapping commits go by requested time."""
        return self.instant, self.parsed.log_version or 0, self.parsed.token


@dataclass(frozen=True, slots=True)
class FileSlice:
    """One version of a file group: a base file, and the logs written on top of it, in the order they apply."""

    partition: str
    file_id: str
    instant: str
    base: DataFile | None
    logs: tuple[DataFile, ...]

    @property
    def group(self) -> FileGroup:
        return FileGroup(self.partition, self.file_id)

    @property
    def files(self) -> tuple[DataFile, ...]:
        return (self.base, *self.logs) if self.base else self.logs

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def log_size(self) -> int:
        return sum(log.size for log in self.logs)


def list_data_files(
    storage: Storage, enter: Callable[[str], bool] = lambda _: True, folder: str = ""
) -> Iterator[DataFile]:
    """Every data file, committed or not, in the folders that `enter` accepts."""
    for entry in storage.list(folder):
        path = layout.join(folder, entry.name)
        if entry.is_folder:
            if path != layout.META and enter(path):
                yield from list_data_files(storage, enter, path)
        elif parsed := DataFileName.parse(entry.name):
            yield DataFile(folder, entry.name, entry.size, parsed)


def build_slices(files: Iterable[DataFile], commits: Mapping[str, Instant]) -> dict[FileGroup, list[FileSlice]]:
    """Each group's slices, oldest first. Only the name makes a file count: it must carry a commit's time."""
    groups = defaultdict(list)
    for file in files:
        if file.instant in commits:
            groups[FileGroup(file.partition, file.parsed.file_id)].append(file)
    return {group: _slices_of(group, groups[group], commits) for group in sorted(groups)}


def _slices_of(group: FileGroup, files: list[DataFile], commits: Mapping[str, Instant]) -> list[FileSlice]:
    files.sort(key=lambda file: file.position)
    bases = {file.instant: file for file in files if file.parsed.log_version is None}
    starts = list(bases)
    logs = defaultdict(list)
    for file in files:
        if file.parsed.log_version is not None:
            # A log joins the newest slice that began before its commit completed.
            logs[bisect_left(starts, commits[file.instant].completed or file.instant) - 1].append(file)
    slices = [FileSlice(*group, start, bases[start], tuple(logs[number])) for number, start in enumerate(starts)]
    if baseless := logs[-1]:
        slices.insert(0, FileSlice(*group, baseless[0].instant, None, tuple(baseless)))
    return slices
