"""Staging checks a write's input and sets it aside in chunks, so that a retry needs no replay."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.table import TableContract
from lakewright.execution.batches import Positions, as_mask, flat, grouped, replacing, resized
from lakewright.execution.hashing import hash_text
from lakewright.execution.spill import Piece, SpillStore, load_all
from lakewright.execution.threads import Executor
from lakewright.index.slice_filter import KeyRange
from lakewright.merge.registry import record_merger
from lakewright.schema.absent import listed_paths, with_absent
from lakewright.schema.evolve import evolve_field
from lakewright.schema.hints import HINTS, ORIGIN
from lakewright.schema.keys import is_composite
from lakewright.schema.meta import DELETED, KEY_HASH, PARTITION_PATH, RECORD_KEY
from lakewright.schema.partitions import lacks_partition_value, partition_paths
from lakewright.write.conform import Conformer

ARRIVAL = "lakewright.arrival"

# Columns with this prefix are ours, and a prepare step may need to know of them without loading the rows.
_OUR_PREFIX = "_lakewright_"
_LARGE_BATCH_BYTES = 2 * 2**20


class ColumnStatistics(NamedTuple):
    """Only a column of integers that has a value has a minimum."""

    has_values: bool
    minimum: int | None


@dataclass(frozen=True, slots=True)
class Chunk:
    """A chunk has consecutive input rows, conformed and numbered by `ARRIVAL`, and spilled by partition."""

    arrivals: slice
    by_partition: Sequence[tuple[str, Piece]]
    hashes: Piece  # each row's `KEY_HASH` and `ARRIVAL`, in the order of the pieces
    key_range: KeyRange
    has_deletes: bool
    live_partitions: frozenset[str]  # those of its rows that are no deletes, and are sure of their partition
    has_unplaced_rows: bool  # partial updates with a null partition value, which another row may fill
    has_unplaced_deletes: bool  # deletes with a null partition value
    statistics: Mapping[str, ColumnStatistics]  # of our own columns
    absent: frozenset[str] = frozenset()  # the paths that some of its rows do not carry

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for _, piece in self.by_partition)

    def load(self) -> pa.Table:
        """Return the rows with their partition's path, grouped by partition."""
        return load_with_paths(self.by_partition)

    def evolved(self, schema: pa.Schema) -> Self:
        """Return the same rows for a table that has gained or widened columns since they were staged."""
        pieces = [(path, piece.mapped(partial(_evolve, schema))) for path, piece in self.by_partition]
        return replace(self, by_partition=pieces)

    def lacking(self, paths: Sequence[str]) -> Self:
        """Return the same rows, with a hint that they do not carry these paths either."""
        pieces = [(path, piece.mapped(partial(with_absent, paths))) for path, piece in self.by_partition]
        return replace(self, by_partition=pieces, absent=self.absent.union(paths))

    def shifted(self, rows_before: int) -> Self:
        """Return the same rows, numbered as if so many more had arrived before them."""
        shift = partial(_shift, rows_before)
        arrivals = slice(self.arrivals.start + rows_before, self.arrivals.stop + rows_before)
        pieces = [(path, piece.mapped(shift)) for path, piece in self.by_partition]
        return replace(self, arrivals=arrivals, by_partition=pieces, hashes=self.hashes.mapped(shift))


def load_with_paths(pieces: Sequence[tuple[str, Piece]]) -> pa.Table:
    paths = pa.array([partition for partition, _ in pieces], pa.string())
    labels = np.repeat(np.arange(len(pieces)), [piece.num_rows for _, piece in pieces])
    return load_all(piece for _, piece in pieces).append_column(PARTITION_PATH, paths.take(labels))


def row_count(chunks: Sequence[Chunk]) -> int:
    return chunks[-1].arrivals.stop if chunks else 0


@dataclass(frozen=True)
class Stager:
    """A stager cuts rows into chunks. With an `origin`, every row gets that hint."""

    contract: TableContract
    chunk_bytes: int
    conformer: Conformer | None = None  # None for rows that are conformed already
    origin: int | None = None

    def stage(
        self, tables: Iterable[pa.Table], spill: SpillStore, executor: Executor, first_row: int = 0
    ) -> list[Chunk]:
        def numbered(first_row: int) -> Iterator[Callable[[], Chunk]]:
            for rows in resized(tables, self.chunk_bytes):
                yield partial(self.chunk, rows, first_row, spill)
                first_row += rows.num_rows

        return list(executor.stream(lambda task: task(), numbered(first_row)))

    def chunk(self, rows: pa.Table, first_row: int, spill: SpillStore) -> Chunk:
        contract, count = self.contract, rows.num_rows
        if self.origin is not None:
            others = [name for name in rows.column_names if name != ORIGIN]
            rows = rows.select(others).append_column(ORIGIN, pa.repeat(self.origin, count))
        if self.conformer:
            rows = _conformed(self.conformer, rows, first_row)
        arrivals = np.arange(first_row, first_row + count)
        rows = rows.append_column(ARRIVAL, pa.array(arrivals))
        paths, labels = partition_paths(rows, contract.partition_by, contract.conventions)
        deleted, lacks_partition = as_mask(rows[DELETED]), lacks_partition_value(rows, contract)
        unplaced = lacks_partition & ~deleted & record_merger(contract).takes_partial_rows
        # The pieces come in the order of their paths, which every chunk then shares.
        ordered, places = np.unique(np.array(paths, object), return_inverse=True)
        hashes, places = pa.table({KEY_HASH: hash_text(rows[RECORD_KEY]), ARRIVAL: arrivals}), places[labels]
        return Chunk(
            arrivals=slice(first_row, first_row + count),
            by_partition=[(str(ordered[n]), piece) for n, piece in self._spill_split(rows, places, spill).items()],
            hashes=spill.put(grouped(hashes, places)[0]),
            key_range=KeyRange.of(rows, contract.key),
            has_deletes=bool(deleted.any()),
            live_partitions=frozenset(paths[n] for n in np.flatnonzero(np.bincount(labels[~deleted & ~unplaced]))),
            has_unplaced_rows=bool(unplaced.any()),
            has_unplaced_deletes=bool((lacks_partition & deleted).any()),
            statistics={name: _statistics(rows[name]) for name in rows.column_names if name.startswith(_OUR_PREFIX)},
            absent=listed_paths(rows),
        )

    def _spill_split(self, rows: pa.Table, labels: Positions, spill: SpillStore) -> dict[int, Piece]:
        key, at = self.contract.key[0], rows.schema.get_field_index(RECORD_KEY)
        # A record key that only repeats a text column is not spilled a second time.
        if not is_composite(self.contract) and rows[key].type == pa.string():
            pieces = spill.put_split(rows.remove_column(at), labels)
            return {label: piece.mapped(partial(_add_record_key, at, key)) for label, piece in pieces.items()}
        return spill.put_split(rows, labels)


def _conformed(conformer: Conformer, rows: pa.Table, first_row: int) -> pa.Table:
    """Large batches are conformed one by one, which spares the copy that joins them."""
    batches = [batch for batch in rows.to_batches() if batch.num_rows]
    if len(batches) == 1 or len(batches) > rows.nbytes // _LARGE_BATCH_BYTES:
        return conformer.conform(rows, first_row)
    firsts = accumulate((batch.num_rows for batch in batches), initial=first_row)
    return pa.concat_tables(map(conformer.conform, (pa.Table.from_batches([batch]) for batch in batches), firsts))


def _statistics(values: pa.ChunkedArray) -> ColumnStatistics:
    minimum = pc.min(values).as_py() if pa.types.is_integer(values.type) else None
    return ColumnStatistics(values.null_count < len(values), minimum)


def _evolve(schema: pa.Schema, rows: pa.Table) -> pa.Table:
    given = {name: flat(rows[name]) for name in rows.column_names}
    columns = {field.name: evolve_field(given, rows.num_rows, field, {}) for field in schema}
    return pa.table(columns | {name: given[name] for name in (*HINTS, RECORD_KEY, DELETED, ARRIVAL) if name in given})


def _shift(rows_before: int, rows: pa.Table) -> pa.Table:
    return replacing(rows, {ARRIVAL: pc.add(rows[ARRIVAL], rows_before)})


def _add_record_key(at: int, key: str, rows: pa.Table) -> pa.Table:
    return rows.add_column(at, RECORD_KEY, rows[key])
