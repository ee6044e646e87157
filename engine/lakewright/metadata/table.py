"""This module reads the metadata table: a merge-on-read table whose `files` partition is one file group.

Each instant of the outer table has a delta commit of the same time here, which completes first. So a log block counts
only if its instant has completed here, and is no longer pending there.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import pyarrow as pa

from lakewright.errors import CorruptTableError
from lakewright.execution.lazy import lazy
from lakewright.execution.threads import Executor
from lakewright.format import layout
from lakewright.format.delete_block import decode_deletes
from lakewright.format.dialects import Dialect
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import STATES, Instant
from lakewright.format.listings import Listing, decode_listings
from lakewright.format.log_file import BlockType, Header, LogBlock, find_blocks
from lakewright.metadata.properties import FILES
from lakewright.storage import Storage
from lakewright.storage.committed import error_context
from lakewright.storage.subfolder import Subfolder

FOLDER = f"{layout.META}/metadata"
# The commits that build a partition have times that start so, whenever they are made.
BEGINNING = "0" * 14

_WRITING = frozenset({"deltacommit", "commit", "compaction", "logcompaction"})


class File(NamedTuple):
    name: DataFileName
    path: str
    size: int

    @property
    def time(self) -> str:
        """The time in its name is its commit's, but a log of version 6 has its slice's."""
        return self.name.instant


class Block(NamedTuple):
    frame: LogBlock
    content: pa.Buffer
    path: str

    @property
    def time(self) -> str:
        return self.frame.header.get(Header.INSTANT, "")


@dataclass(frozen=True)
class MetadataTable:
    storage: Subfolder
    dialect: Dialect
    bases: list[File]
    logs: list[File]  # in the order they apply
    listed: dict[Instant, str]  # each file of the timeline, with its path

    @classmethod
    def load(cls, outer: Storage, dialect: Dialect) -> Self:
        storage, folder = Subfolder(outer, FOLDER), dialect.timeline_folder
        # Files first: one that this timeline does not know then belongs to nobody.
        names = ((DataFileName.parse(entry.name), entry) for entry in storage.list(FILES))
        files = [File(name, layout.join(FILES, entry.name), entry.size) for name, entry in names if name]
        files.sort(key=lambda file: (file.time, file.name.log_version or 0, file.name.token))
        found = ((Instant.parse(entry.name), entry.name) for entry in storage.list(folder) if not entry.is_folder)
        listed = {instant: layout.join(folder, name) for instant, name in found if instant}
        bases = [file for file in files if file.name.log_version is None]
        return cls(storage, dialect, bases, [file for file in files if file.name.log_version is not None], listed)

    @lazy
    def writes(self) -> dict[str, Instant]:
        """Return each writing instant in its furthest state, by requested time."""
        found = (instant for instant in self.listed if instant.action in _WRITING)
        return {i.requested: i for i in sorted(found, key=lambda i: (i.requested, STATES.index(i.state), i.last_time))}

    @lazy
    def latest(self) -> str:
        return max((max(each.requested, each.last_time) for each in self.listed), default="")

    @lazy
    def committed_bases(self) -> list[File]:
        return [base for base in self.bases if self.is_committed(base.time)]

    @property
    def base(self) -> File:
        if not self.committed_bases:
            raise CorruptTableError(f"{self.storage.location} has no base file. Run `lakewright metadata --rebuild`.")
        return self.committed_bases[-1]

    def is_committed(self, time: str) -> bool:
        return self.writes[time].state == "completed" if time in self.writes else time < self._start

    def joins_at(self, log: File) -> str:
        """A log belongs to the last base file whose time is not after this."""
        is_dated = self.dialect.names_its_writer(log.name) and log.time in self.writes
        return self.writes[log.time].last_time if is_dated else log.time

    @lazy
    def newest_logs(self) -> list[File]:
        """Return the logs that apply to the newest base file."""
        later = (log for log in self.logs if self.joins_at(log) >= self.base.time)
        return [log for log in later if not self.dialect.names_its_writer(log.name) or self.is_committed(log.time)]

    def listings(
        self, pending: Set[str], wanted: Callable[[str], bool] = lambda _: True, before: str = "~"
    ) -> Iterator[tuple[str, dict[str, int]]]:
        """Yield each wanted key's files and their sizes, without the outer table's `pending` instants."""
        changes: dict[str, list[Listing | None]] = defaultdict(list)
        for block in self._valid_blocks(pending, before):
            with error_context(self.storage, block.path):
                for key, change in _changes(block, wanted):
                    changes[key].append(change)
        with error_context(self.storage, self.base.path):
            for key, listing in decode_listings(self.storage.get(self.base.path), wanted):
                yield key, _apply_changes([listing, *changes.pop(key, ())])
        yield from ((key, _apply_changes(some)) for key, some in changes.items())

    def blocks(self, log: File) -> list[Block]:
        """Return a log's whole blocks, and skip what a failed write left of one."""
        commits = (i for i in self.listed if i.completed and i.action == "deltacommit" and i.requested >= log.time)
        with error_context(self.storage, log.path):
            content = pa.py_buffer(self.storage.get(log.path))
            frames = list(find_blocks(content.slice, content.size))
            whole = [frame for frame in frames if isinstance(frame, LogBlock)]
            is_damaged = not whole or len(whole) < len(frames)
            if is_damaged and any(log.path.encode() in self.storage.get(self.listed[each]) for each in commits):
                raise ValueError("a block that was committed is not whole")
        return [Block(frame, content.slice(frame.start, frame.size), log.path) for frame in whole]

    def _valid_blocks(self, pending: Set[str], before: str) -> list[Block]:
        logs = [log for log in self.newest_logs if self.joins_at(log) < before]
        found: list[Block] = []
        for blocks in Executor(self.storage.parallel_calls).run(partial(self.blocks, log) for log in logs):
            for block in blocks:
                if block.frame.type == BlockType.COMMAND:
                    found = [each for each in found if each.time != block.frame.header.get(Header.ROLLED_BACK)]
                elif Header.COMPACTED_INSTANTS not in block.frame.header:  # which only repeats others
                    found.append(block)
        return [block for block in found if self.is_committed(block.time) and block.time not in pending]

    @lazy
    def _start(self) -> str:
        return next((time for time in self.writes if not time.startswith(BEGINNING)), "")


def _changes(block: Block, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Listing | None]]:
    """Yield a block's change for each key. None deletes all that the key lists."""
    if block.frame.type == BlockType.HFILE:
        yield from decode_listings(block.content.to_pybytes(), wanted, block.frame.header.get(Header.SCHEMA, ""))
    elif block.frame.type == BlockType.DELETE:
        yield from ((key, None) for key in decode_deletes(block.content, ())[0].to_pylist() if wanted(key))
    else:
        raise NotImplementedError(f"a block of the type {block.frame.type.name}")


def _apply_changes(changes: list[Listing | None]) -> dict[str, int]:
    files: dict[str, int | None] = {}
    for change in changes:
        if change is None:
            files.clear()
        else:
            files.update(change)
    return {name: size for name, size in files.items() if size is not None}
