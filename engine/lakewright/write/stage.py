"""Takes in a write's whole input before anything is written, so bad rows cost nothing and a retry needs no replay."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.source import POSITION
from lakewright.config.table import TableContract
from lakewright.execution.batches import Positions, as_mask, flat, resized
from lakewright.execution.hashing import hash_text
from lakewright.execution.spool import Piece, Spool
from lakewright.execution.threads import Executor
from lakewright.schema.evolve import evolve_field
from lakewright.schema.hints import HINTS, ORIGIN, UNCHANGED
from lakewright.schema.keys import is_composite
from lakewright.schema.meta import DELETED, PARTITION_PATH, RECORD_KEY
from lakewright.schema.partitions import lacks_partition_value, partition_paths

ARRIVAL = "lakewright.arrival"
KEY_HASH = "lakewright.key_hash"

_NO_POSITION = 2**63 - 1


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive input rows, conformed and numbered by `ARRIVAL`: by partition, and as hashes of their keys."""

    arrivals: slice
    by_partition: Sequence[tuple[str, Piece]]
    hashes: Piece
    has_deletes: bool
    live_partitions: frozenset[str]  # those of its rows that are no deletes, and are sure of their partition
    has_unplaced_rows: bool  # partial updates with a null partition value, which another row may fill
    has_unplaced_deletes: bool  # deletes with a null partition value
    has_origins: bool
    has_unchanged: bool
    lowest_position: int

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for _, piece in self.by_partition)

    def load(self) -> pa.Table:
        """The rows, with their partition's path."""
        return pa.concat_tables(
            piece.load().append_column(PARTITION_PATH, pa.repeat(partition, piece.num_rows))
            for partition, piece in self.by_partition
        )

    def evolved(self, schema: pa.Schema) -> "Chunk":
        """The same rows for a table that has gained or widened columns since they were staged."""
        pieces = [(path, replace(piece, load=partial(_evolved, piece, schema))) for path, piece in self.by_partition]
        return replace(self, by_partition=pieces)


def _evolved(piece: Piece, schema: pa.Schema) -> pa.Table:
    rows = piece.load()
    given = {name: flat(rows[name]) for name in rows.column_names}
    columns = {field.name: evolve_field(given, rows.num_rows, field, {}) for field in schema}
    others = (*HINTS, RECORD_KEY, DELETED, ARRIVAL)
    return pa.table(columns | {name: given[name] for name in others if name in given})


def stage(
    tables: Iterable[pa.Table],
    conform: Callable[[pa.Table, int], pa.Table],
    contract: TableContract,
    spool: Spool,
    executor: Executor,
    chunk_bytes: int,
) -> list[Chunk]:
    """`conform` is given each chunk with the number of its first row."""

    def numbered() -> Iterator[tuple[int, pa.Table]]:
        first_row = 0
        for table in resized(tables, chunk_bytes):
            yield first_row, table
            first_row += table.num_rows

    def set_aside(item: tuple[int, pa.Table]) -> Chunk:
        first_row, given = item
        arrivals = np.arange(first_row, first_row + given.num_rows)
        rows = conform(given, first_row).append_column(ARRIVAL, pa.array(arrivals))
        paths, labels = partition_paths(rows, contract.partition_by, contract.conventions)
        by_partition = _by_partition(rows, paths, labels, contract, spool)
        (hash_piece,) = spool.put_all([pa.table({KEY_HASH: hash_text(rows[RECORD_KEY]), ARRIVAL: arrivals})])
        deleted = as_mask(rows[DELETED])
        lacking = lacks_partition_value(rows, contract)
        unplaced = lacking & ~deleted & (contract.merge == "partial")
        live_partitions = frozenset(paths[label] for label in np.flatnonzero(np.bincount(labels[~deleted & ~unplaced])))
        arrived = slice(first_row, first_row + given.num_rows)
        lowest = pc.min(rows[POSITION]).as_py() if POSITION in rows.column_names else None
        return Chunk(
            arrived,
            by_partition,
            hash_piece,
            bool(deleted.any()),
            live_partitions,
            bool(unplaced.any()),
            bool((lacking & deleted).any()),
            ORIGIN in rows.column_names,
            UNCHANGED in rows.column_names and rows[UNCHANGED].null_count < rows.num_rows,
            _NO_POSITION if lowest is None else lowest,
        )

    return list(executor.stream(set_aside, numbered()))


def _by_partition(
    rows: pa.Table, paths: Sequence[str], labels: Positions, contract: TableContract, spool: Spool
) -> list[tuple[str, Piece]]:
    """In the order of their paths, which every chunk then shares."""
    ordered, places = np.unique(np.array(paths, object), return_inverse=True)
    key, at = contract.key[0], rows.schema.get_field_index(RECORD_KEY)
    repeats = not is_composite(contract) and rows[key].type == pa.string()
    pieces = spool.put_split(rows.remove_column(at) if repeats else rows, places[labels])
    if repeats:
        pieces = {place: replace(each, load=partial(_keyed, each.load, at, key)) for place, each in pieces.items()}
    return [(str(ordered[place]), piece) for place, piece in pieces.items()]


def _keyed(load: Callable[[], pa.Table], at: int, key: str) -> pa.Table:
    rows = load()
    return rows.add_column(at, RECORD_KEY, rows[key])
