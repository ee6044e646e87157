"""This module runs a planned read on the executor's threads, and gives its rows in the form that the caller wants."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Self
from weakref import WeakSet

import pyarrow as pa

from lakewright.errors import ConfigError
from lakewright.execution.threads import Executor
from lakewright.read.fetching import first_ranges, interleaved
from lakewright.read.slices import SliceReader
from lakewright.read.small_slices import rows_together
from lakewright.snapshot.files import FileSlice, largest_first

Tables = Generator[pa.Table, None, None]
# Such a function gives tables that have at least these columns.
Rows = Callable[[Sequence[str]], Tables]
_SMALL_BYTES, _TINY_BYTES = 2**18, 2**15
# Reading this many small files takes about as long as one step through a large one.
_FILES_PER_RUN = 96
_Run = Sequence[FileSlice]  # One task reads the slices of a run.


class Scan:
    """A scan gives the rows of one moment of a table. It can be read again, and gives the same rows.

    No data file stays open between batches. Threads and scratch space go when a read ends or is dropped, or at `close`.
    """

    def __init__(self, schema: pa.Schema, rows: Rows) -> None:
        self.schema, self._rows = schema, rows
        self._reads: WeakSet[Tables] = WeakSet()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the reads that are under way."""
        reads, self._reads = list(self._reads), WeakSet()
        for read in reads:
            read.close()

    def to_reader(self) -> pa.RecordBatchReader:
        """Stream the rows. Memory follows the file slices being read, not the table."""
        return pa.RecordBatchReader.from_batches(self.schema, self._batches())

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_batches(self._batches(), self.schema)

    def count(self) -> int:
        return sum(rows.num_rows for rows in self._rows([]))

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_reader().__arrow_c_stream__(requested_schema)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        with closing(self._rows(self.schema.names)) as read:
            self._reads.add(read)
            for rows in read:
                yield from pa.Table.from_arrays(rows.select(self.schema.names).columns, schema=self.schema).to_batches()
            if read not in self._reads:
                raise ConfigError("The scan was closed before this read of it ended. Read it again.")


def read_slices(executor: Executor, reader: SliceReader, slices: Sequence[FileSlice]) -> Tables:
    """Read the slices in an order in which no core idles.

    A small slice costs mostly Python, in which threads only wait for each other, and a large one mostly Arrow. So small
    ones are read in runs, each beside large slices. If all files are tiny, one thread reads them.
    """

    def read(run: _Run) -> Tables:
        if len(run) == 1 or (rows := rows_together(reader, run)) is None:
            for file_slice in run:
                yield from reader.rows(file_slice)
        elif rows.num_rows:
            yield rows

    if all(each.size <= _TINY_BYTES * len(each.files) for each in slices):
        executor = Executor(1)
    return interleaved(executor, reader.storage, _plan_runs(slices), read, lambda run: first_ranges(*run))


def _plan_runs(slices: Sequence[FileSlice]) -> list[_Run]:
    """Give each large slice a run of its own, and spread the runs of small slices evenly among those."""
    ordered = sorted(slices, key=largest_first)
    large_runs = [[each] for each in ordered if each.size > _SMALL_BYTES]
    small = [each for each in ordered if each.size <= _SMALL_BYTES]
    small_runs = _split_by_file_count(small, _FILES_PER_RUN)
    placed = [(number / len(runs), run) for runs in (small_runs, large_runs) for number, run in enumerate(runs)]
    return [run for _, run in sorted(placed, key=lambda pair: pair[0])]


def _split_by_file_count(slices: Sequence[FileSlice], count: int) -> list[list[FileSlice]]:
    parts: list[list[FileSlice]] = []
    files = count
    for file_slice in slices:
        if files >= count:
            parts.append([])
            files = 0
        parts[-1].append(file_slice)
        files += len(file_slice.files)
    return parts
