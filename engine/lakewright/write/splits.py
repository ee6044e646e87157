"""Input in files, which a cluster's workers read and stage themselves."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import replacing
from lakewright.execution.spool import Piece, Spool
from lakewright.execution.threads import Executor
from lakewright.schema.hints import ORIGIN
from lakewright.write.conform import Conformer
from lakewright.write.dispatch import Dispatcher
from lakewright.write.stage import ARRIVAL, Chunk, stage

_File = TypeVar("_File")

_log = logging.getLogger(__name__)


class OutOfReachError(Exception):
    """A worker cannot read the input, as on this machine's own disk. It is read here instead."""


@lru_cache(4096)
def warn_once_of_reading_here(location: str, reason: str) -> None:
    _log.warning("The input for %s is read by this process, and not by the cluster: %s.", location, reason)


@dataclass(frozen=True)
class Stager:
    conformer: Conformer
    origin: int | None
    chunk_bytes: int

    def stage(self, tables: Iterable[pa.Table], spool: Spool, executor: Executor, rows_before: int = 0) -> list[Chunk]:
        """Arrivals count from zero. `rows_before` is only for the row numbers in an error."""

        def conform(rows: pa.Table, first_row: int) -> pa.Table:
            return self.conformer.conform(rows, rows_before + first_row)

        if self.origin is not None:
            tables = map(self._with_origin, tables)
        return stage(tables, conform, self.conformer.contract, spool, executor, self.chunk_bytes)

    def _with_origin(self, rows: pa.Table) -> pa.Table:
        others = [name for name in rows.column_names if name != ORIGIN]
        return rows.select(others).append_column(ORIGIN, pa.repeat(self.origin, rows.num_rows))


@dataclass(frozen=True)
class SplitInput:
    """The same rows in two ways: read here as `whole`, or staged by workers in `shares`, which come in order."""

    whole: pa.RecordBatchReader
    nbytes: int
    shares: Callable[[Stager, Dispatcher], Iterable[Sequence[Chunk]]]

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.whole.__arrow_c_stream__(requested_schema)

    def staged(self, stager: Stager, dispatcher: Dispatcher) -> list[Chunk] | None:
        """Numbered as if one process had read them all. None if the workers cannot."""
        chunks: list[Chunk] = []
        try:
            for share in self.shares(stager, dispatcher):
                before = chunks[-1].arrivals.stop if chunks else 0
                chunks += [_after(before, chunk) for chunk in share]
        except OutOfReachError as error:
            warn_once_of_reading_here(dispatcher.location, str(error))
            return None
        return chunks


def in_shares(files: Iterable[_File], size: Callable[[_File], int], least_bytes: int) -> Iterator[list[_File]]:
    """Neighbours together, so that a small file does not cost a task."""
    share: list[_File] = []
    nbytes = 0
    for file in files:
        share.append(file)
        if (nbytes := nbytes + size(file)) >= least_bytes:
            yield share
            share, nbytes = [], 0
    if share:
        yield share


def _after(rows: int, chunk: Chunk) -> Chunk:
    def moved(piece: Piece) -> Piece:
        return replace(piece, load=partial(_load_after, rows, piece.load))

    return replace(
        chunk,
        arrivals=slice(chunk.arrivals.start + rows, chunk.arrivals.stop + rows),
        by_partition=[(partition, moved(piece)) for partition, piece in chunk.by_partition],
        hashes=moved(chunk.hashes),
    )


def _load_after(rows: int, load: Callable[[], pa.Table]) -> pa.Table:
    table = load()
    return replacing(table, {ARRIVAL: pc.add(table[ARRIVAL], rows)})
