"""A spill store keeps rows for a later step: in memory up to a budget, then in a temporary file."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from operator import call
from tempfile import TemporaryFile, gettempdir
from typing import IO, Self

import numpy as np
import pyarrow as pa

from lakewright.errors import StorageError
from lakewright.execution.batches import Positions, grouped

_LEAST_PARTS_BUNDLED = 16
_RUN_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class Piece:
    """A piece stands for spilled rows. Any thread may call `load`, any number of times, until the store closes."""

    num_rows: int
    nbytes: int
    load: Callable[[], pa.Table]
    is_shared: bool = False  # it lies in the table's storage, and pickles without its rows
    home: int = 0  # if it lies in a base file that is not yet committed, this tells that file from others

    def mapped(self, change: Callable[[pa.Table], pa.Table]) -> Self:
        """Return a piece whose rows are changed each time that they are loaded."""
        return replace(self, load=partial(_load_changed, self.load, change))


def load_all(pieces: Iterable[Piece]) -> pa.Table:
    tables = [piece.load() for piece in pieces]
    return tables[0] if len(tables) == 1 else pa.concat_tables(tables, promote_options="default")


def load_in_runs(pieces: Iterable[Piece]) -> Iterator[pa.Table]:
    """Small neighbours are joined, since all that is done to a table costs something for each of its chunks."""
    runs: list[list[Piece]] = []
    size = 0
    for piece in pieces:
        if not runs or (size := size + piece.nbytes) > _RUN_BYTES:
            runs.append([])
            size = piece.nbytes
        runs[-1].append(piece)
    return (load_all(run).combine_chunks() for run in runs)


def _load_changed(load: Callable[[], pa.Table], change: Callable[[pa.Table], pa.Table]) -> pa.Table:
    return change(load())


def _itself(table: pa.Table) -> pa.Table:
    return table


def _read(file: IO[bytes], start: int, size: int) -> pa.Table:
    buffer = pa.allocate_buffer(size)
    os.preadv(file.fileno(), [buffer], start)
    return pa.ipc.open_stream(buffer).read_all()


class SpillStore(ExitStack):
    # Setting a table aside has a fixed cost, so the parts of a split that are far smaller than this go together.
    bundle_bytes = 2**18

    def __init__(self, memory_budget: int) -> None:
        super().__init__()
        self._memory_left = memory_budget
        self._guard = threading.Lock()
        self._idle_files: list[IO[bytes]] = []  # one each, as threads that write to one file wait for each other
        self._bundle = lru_cache(max(1, memory_budget // 2 // SpillStore.bundle_bytes))(call)
        self.callback(self._bundle.cache_clear)

    def put(self, table: pa.Table) -> Piece:
        return self.put_all([table])[0]

    def put_in_file(self, table: pa.Table) -> Piece:
        """Set aside a table that is not worth its memory, whatever is left of the budget."""
        return Piece(table.num_rows, table.nbytes, self._spill(table))

    def put_all(self, tables: Iterable[pa.Table]) -> list[Piece]:
        """Set tables aside together: as slices of one table, any of them would keep all in memory."""
        sized = [(table, table.nbytes) for table in tables]
        total = sum(nbytes for _, nbytes in sized)
        with self._guard:
            fits = total <= self._memory_left
            self._memory_left -= total if fits else 0
        return [
            Piece(table.num_rows, nbytes, partial(_itself, table) if fits else self._spill(table))
            for table, nbytes in sized
        ]

    def put_split(self, rows: pa.Table, labels: Positions) -> dict[int, Piece]:
        """Spill rows by their label, each part's in order. Load parts with close labels close in time."""
        rows, present, bounds = grouped(rows, labels)
        row_bytes = rows.nbytes / max(1, rows.num_rows)
        firsts = np.arange(len(present))
        if len(present) > _LEAST_PARTS_BUNDLED and self.bundle_bytes:
            is_large = np.diff(bounds) * row_bytes > self.bundle_bytes
            firsts = np.flatnonzero(is_large | (np.diff(bounds[:-1] * row_bytes // self.bundle_bytes, prepend=-1) > 0))
        starts, spans = bounds.tolist(), list(pairwise([*firsts.tolist(), len(present)]))
        bundles, pieces = self.put_all(rows[starts[first] : starts[last]] for first, last in spans), []
        for bundle, (first, last) in zip(bundles, spans, strict=True):
            if last - first == 1:
                pieces.append(bundle)
                continue
            for start, end in pairwise(starts[first : last + 1]):
                load = partial(self._part, bundle.load, start - starts[first], end - start)
                pieces.append(Piece(end - start, bundle.nbytes * (end - start) // bundle.num_rows, load))
        return dict(zip(present.tolist(), pieces, strict=True))

    def _part(self, load: Callable[[], pa.Table], start: int, count: int) -> pa.Table:
        return self._bundle(load).slice(start, count)

    def _spill(self, table: pa.Table) -> Callable[[], pa.Table]:
        try:
            with self._guard:
                # The file has no name, so not even a killed process leaves it behind.
                file = self._idle_files.pop() if self._idle_files else self.enter_context(TemporaryFile())  # noqa: SIM115
            start = file.seek(0, os.SEEK_END)
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
            file.flush()
            size = file.tell() - start
            self._idle_files.append(file)
            return partial(_read, file, start, size)
        except OSError as error:
            raise StorageError(
                f"Cannot set rows aside in {gettempdir()}: {error}. "
                "Free some space there, or point TMPDIR at a larger disk."
            ) from error
