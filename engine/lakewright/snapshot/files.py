"""This module lists the data files in a table's folder, and groups the committed ones into file slices."""

import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import pyarrow as pa

from lakewright.execution.threads import Executor
from lakewright.format import layout
from lakewright.format.commits import FileNotes
from lakewright.format.file_names import DataFileName
from lakewright.format.log_file import ReadRange
from lakewright.snapshot.timeline import FileGroup, Moment
from lakewright.storage import Entry, Storage

TINY_FILE_BYTES = 2**15


@dataclass(frozen=True, slots=True)
class DataFile:
    """This describes a base file or a log file. Its `path` starts at the table's root."""

    partition: str
    name: str
    size: int
    parsed: DataFileName
    # What commits say of it: how many bytes they wrote (None if none names it), and our own notes.
    committed_size: int | None = None
    notes: FileNotes = field(default_factory=FileNotes, compare=False)
    missing: bool = False

    @property
    def path(self) -> str:
        return layout.join(self.partition, self.name)

    @property
    def group(self) -> FileGroup:
        return FileGroup(self.partition, self.parsed.file_id)

    @property
    def is_log(self) -> bool:
        return self.parsed.log_version is not None

    @property
    def is_ours(self) -> bool:
        """Return whether a commit of ours wrote it. Only those record a checksum."""
        return self.notes.checksum is not None

    @property
    def is_sound(self) -> bool:
        """Return whether storage has all of it, in a format that we read."""
        is_short = self.is_log and self.size < (self.committed_size or 0)
        return not (self.missing or is_short) and self.parsed.base_format.upper() == "PARQUET"

    @property
    def instant(self) -> str:
        """Return the time of its commit. For another engine's log of version 6, its slice's may stand in."""
        return self.notes.commit or self.parsed.commit

    @property
    def position(self) -> tuple[str, int, bool, str]:
        """Sort a group's files in the order they apply. Overlapping commits go by requested time."""
        return self.parsed.instant, self.parsed.log_version or 0, self.committed_size is not None, self.parsed.token

    @property
    def last_write(self) -> str:
        """Return when its rows last changed, which a service of ours leaves as it was."""
        return self.notes.last_write or self.instant

    def checked_bytes(self, storage: Storage) -> ReadRange:
        """Return a reader of its bytes. Raise ValueError if they differ from its commit's checksum."""
        read: ReadRange = partial(storage.read_range, self.path)
        if self.size <= TINY_FILE_BYTES:  # each read would cost more than all of its bytes
            read = partial(_part, read(0, self.size))
        if self.notes.checksum:
            self.notes.checksum.verify(read, self.size)
        return read


def _part(content: pa.Buffer, start: int, size: int) -> pa.Buffer:
    return content[start : start + size]


@dataclass(frozen=True, slots=True)
class FileSlice:
    """This holds one version of a file group: a base file, and the logs on top of it, in the order they apply."""

    partition: str
    file_id: str
    instant: str
    base: DataFile | None
    logs: tuple[DataFile, ...]

    @property
    def group(self) -> FileGroup:
        return FileGroup(self.partition, self.file_id)

    @property
    def groups(self) -> tuple[FileGroup]:
        return (self.group,)

    @property
    def files(self) -> tuple[DataFile, ...]:
        return (self.base, *self.logs) if self.base else self.logs

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def log_size(self) -> int:
        return sum(log.size for log in self.logs)

    @property
    def logs_to_merge(self) -> tuple[DataFile, ...]:
        """Return its logs, less those that a log compaction has joined into a later one."""
        for number, log in reversed(list(enumerate(self.logs))):
            if log.notes.joins and log.instant != log.parsed.instant:
                return self.logs[number:]  # in version 6 its place says so, as the others' times may be unknown
        joined = {instant for log in self.logs for instant in log.notes.joins}
        return tuple(log for log in self.logs if log.instant not in joined)

    @property
    def last_write(self) -> str:
        return max((file.last_write for file in self.files), default="")


def largest_first(file_slice: FileSlice) -> int:
    """Slices that are read side by side advance in step, so a core idles unless they are about one size."""
    return -(file_slice.size >> 20).bit_length()


def list_folders(storage: Storage, enter: Callable[[str], bool] = lambda _: True) -> Iterator[tuple[str, list[Entry]]]:
    """Yield each folder that `enter` accepts, with its files. Several are listed at once, a level at a time."""
    level = [""]
    while folders := level:
        level = []
        executor = Executor(min(storage.parallel_calls, len(folders)))
        for folder, entries in executor.stream(lambda folder: (folder, storage.list(folder)), folders):
            if folder and any(entry.name == layout.META for entry in entries):
                continue  # another table, kept inside this one's folder
            inner = (layout.join(folder, entry.name) for entry in entries if entry.is_folder)
            level += [path for path in inner if path != layout.META and enter(path)]
            yield folder, [entry for entry in entries if not entry.is_folder]


def data_files(folder: str, entries: Iterable[Entry]) -> Iterator[DataFile]:
    return (DataFile(folder, e.name, e.size, parsed) for e in entries if (parsed := DataFileName.parse(e.name)))


def list_data_files(storage: Storage, enter: Callable[[str], bool] = lambda _: True) -> Iterator[DataFile]:
    """Yield every data file, committed or not, in the folders that `enter` accepts."""
    for folder, entries in list_folders(storage, enter):
        yield from data_files(folder, entries)


def by_group(folder: str, entries: list[Entry]) -> Iterator[tuple[FileGroup, list[DataFile]]]:
    """Group a folder's data files, holding only one group's at a time."""
    entries.sort(key=lambda entry: sys.intern(entry.name.lstrip(".").partition("_")[0]))
    return ((group, list(files)) for group, files in groupby(data_files(folder, entries), lambda file: file.group))


def build_slices(group: FileGroup, files: Iterable[DataFile], moment: Moment) -> list[FileSlice]:
    """Return a group's slices at a moment, oldest first. A file counts if its name carries a commit's time."""
    timeline = moment.timeline

    def is_visible(file: DataFile) -> bool:
        if timeline.dialect.names_its_writer(file.parsed):
            return moment.shows(file.instant)
        # It may be named after a compaction that is still to come. Its blocks say which commits wrote them.
        start = file.parsed.instant
        has_slice = moment.shows(start) or ((pending := timeline.get(start)) and pending.action == "compaction")
        return bool(has_slice) and (file.instant == start or moment.shows(file.instant))

    visible = sorted(filter(is_visible, files), key=lambda file: file.position)
    # Of a retried task's two base files, the one that the commit names sorts last.
    bases = {file.instant: file for file in visible if not file.is_log}
    starts = list(bases)
    logs = defaultdict(list)
    for log in filter(lambda file: file.is_log, visible):
        # A log joins the newest slice that began before its commit completed.
        named = log.parsed.instant
        joined = named if not starts or named >= starts[-1] else timeline.completion_of(named)
        logs[bisect_right(starts, joined) - 1].append(log)
    slices = [FileSlice(*group, start, bases[start], tuple(logs[number])) for number, start in enumerate(starts)]
    if baseless := logs[-1]:
        slices.insert(0, FileSlice(*group, baseless[0].parsed.instant, None, tuple(baseless)))
    return slices
