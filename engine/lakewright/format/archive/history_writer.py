"""Changes Hudi's history timeline. Each change is a new manifest, which only one process can make."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakewright.errors import WriteConflictError
from lakewright.execution.batches import resized
from lakewright.format import parquet
from lakewright.format.archive import history_files
from lakewright.format.archive.history_files import REQUESTED, HistoryFile
from lakewright.format.archive.readers import ArchivedInstant, History
from lakewright.storage import Storage
from lakewright.storage.committed import error_context, open_range

_FILES_PER_MERGE = 10  # Hudi's
_MANIFESTS_KEPT = 3  # Hudi's; a read that began with an older one goes on
# A merge holds the table's lock, so files stop growing here.
_MOST_MERGED_BYTES = 32 * 2**20
_ROW_GROUP_BYTES = 4 * 2**20


class HistoryWriter:
    """Adds instants to the history, merges its files, and removes instants. The caller holds the table's lock."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.found = History(storage)
        self._manifests, self._files = list(self.found.manifests), list(self.found.files)

    def add(self, instants: Sequence[ArchivedInstant]) -> None:
        if instants:
            rows = pa.Table.from_pylist(list(map(_row, instants)), history_files.SCHEMA)
            self._publish([*self._files, self._write([rows], level=0)])

    def merge(self) -> int:
        """Join the files of each full level, and return how many were joined."""
        merged = 0
        while files := self._next_merge():
            joined = self._write((rows for file in files for rows in self._read(file)), files[0].level + 1)
            self._publish([*(file for file in self._files if file not in files), joined])
            merged += len(files)
        return merged

    def remove(self, times: Set[str]) -> None:
        files, is_removed = [], pc.field(REQUESTED).isin(pa.array(sorted(times), pa.string()))
        for file in self._files:
            if not any(file.span[0] <= time <= file.span[1] and self.found.find(time) for time in times):
                files.append(file)
            elif (rows := pa.concat_tables(some.filter(~is_removed) for some in self._read(file))).num_rows:
                files.append(self._write([rows], file.level))
        if files != self._files:
            self._publish(files)

    def _next_merge(self) -> list[HistoryFile]:
        levels = defaultdict(list)
        for file in sorted(self._files):
            levels[file.level].append(file)
        batches = (files[-_FILES_PER_MERGE:] for files in levels.values() if len(files) >= _FILES_PER_MERGE)
        return next((files for files in batches if sum(file.size for file in files) <= _MOST_MERGED_BYTES), [])

    def _read(self, file: HistoryFile) -> Iterator[pa.Table]:
        with error_context(self._storage, file.path):
            source = parquet.open_file(open_range(self._storage, file.path, file.size))
            for rows in parquet.read_rows(source, history_files.SCHEMA.names):
                yield rows.select(history_files.SCHEMA.names).cast(history_files.SCHEMA)

    def _write(self, tables: Iterable[pa.Table], level: int) -> HistoryFile:
        sink, ends = pa.BufferOutputStream(), []
        with pq.ParquetWriter(sink, history_files.SCHEMA, compression="zstd", write_page_checksum=True) as writer:
            for rows in resized(tables, _ROW_GROUP_BYTES):
                writer.write_table(rows)
                ends += pc.min_max(rows[REQUESTED]).as_py().values()
        content = sink.getvalue().to_pybytes()
        # A file is never overwritten. If another has the name, the next level's is taken.
        while True:
            file = HistoryFile.named(min(ends), max(ends), level)._replace(size=len(content))
            if self._storage.put_if_absent(file.path, content) or self._storage.get(file.path) == content:
                return file
            level += 1

    def _publish(self, files: Sequence[HistoryFile]) -> None:
        storage, number = self._storage, max(self._manifests, default=0) + 1
        made = storage.put_if_absent(history_files.manifest_path(number), history_files.encode_manifest(files))
        # The number may have been used and tidied away, while this process stood still.
        if not made or History(storage).manifests[-1] != number:
            raise WriteConflictError(f"Another process changed the history of {storage.location}. Run this again.")
        storage.delete(history_files.VERSION_FILE)
        storage.put_if_absent(history_files.VERSION_FILE, str(number).encode())
        self._manifests, self._files = [*self._manifests, number], list(files)
        self._delete_old_manifests()

    def _delete_old_manifests(self) -> None:
        old, self._manifests = self._manifests[:-_MANIFESTS_KEPT], self._manifests[-_MANIFESTS_KEPT:]
        if old:
            for file in sorted(self._named_by(old) - self._named_by(self._manifests) - set(self._files)):
                self._storage.delete(file.path)
            for number in old:
                self._storage.delete(history_files.manifest_path(number))

    def _named_by(self, manifests: Sequence[int]) -> set[HistoryFile]:
        files: set[HistoryFile] = set()
        for path in map(history_files.manifest_path, manifests):
            with error_context(self._storage, path), suppress(FileNotFoundError):
                files.update(history_files.decode_manifest(self._storage.get(path)))
        return files


def _row(instant: ArchivedInstant) -> dict[str, object]:
    return {
        REQUESTED: instant.completed.requested,
        history_files.COMPLETED: instant.completed.completed,
        history_files.ACTION: instant.completed.action,
        history_files.METADATA: instant.content,
        history_files.PLAN: instant.plan or None,
        "version": 1,
    }
