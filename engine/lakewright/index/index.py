"""Finds keys by reading the key and ordering columns of the table's files.

An entry has the record key, the rule's ordering columns, `DELETED` and `SLICE`, and is one of:

- a live row in that slice;
- a key deleted in that slice's logs, and still in its base file;
- a tombstone, whose slice is `NO_SLICE`.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import as_mask, resized
from lakewright.execution.hashing import KeyFinder
from lakewright.execution.threads import Executor
from lakewright.index.tombstones import read_tombstones
from lakewright.read.slices import SliceReader, merge_by_key
from lakewright.schema.meta import DELETED, RECORD_KEY
from lakewright.snapshot.files import largest_first
from lakewright.snapshot.snapshot import Snapshot

SLICE = "lakewright.slice"
NO_SLICE = -1

# Small files are joined, since each search has a fixed cost.
_PROBE_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Index:
    """`SLICE` is a position in the snapshot's `file_slices`."""

    snapshot: Snapshot
    reader: SliceReader  # of the record key
    executor: Executor

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*self.reader.merging.shape.schema, (SLICE, pa.int32())])

    def locate(self, keys: pa.Array) -> pa.Table:
        """The entries of these keys."""
        return pa.concat_tables([self.schema.empty_table(), *self.entries(KeyFinder(pc.unique(keys)))])

    def entries(self, keys: KeyFinder | None = None) -> Iterator[pa.Table]:
        """Stream the entries of some keys, or of all, a slice at a time."""
        stored = self.snapshot.file_slices
        numbers = sorted(range(len(stored)), key=lambda number: largest_first(stored[number]))
        slices = (self._of_slice(number, keys) for number in numbers)
        return self.executor.interleave(chain(slices, [self._of_tombstones(keys)]))

    def _of_slice(self, number: int, keys: KeyFinder | None) -> Generator[pa.Table, None, None]:
        file_slice, files = self.snapshot.file_slices[number], self.reader.merging
        merger = files.shape.merger
        parts = list(_among(keys, files.base(file_slice.base))) if file_slice.base else []
        in_base = sum(part.num_rows for part in parts)
        if logged := list(_among(keys, self.reader.log_versions(file_slice))):
            parts.append(merge_by_key(pa.concat_tables(logged, promote_options="default"), merger))
        if not parts:
            return
        versions = pa.concat_tables(part.select(files.shape.schema.names) for part in parts)
        if versions.num_rows > in_base:
            # Keys stay in the order in which they first appear, so those of the base file come first.
            versions = merge_by_key(versions, merger)
            versions = versions.filter((np.arange(versions.num_rows) < in_base) | ~as_mask(versions[DELETED]))
        yield _placed(versions, number)

    def _of_tombstones(self, keys: KeyFinder | None) -> Generator[pa.Table, None, None]:
        stored = (self.reader.merging.shape.deletes(rows) for _, _, rows in read_tombstones(self.snapshot))
        for tombstones in _among(keys, stored):
            yield _placed(tombstones, NO_SLICE)


def _among(keys: KeyFinder | None, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    for table in resized(tables, _PROBE_BYTES):
        yield table if keys is None else table.take(keys.find(table[RECORD_KEY])[0])


def _placed(versions: pa.Table, number: int) -> pa.Table:
    return versions.append_column(SLICE, pa.repeat(pa.scalar(number, pa.int32()), versions.num_rows))
