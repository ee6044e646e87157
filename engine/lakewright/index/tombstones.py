"""A tombstone keeps the key, partition, ordering value and commit time of a deleted key, in a side file.

Hudi forgets a deleted key when it rewrites the base file, and a late row would then revive it. Each commit
names the files that count. They merge like the digits of a binary counter, so their number and size follow the
deleted keys, and not the commits.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakewright.execution.batches import flat
from lakewright.execution.spill import Piece
from lakewright.format import layout, parquet
from lakewright.merge.precedence import latest_of_each_key
from lakewright.schema.evolve import evolve
from lakewright.schema.keys import identities
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, PARTITION_PATH, RECORD_KEY
from lakewright.snapshot.snapshot import Snapshot
from lakewright.storage import Storage
from lakewright.storage.committed import error_context, open_range
from lakewright.storage.prefetch import whole_file, with_prefetch

# Merging takes place in memory, so files stop growing here.
_MOST_ROWS_MERGED = 2_000_000


class _Sizes:
    """A file that a commit names never changes, so the folder is listed only for one that is new to this handle."""

    def __init__(self) -> None:
        self.by_path: dict[str, int] = {}

    def note(self, path: str, size: int, merged: Iterable[str]) -> None:
        """Add a file that this handle has written, in place of those that were `merged` into it."""
        gone = set(merged)
        self.by_path = {each: known for each, known in self.by_path.items() if each not in gone} | {path: size}

    def including(self, paths: Sequence[str], storage: Storage) -> Mapping[str, int]:
        sizes = self.by_path
        if paths and not (storage.uploads_whole_files and all(path in sizes for path in paths)):
            listed = {layout.join(layout.TOMBSTONES, each.name): each.size for each in storage.list(layout.TOMBSTONES)}
            # A file that no commit names yet may be written again.
            self.by_path = sizes = {path: listed[path] for path in paths if path in listed}
        return sizes


@dataclass(frozen=True)
class Amendment:
    """Other engines have changed this since the files were written. Our next write stores it."""

    added: Sequence[Piece]
    revived: pa.Array  # the identities whose stored tombstones no longer count
    first_stale_file: str | None  # the oldest that has one of those

    def __bool__(self) -> bool:
        return bool(self.added or self.first_stale_file)


@dataclass(frozen=True)
class Tombstones:
    """Those committed before `kept_since` have outlived the table's time to live."""

    snapshot: Snapshot
    kept_since: str = ""
    amendment: Amendment | None = None

    @property
    def schema(self) -> pa.Schema:
        ordering = (self.snapshot.schema.field(name).with_nullable(True) for name in self.snapshot.contract.compared)
        texts = (RECORD_KEY, PARTITION_PATH, COMMIT_TIME, COMMIT_SEQNO)
        return pa.schema([*((name, pa.string()) for name in texts), *ordering])

    @property
    def files(self) -> Mapping[str, int]:
        return self.snapshot.timeline.extra_metadata.tombstone_files if self.snapshot.properties.is_ours else {}

    @property
    def count(self) -> int:
        """This is an upper bound, since a key may have several and some may have expired."""
        return sum(self.files.values()) + sum(piece.num_rows for piece in self._external)

    @property
    def _external(self) -> Sequence[Piece]:
        return self.amendment.added if self.amendment else ()

    def read(self, instants: Iterable[str] | None = None) -> Iterator[tuple[str, pa.Table]]:
        """Yield each file's path with its rows, oldest first. Of a key's tombstones, the last counts."""
        storage, schema = self.snapshot.storage, self.schema
        paths = list(map(layout.tombstone_file, self.files if instants is None else instants))
        sizes = storage.caches.of(_Sizes).including(paths, storage)
        for path in with_prefetch(storage, paths, lambda path: whole_file(path, sizes.get(path, 0))):
            with error_context(storage, path):
                if path not in sizes:
                    raise FileNotFoundError(path)
                source = parquet.open_file(open_range(storage, path, sizes[path]))
                for rows in parquet.read_rows(source, schema.names):
                    rows = pa.table([evolve(flat(rows[f.name]), f.type, {}) for f in schema], schema=schema)
                    if self.amendment and self.amendment.first_stale_file:
                        is_revived = pc.is_in(identities(rows, self.snapshot.contract), self.amendment.revived)
                        rows = rows.filter(pc.invert(is_revived))
                    yield path, self._without_expired(rows)
        for piece in self._external if instants is None else ():
            yield layout.TOMBSTONES, self._without_expired(piece.load())

    def of_keys(self, keys: pa.Array) -> Iterator[tuple[str, pa.Table]]:
        return ((path, rows.filter(pc.is_in(rows[RECORD_KEY], value_set=keys))) for path, rows in self.read())

    def store(self, pieces: Sequence[Piece], instant: str) -> Mapping[str, int]:
        """Write a commit's tombstones, and return the files that count from it on."""
        files, absorbed, pieces = dict(self.files), [], [*self._external, *pieces]
        count, contract = sum(piece.num_rows for piece in pieces), self.snapshot.contract
        stale = self.amendment.first_stale_file if self.amendment else None
        if not (count or stale):
            return files
        while files and (stale in files or files[next(reversed(files))] <= min(2 * count, _MOST_ROWS_MERGED - count)):
            time, size = files.popitem()
            absorbed.append(time)
            count += size
        tables: Iterable[pa.Table] = (piece.load().select(self.schema.names).cast(self.schema) for piece in pieces)
        if absorbed:
            tables = chain((rows for _, rows in self.read(reversed(absorbed))), tables)
            if count <= _MOST_ROWS_MERGED:
                tables = [latest_of_each_key(pa.concat_tables([self.schema.empty_table(), *tables]), contract)]
        files[instant] = 0
        options = {"use_dictionary": [PARTITION_PATH, COMMIT_TIME, COMMIT_SEQNO], "write_page_checksum": True}
        storage, path = self.snapshot.storage, layout.tombstone_file(instant)
        with storage.create(path) as sink:
            with pq.ParquetWriter(sink, self.schema, compression="zstd", **options) as writer:
                for table in tables:
                    writer.write_table(table)
                    files[instant] += table.num_rows
            storage.caches.of(_Sizes).note(path, sink.tell(), map(layout.tombstone_file, absorbed))
        return files

    def _without_expired(self, rows: pa.Table) -> pa.Table:
        return rows.filter(pc.greater_equal(rows[COMMIT_TIME], self.kept_since)) if self.kept_since else rows
