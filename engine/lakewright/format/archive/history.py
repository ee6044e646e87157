"""Hudi's history timeline is Parquet files with a row for each instant, of which a numbered manifest names some."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakewright.errors import WriteConflictError
from lakewright.execution.batches import resized
from lakewright.execution.lazy import lazy
from lakewright.format import layout, parquet, records
from lakewright.format.archive.bare_records import as_timeline_file
from lakewright.format.archive.base import COMPLETED, INDEX, METADATA, PLAN, REQUESTED, Archive, ArchivedInstant
from lakewright.format.instants import Instant
from lakewright.storage import Storage
from lakewright.storage.committed import error_context, open_range

VERSION_FILE = layout.join(layout.HISTORY, "_version_")

SCHEMA = pa.schema([*INDEX, (METADATA, pa.binary()), (PLAN, pa.binary()), pa.field("version", pa.int32(), False)])
_FILES_PER_MERGE = 10  # Hudi's
_MANIFESTS_KEPT = 3  # Hudi's; a read that began with an older one goes on
# A merge holds the table's lock, so files stop growing here.
_MOST_MERGED_BYTES = 32 * 2**20
_ROW_GROUP_BYTES = 4 * 2**20


class HistoryFile(NamedTuple):
    """Ten files of one level merge into one of the next."""

    name: str
    size: int

    @property
    def path(self) -> str:
        return layout.join(layout.HISTORY, self.name)

    @property
    def span(self) -> tuple[str, str]:
        """Return its first and last requested time. Hudi's upgrade fills files out of order, and misnames them."""
        match = re.match(r"(\d+)_(\d+)_", self.name)
        return (match[1], match[2]) if match and match[1] <= match[2] else ("", "~")

    @property
    def level(self) -> int:
        return int(self.name.removesuffix(".parquet").rpartition("_")[2])

    def open(self, storage: Storage) -> pq.ParquetFile:
        return parquet.open_file(open_range(storage, self.path, self.size))


def manifest_path(number: int) -> str:
    return layout.join(layout.HISTORY, f"manifest_{number}")


def _decode_manifest(content: bytes) -> list[HistoryFile]:
    with records.damage_as_value_error():
        return [HistoryFile(file["fileName"], int(file["fileLen"])) for file in json.loads(content)["files"]]


class History(Archive):
    """The manifest with the highest number counts: Hudi's `_version_` follows it, and is rewritten with no guard."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._read: dict[int, pa.Table] = {}
        self._last_read: dict[str, tuple[tuple[int, int], pa.ChunkedArray]] = {}

    @lazy
    def manifests(self) -> list[int]:
        names = (re.fullmatch(r"manifest_(\d+)", entry.name, re.ASCII) for entry in self._storage.list(layout.HISTORY))
        return sorted(int(match[1]) for match in names if match)

    @lazy
    def files(self) -> list[HistoryFile]:
        if not self.manifests:
            return []
        with error_context(self._storage, path := manifest_path(self.manifests[-1])):
            return _decode_manifest(self._storage.get(path))

    def since(self, time: str, in_order: bool) -> list[Instant]:
        # A file of unknown span comes first, and says nothing of what the others hold.
        return self._since(self._indexes(), time, in_order and all(file.span[0] for file in self.files))

    def _indexes(self, holding: str | None = None) -> Iterator[pa.Table]:
        for number, file in sorted(enumerate(self.files), key=lambda each: each[1].span[1], reverse=True):
            if holding is None or number in self._read or file.span[0] <= holding <= file.span[1]:
                if number not in self._read:
                    self._read[number] = self._read_index(number)
                yield self._read[number]

    def _read_index(self, number: int) -> pa.Table:
        parts, stored = [_with_positions(INDEX.empty_table(), 0, 0)], self.files[number]
        with error_context(self._storage, stored.path):
            file = stored.open(self._storage)
            for group in range(file.num_row_groups):
                rows = file.read_row_group(group, INDEX.names, use_threads=False).cast(INDEX)
                rows = rows.set_column(1, COMPLETED, pc.coalesce(rows[COMPLETED], rows[REQUESTED]))
                parts.append(_with_positions(rows, number, group))
        return pa.concat_tables(parts).sort_by(REQUESTED).combine_chunks()

    def _position(self, instant: Instant) -> tuple[int, int, int]:
        row = self._row(instant.requested)
        assert row, "only instants that were found here are asked for"
        return row["file"], row["group"], row["row"]

    def _file_of(self, instant: Instant) -> str:
        return self.files[self._position(instant)[0]].path

    def _stored(self, instant: Instant, column: str) -> bytes:
        number, group, row = self._position(instant)
        # Callers go through instants in order, so the row group of the last one usually holds the next.
        last = self._last_read.get(column)
        if last is None or last[0] != (number, group):
            values = self.files[number].open(self._storage).read_row_group(group, [column], use_threads=False)[0]
            last = self._last_read[column] = (number, group), values
        content = last[1][row].as_py() or b""
        if content and not content.startswith((b"Obj", b"{")):
            return b"" if column == PLAN else as_timeline_file(instant.action, content)
        return content


def _with_positions(rows: pa.Table, file: int, group: int) -> pa.Table:
    places = {"file": np.full(len(rows), file), "group": np.full(len(rows), group), "row": np.arange(len(rows))}
    return pa.table({**dict(zip(rows.column_names, rows.columns, strict=True)), **places})


class HistoryWriter:
    """Its caller holds the table's lock. Each change is a new manifest, which only one process can make."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.found = History(storage)
        self._manifests, self._files = list(self.found.manifests), list(self.found.files)

    def add(self, instants: Sequence[ArchivedInstant]) -> None:
        if instants:
            rows = pa.Table.from_pylist(list(map(_row, instants)), SCHEMA)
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
            for rows in parquet.read_rows(file.open(self._storage), SCHEMA.names):
                yield rows.select(SCHEMA.names).cast(SCHEMA)

    def _write(self, tables: Iterable[pa.Table], level: int) -> HistoryFile:
        sink, ends = pa.BufferOutputStream(), []
        with pq.ParquetWriter(sink, SCHEMA, compression="zstd", write_page_checksum=True) as writer:
            for rows in resized(tables, _ROW_GROUP_BYTES):
                writer.write_table(rows)
                ends += pc.min_max(rows[REQUESTED]).as_py().values()
        content = sink.getvalue().to_pybytes()
        # A file is never overwritten. If another has the name, the next level's is taken.
        while True:
            file = HistoryFile(f"{min(ends)}_{max(ends)}_{level}.parquet", len(content))
            if self._storage.put_if_absent(file.path, content) or self._storage.get(file.path) == content:
                return file
            level += 1

    def _publish(self, files: Sequence[HistoryFile]) -> None:
        storage, number = self._storage, max(self._manifests, default=0) + 1
        manifest = {"files": [{"fileName": file.name, "fileLen": file.size} for file in files]}
        made = storage.put_if_absent(manifest_path(number), json.dumps(manifest).encode())
        # The number may have been used and tidied away, while this process stood still.
        if not made or History(storage).manifests[-1] != number:
            raise WriteConflictError(f"Another process changed the history of {storage.location}. Run this again.")
        storage.delete(VERSION_FILE)
        storage.put_if_absent(VERSION_FILE, str(number).encode())
        manifests, self._files = [*self._manifests, number], list(files)
        self._manifests = manifests[-_MANIFESTS_KEPT:]
        if old := manifests[:-_MANIFESTS_KEPT]:
            for file in sorted(self._named_by(old) - self._named_by(self._manifests) - set(self._files)):
                self._storage.delete(file.path)
            for path in map(manifest_path, old):
                self._storage.delete(path)

    def _named_by(self, manifests: Sequence[int]) -> set[HistoryFile]:
        files: set[HistoryFile] = set()
        for path in map(manifest_path, manifests):
            with error_context(self._storage, path), suppress(FileNotFoundError):
                files.update(_decode_manifest(self._storage.get(path)))
        return files


def _row(instant: ArchivedInstant) -> dict[str, object]:
    done = instant.completed
    values = done.requested, done.completed, done.action, instant.content, instant.plan or None, 1
    return dict(zip(SCHEMA.names, values, strict=True))
