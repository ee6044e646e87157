"""Finds keys by reading the key and ordering columns of the table's files.

An entry has the record key, the rule's ordering columns, `DELETED` and `SLICE`, and is one of:

- a live row in that slice;
- a key deleted in that slice's logs, and still in its base file;
- a tombstone, whose slice is `NO_SLICE`.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import as_mask, flat, resized
from lakewright.execution.threads import Executor
from lakewright.format import parquet
from lakewright.index.tombstones import tombstone_files
from lakewright.read.files import as_versions, open_committed
from lakewright.read.slices import SliceReader
from lakewright.schema.meta import DELETED, RECORD_KEY
from lakewright.snapshot.snapshot import Snapshot

SLICE = "lakewright.slice"
NO_SLICE = -1

# Each test for membership builds its hash table anew, so it should cover many keys.
_PROBE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Index:
    """`SLICE` is a position in the snapshot's `file_slices`."""

    snapshot: Snapshot
    executor: Executor

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*self._reader.merging.columns, (DELETED, pa.bool_()), (SLICE, pa.int32())])

    def locate(self, keys: pa.Array) -> pa.Table:
        """The entries of these keys."""
        return pa.concat_tables([self.schema.empty_table(), *self.entries(keys)])

    def entries(self, keys: pa.Array | None = None) -> Iterator[pa.Table]:
        """Stream the entries of some keys, or of all, a slice at a time."""
        slices = (self._of_slice(number, keys) for number in range(len(self.snapshot.file_slices)))
        return self.executor.interleave(chain([self._of_tombstones(keys)], slices))

    @cached_property
    def _reader(self) -> SliceReader:
        return SliceReader.of(self.snapshot, [RECORD_KEY])

    def _of_slice(self, number: int, keys: pa.Array | None) -> Generator[pa.Table, None, None]:
        file_slice, files = self.snapshot.file_slices[number], self._reader.merging
        parts = list(_among(keys, files.base(file_slice.base))) if file_slice.base else []
        in_base = sum(part.num_rows for part in parts)
        if file_slice.logs:
            parts += _among(keys, iter([self._reader.merged_logs(file_slice)]))
        if not parts:
            return
        versions = pa.concat_tables(parts)
        if versions.num_rows > in_base:
            numbered = pc.dictionary_encode(flat(versions[RECORD_KEY]))
            numbers, count = numbered.indices.to_numpy(), len(numbered.dictionary)
            versions = versions.take(self._reader.rule.winners(versions, numbers, count))
            # Keys are numbered as they first appear, so those of the base file come first.
            still_in_base = np.arange(count) <= numbers[:in_base].max(initial=-1)
            versions = versions.filter(still_in_base | ~as_mask(versions[DELETED]))
        yield _placed(versions, number)

    def _of_tombstones(self, keys: pa.Array | None) -> Generator[pa.Table, None, None]:
        for tombstones in _among(keys, self._read_tombstones()):
            yield _placed(tombstones, NO_SLICE)

    def _read_tombstones(self) -> Iterator[pa.Table]:
        columns = self._reader.merging.columns
        for path in tombstone_files(self.snapshot):
            with open_committed(self.snapshot.storage, path) as source:
                for rows in parquet.read_rows(source, columns.names):
                    yield as_versions(rows, columns, deleted=True)


def _among(keys: pa.Array | None, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    for table in resized(tables, _PROBE_BYTES):
        yield table if keys is None else table.filter(pc.is_in(table[RECORD_KEY], value_set=keys))


def _placed(versions: pa.Table, number: int) -> pa.Table:
    return versions.append_column(SLICE, pa.repeat(pa.scalar(number, pa.int32()), versions.num_rows))
