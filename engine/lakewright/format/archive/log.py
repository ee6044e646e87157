"""This module reads and changes the archive of version 6."""

import zlib
from collections.abc import Iterator, Sequence, Set
from itertools import takewhile

import pyarrow as pa

from lakewright.errors import WriteConflictError
from lakewright.execution.lazy import lazy
from lakewright.format import layout, records
from lakewright.format.archive import log_files
from lakewright.format.archive.base import INDEX, PLAN, REQUESTED, Archive, ArchivedInstant, newest_commits
from lakewright.format.archive.log_files import ArchiveFile, Block, Entry, decode_file
from lakewright.format.instants import Instant
from lakewright.storage import Storage
from lakewright.storage.committed import error_context

_FILES_PER_MERGE = 10  # Hudi's
# A merge holds the table's lock, and rewrites what earlier ones wrote, so files stop growing here.
_SMALL_BYTES = 4 * 2**20


class ArchiveLog(Archive):
    """Version 6's files have no index, so they are read whole, from the newest, and only as far as needed."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._read: dict[ArchiveFile, pa.Table] = {}
        self._entries: dict[tuple[str, str], tuple[ArchiveFile, Entry]] = {}  # by time and state

    @lazy
    def files(self) -> list[ArchiveFile]:
        """Return the archive's files, oldest first."""
        found = (ArchiveFile.parse(entry.name, entry.size) for entry in self._storage.list(layout.ARCHIVE))
        return sorted(filter(None, found))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def files_holding(self, times: Set[str]) -> list[ArchiveFile]:
        if times:
            list(self._indexes(holding=min(times)))
        return [file for file, index in self._read.items() if not times.isdisjoint(index[REQUESTED].to_pylist())]

    def find(self, requested: str) -> Instant | None:
        known = self._entries.get((requested, "completed"))
        return known[1].instant if known else super().find(requested)

    def since(self, time: str, in_order: bool) -> list[Instant]:
        return self._since(self._indexes(holding=time), time, in_order=False)

    def _file_of(self, instant: Instant) -> str:
        found = self.find(instant.requested)
        assert found, "only instants that were found here are asked for"
        return self._entries[instant.requested, "completed"][0].path

    def _stored(self, instant: Instant, column: str) -> bytes:
        known = self._entries.get((instant.requested, "requested" if column == PLAN else "completed"))
        with records.damage_as_value_error():
            return zlib.decompress(known[1].content) if known else b""

    def _indexes(self, holding: str | None = None) -> Iterator[pa.Table]:
        earlier_files = 0
        for index in self._newest_first():
            yield index
            if holding is None or not index.num_rows:
                continue
            if index[REQUESTED][-1].as_py() >= holding:
                earlier_files = 0
            # Commits leave in order, but for one that a savepoint held back. So one earlier file proves nothing.
            elif (earlier_files := earlier_files + bool(newest_commits(index, 1))) == 2:
                return

    def _newest_first(self) -> Iterator[pa.Table]:
        unread = list(self.files)
        while unread:
            if (file := unread.pop()) not in self._read:
                with error_context(self._storage, file.path):
                    try:
                        self._read[file] = self._read_index(file)
                    except FileNotFoundError:
                        vars(self).pop("files", None)  # so that they are listed again
                        if file in (unread := list(self.files)):
                            raise
                        continue  # a later file has taken its entries
            yield self._read[file]

    def _read_index(self, file: ArchiveFile) -> pa.Table:
        actions = {}
        for entry in (entry for block in decode_file(self._storage.get(file.path)) for entry in block.decoded()):
            instant = entry.instant
            if instant.action != "savepoint":
                self._entries.setdefault((instant.requested, instant.state), (file, entry))
                if instant.state == "completed":
                    actions[instant.requested] = instant.action
        return pa.table([list(actions), list(actions), list(actions.values())], schema=INDEX).sort_by(REQUESTED)


class ArchiveLogWriter:
    """Its caller holds the table's lock. Each change is a new file, which holds all of any it replaces."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.found = ArchiveLog(storage)
        self._merged = 0

    def add(self, instants: Sequence[ArchivedInstant]) -> None:
        """The last small files go into the same new one, since readers take the files' numbers for their order."""
        if not instants:
            return
        small, new = self._small_files(), log_files.new_block(file for each in instants for file in each.files)
        blocks = [*(block for some in small.values() for block in some), new]
        # A process that died in a merge leaves entries twice. An instant's states stay side by side.
        entries = list(dict.fromkeys(entry for block in blocks for entry in block.entries))
        file = ArchiveFile.named(max((file.number for file in self.found.files), default=0) + 1)
        made = self._storage.put_if_absent(file.path, log_files.encode_file([Block(log_files.SCHEMA, entries)]))
        # The number may have been used and merged away, while this process stood still.
        if not made or ArchiveLog(self._storage).files[-1].number != file.number:
            location = self._storage.location
            raise WriteConflictError(f"Another process changed the archive of {location}. Run this again.")
        for old in small:
            self._storage.delete(old.path)
        self._merged = len(small) and len(small) + 1

    def merge(self) -> int:
        """Return how many files `add` has joined."""
        return self._merged

    def remove(self, times: Set[str]) -> None:
        for file in self.found.files_holding(times):
            with error_context(self._storage, file.path):
                blocks = [_without(block, times) for block in decode_file(self._storage.get(file.path))]
            if blocks := [block for block in blocks if block.entries]:
                content, edition = log_files.encode_file(blocks), file
                while True:
                    edition = ArchiveFile.named(file.number, edition.edition + 1)
                    if self._storage.put_if_absent(edition.path, content) or self._storage.get(edition.path) == content:
                        break
            self._storage.delete(file.path)

    def _small_files(self) -> dict[ArchiveFile, list[Block]]:
        """Return our last small files, oldest first, if there are enough. Spark may be writing one of its own."""
        files = list(takewhile(lambda file: file.size < _SMALL_BYTES, reversed(self.found.files)))
        small: dict[ArchiveFile, list[Block]] = {}
        for file in files if len(files) >= _FILES_PER_MERGE - 1 else ():
            with error_context(self._storage, file.path):
                blocks = decode_file(self._storage.get(file.path))
            if {block.schema for block in blocks} != {log_files.SCHEMA}:
                break
            small[file] = blocks
        return dict(reversed(small.items())) if len(small) >= _FILES_PER_MERGE - 1 else {}


def _without(block: Block, times: Set[str]) -> Block:
    pairs = zip(block.entries, block.decoded(), strict=True)
    return Block(block.schema, [encoded for encoded, entry in pairs if entry.instant.requested not in times])
