"""This finds which instant wrote a file. A log of version 6 is named after its slice, so only its blocks can tell."""

from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import replace
from functools import partial

from lakewright.errors import UnsupportedTableError
from lakewright.execution.threads import Executor
from lakewright.format import layout
from lakewright.format.log_file import Header, LogBlock, find_blocks
from lakewright.snapshot.files import DataFile, data_files, list_data_files
from lakewright.snapshot.timeline import Timeline
from lakewright.storage import Storage


def writers_of(storage: Storage, log: DataFile) -> set[str]:
    return _in_headers(storage, log, Header.INSTANT)


def is_rolled_back(log: DataFile, storage: Storage) -> bool:
    """Return whether a later log of its group says so. Version 6's rollback or restore may leave only that."""
    siblings = (file for file in data_files(log.partition, storage.list(log.partition)) if file.group == log.group)
    later = (file for file in siblings if file.is_log and file.position > log.position)
    return any(log.instant in _in_headers(storage, file, Header.ROLLED_BACK) for file in later)


def _in_headers(storage: Storage, log: DataFile, key: Header) -> set[str]:
    with suppress(FileNotFoundError):
        frames = find_blocks(partial(storage.read_range, log.path), log.size)
        return {frame.header.get(key, "") for frame in frames if isinstance(frame, LogBlock)}
    return set()


def with_writer(file: DataFile, timeline: Timeline) -> DataFile:
    """Note a log's writer if its name points at no commit: Spark reuses the name of a log that we deleted."""
    time = file.instant
    if timeline.dialect.names_its_writer(file.parsed) or timeline.get(time) or time > timeline.latest:
        return file
    if timeline.is_committed(time) and not timeline.is_stray(time):
        return file
    writers = writers_of(timeline.storage, file)
    return replace(file, notes=replace(file.notes, commit=min(writers))) if writers else file


def files_written_by(timeline: Timeline, times: Set[str], ours: bool = False) -> list[DataFile]:
    """Find some instants' files by listing, since Spark's markers differ. What is `ours` has its time in its name."""
    listed = list_data_files(timeline.storage)
    if timeline.version >= 8:
        return [file for file in listed if file.instant in times]
    files, logs = [], []
    others = set() if ours else set(_paths_of_other_commits(timeline, times))
    for file in listed:
        if file.instant in times and not file.is_log:
            files.append(file)
        elif file.is_log and (file.instant in times or not (ours or file.path in others)):
            logs.append(file)
    found = Executor(timeline.storage.parallel_calls).run(partial(writers_of, timeline.storage, log) for log in logs)
    for log, writers in zip(logs, found, strict=True):
        if writers & times and writers - times:
            raise UnsupportedTableError(
                f"{min(writers & times)} appended to {timeline.storage.location}/{log.path}, which holds other "
                "commits too. Undo it with the engine that wrote it."
            )
        # A log with no whole block is a writer's only if its name says so.
        is_named_after_one = log.instant in times and log.instant != log.parsed.instant
        if writers <= times and (writers or is_named_after_one):
            files.append(replace(log, notes=replace(log.notes, commit=min(writers, default=log.instant))))
    return files


def _paths_of_other_commits(timeline: Timeline, times: Set[str]) -> Iterator[str]:
    """Yield the logs that need no reading. On a file system that appends, a log may hold several commits."""
    commits = [each for each in timeline.commits.values() if each.action == "deltacommit"]
    timeline.read_ahead(commits)
    written = [(each.requested, file) for each in commits for file in timeline.metadata(each).files]
    shared = {(file.partition, file.name) for time, file in written if time in times}
    digested = ((file.notes.commit, file) for file in (timeline.digest.files if timeline.digest else ()))
    for time, file in (*written, *digested):
        if time not in times and (file.partition, file.name) not in shared:
            yield layout.join(file.partition, file.name)
