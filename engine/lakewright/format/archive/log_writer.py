"""Changes the archive of version 6. Each change is a new file, which holds all of any that it replaces."""

from collections.abc import Sequence, Set
from itertools import takewhile

from lakewright.errors import WriteConflictError
from lakewright.format.archive import log_files
from lakewright.format.archive.log_files import ArchiveFile, Block
from lakewright.format.archive.readers import ArchivedInstant, ArchiveLog
from lakewright.storage import Storage
from lakewright.storage.committed import error_context

_FILES_PER_MERGE = 10  # Hudi's
# A merge holds the table's lock, and rewrites what earlier ones wrote, so files stop growing here.
_SMALL_BYTES = 4 * 2**20


class ArchiveLogWriter:
    """Adds instants to the archive, and removes them. The caller holds the table's lock."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.found = ArchiveLog(storage)
        self._merged = 0

    def add(self, instants: Sequence[ArchivedInstant]) -> None:
        """The last small files go into the same new one, since readers take the files' numbers for their order."""
        if not instants:
            return
        small = self._small_files()
        blocks = [*(block for some in small.values() for block in some), _block(instants)]
        # A process that died in a merge leaves entries twice. An instant's states stay side by side.
        entries = list(dict.fromkeys(entry for block in blocks for entry in block.entries))
        file = ArchiveFile.named(max((file.number for file in self.found.files), default=0) + 1)
        made = self._storage.put_if_absent(file.path, log_files.encode_file([Block(log_files.SCHEMA, entries)]))
        # The number may have been used and merged away, while this process stood still.
        if not made or ArchiveLog(self._storage).files[-1].number != file.number:
            raise WriteConflictError(
                f"Another process changed the archive of {self._storage.location}. Run this again."
            )
        for old in small:
            self._storage.delete(old.path)
        self._merged = len(small) and len(small) + 1

    def merge(self) -> int:
        """Return how many files `add` has joined."""
        return self._merged

    def remove(self, times: Set[str]) -> None:
        for file in self.found.files_holding(times):
            with error_context(self._storage, file.path):
                blocks = [_without(block, times) for block in log_files.decode_file(self._storage.get(file.path))]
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
                blocks = log_files.decode_file(self._storage.get(file.path))
            if {block.schema for block in blocks} != {log_files.SCHEMA}:
                break
            small[file] = blocks
        return dict(reversed(small.items())) if len(small) >= _FILES_PER_MERGE - 1 else {}


def _block(instants: Sequence[ArchivedInstant]) -> Block:
    return log_files.new_block(file for each in instants for file in each.files)


def _without(block: Block, times: Set[str]) -> Block:
    pairs = zip(block.entries, block.decoded(), strict=True)
    return Block(block.schema, [encoded for encoded, entry in pairs if entry.instant.requested not in times])
