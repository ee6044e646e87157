"""Null and empty text are two partition values that share a folder, since no folder's name can spell empty text.

A write that replaces only one of them must replace the folder, so this prepare step writes the other's rows again.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.context import TableContext
from lakewright.execution.batches import Mask, Positions, all_false, as_mask, flat
from lakewright.execution.spill import SpillStore
from lakewright.merge.registry import record_merger
from lakewright.read.partition_names import NamedPartition, columns_with_empty_text
from lakewright.read.slices import SliceReader
from lakewright.schema.keys import identities
from lakewright.schema.meta import DELETED, PARTITION_PATH, RECORD_KEY
from lakewright.schema.partitions import lacks_partition_value
from lakewright.snapshot.snapshot import Snapshot
from lakewright.write.prepare import Prepared
from lakewright.write.stage import ARRIVAL, Chunk, load_with_paths


@dataclass(frozen=True)
class SpareOtherValue:
    """This is the `PrepareStep` of an overwrite of partitions or, with the `named` ones, of their deletion."""

    context: TableContext
    named: Sequence[NamedPartition] | None = None

    def __call__(self, snapshot: Snapshot, chunks: Sequence[Chunk], spill: SpillStore) -> Prepared:
        columns, values = columns_with_empty_text(snapshot), snapshot.properties.partitioning.values
        paths = {path for chunk in chunks for path, _ in chunk.by_partition}
        is_reached = snapshot.within([each.path for each in self.named]).covers if self.named else paths.__contains__
        slices = [each for each in snapshot.latest_slices if is_reached(each.partition)] if columns else []
        shared = [each for each in slices if any(values(each.partition).get(name, "") is None for name in columns)]
        if not shared:
            return Prepared()
        folders = {each.partition for each in shared}
        replaced = _given_values(snapshot, chunks, folders, columns)
        at_stake = {path for path, _ in replaced} if self.named is None else folders
        reader = SliceReader.of(snapshot, [*snapshot.schema.names, RECORD_KEY], self.context.policy.memory_budget)
        spared = []
        for file_slice in (snapshot.checked(each) for each in shared if each.partition in at_stake):
            path = file_slice.partition
            for rows in reader.rows(file_slice):
                is_given = np.isin(_empty_columns(rows, columns), [bits for each, bits in replaced if each == path])
                if (rows := rows.filter(~is_given & ~self._is_named(rows, path))).num_rows:
                    rows = rows.select(reader.projection.names).append_column(DELETED, all_false(rows.num_rows))
                    spared.append(spill.put(rows.append_column(PARTITION_PATH, pa.repeat(path, rows.num_rows))))
        if not spared:
            return Prepared()
        contract = snapshot.contract
        moved = _among_keys(
            pa.concat_arrays([flat(identities(each.load(), contract)) for each in spared]), snapshot, chunks
        )
        kept = (
            rows.filter(~as_mask(pc.is_in(identities(rows, contract), moved))) for rows in (p.load() for p in spared)
        )
        given = (chunk.load().sort_by(ARRIVAL).drop_columns(ARRIVAL) for chunk in chunks)
        return Prepared(
            replacement=(snapshot.schema, (rows.drop_columns(PARTITION_PATH) for rows in chain(kept, given)))
        )

    def _is_named(self, rows: pa.Table, path: str) -> Mask:
        is_named = np.zeros(rows.num_rows, np.bool_)
        for each in (each for each in self.named or () if f"{path}/".startswith(f"{each.path}/")):
            columns = [*each.empty, *each.null]
            is_named |= _empty_columns(rows, columns) == 2 ** len(each.empty) - 1
        return is_named


def _empty_columns(rows: pa.Table, columns: Sequence[str]) -> Positions:
    """Return a number for each row, whose bit n is set if column n has empty text."""
    bits = np.zeros(rows.num_rows, np.int64)
    for place, name in enumerate(columns):
        bits |= as_mask(pc.equal(rows[name], "").fill_null(False)).astype(np.int64) << place
    return bits


def _given_values(
    snapshot: Snapshot, chunks: Sequence[Chunk], folders: set[str], columns: Sequence[str]
) -> set[tuple[str, int]]:
    """Return the partitions that the input has rows for in these folders, as paths with their empty columns."""
    contract, found = snapshot.contract, set[tuple[str, int]]()
    for path, piece in (pair for chunk in chunks for pair in chunk.by_partition if pair[0] in folders):
        rows = load_with_paths([(path, piece)])
        rows = rows.filter(pc.invert(rows[DELETED]))
        if record_merger(contract).takes_partial_rows and (is_unplaced := lacks_partition_value(rows, contract)).any():
            keys = flat(identities(rows, contract))
            placed = _among_keys(keys, snapshot, chunks, only_placed=True)
            rows = rows.filter(~(is_unplaced & as_mask(pc.is_in(keys, placed))))
        found |= {(path, bits) for bits in np.unique(_empty_columns(rows, columns)).tolist()}
    return found


def _among_keys(keys: pa.Array, snapshot: Snapshot, chunks: Iterable[Chunk], only_placed: bool = False) -> pa.Array:
    """Return those of the keys for which the input has a row that is no delete."""

    def matches() -> Iterator[pa.Array]:
        for rows in (chunk.load() for chunk in chunks):
            counts = ~as_mask(rows[DELETED]) & ~(lacks_partition_value(rows, snapshot.contract) & only_placed)
            given = flat(identities(rows.filter(counts), snapshot.contract))
            yield given.filter(pc.is_in(given, keys))

    return pa.concat_arrays([keys[:0], *matches()])
