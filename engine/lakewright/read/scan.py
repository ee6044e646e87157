"""Gives the rows of a planned read in the form that the caller wants."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Self
from weakref import WeakSet

import pyarrow as pa

from lakewright.errors import ConfigError

# Such a function gives tables that have at least these columns.
Rows = Callable[[Sequence[str]], Generator[pa.Table, None, None]]


class Scan:
    """A scan gives the rows of one moment of a table. It can be read again, and gives the same rows.

    No data file stays open between batches. Threads and scratch space go when a read ends or is dropped, or at `close`.
    """

    def __init__(self, schema: pa.Schema, rows: Rows) -> None:
        self.schema = schema
        self._rows = rows
        self._reads: WeakSet[Generator[pa.Table, None, None]] = WeakSet()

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
