"""Takes in a write's whole input before anything is written, so bad rows cost nothing and a retry needs no replay."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import resized, split_by
from lakewright.execution.hashing import hash_text
from lakewright.execution.spool import Piece, Spool
from lakewright.execution.threads import Executor
from lakewright.schema.meta import DELETED, PARTITION_PATH, RECORD_KEY
from lakewright.schema.partitions import partition_paths
from lakewright.write.conform import ArrowStream, Conformer, read_input

ARRIVAL = "lakewright.arrival"
KEY_HASH = "lakewright.key_hash"


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive input rows, conformed and numbered by `ARRIVAL`: by partition, and as hashes of their keys."""

    arrivals: slice
    by_partition: Sequence[tuple[str, Piece]]
    hashes: Piece
    has_deletes: bool

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for _, piece in self.by_partition)

    def load(self) -> pa.Table:
        """The rows, with their partition's path."""
        return pa.concat_tables(
            piece.load().append_column(PARTITION_PATH, pa.repeat(partition, piece.num_rows))
            for partition, piece in self.by_partition
        )


def stage(data: ArrowStream, conformer: Conformer, spool: Spool, executor: Executor, chunk_bytes: int) -> list[Chunk]:
    def numbered() -> Iterator[tuple[int, pa.Table]]:
        tables = read_input(data)
        conformer.check_columns(next(tables).schema)
        first_row = 0
        for table in resized(tables, chunk_bytes):
            yield first_row, table
            first_row += table.num_rows

    def set_aside(item: tuple[int, pa.Table]) -> Chunk:
        first_row, given = item
        arrivals = np.arange(first_row, first_row + given.num_rows)
        rows = conformer.conform(given, first_row).append_column(ARRIVAL, pa.array(arrivals))
        paths, labels = partition_paths(rows, conformer.contract.partition_by)
        parts = split_by(rows, labels)
        hashes = pa.table({KEY_HASH: hash_text(rows[RECORD_KEY]), ARRIVAL: arrivals})
        *pieces, hash_piece = spool.put_all([*parts.values(), hashes])
        by_partition = [(paths[label], piece) for label, piece in zip(parts, pieces, strict=True)]
        return Chunk(
            slice(first_row, first_row + given.num_rows), by_partition, hash_piece, pc.any(rows[DELETED]).as_py()
        )

    return list(executor.stream(set_aside, numbered()))
