"""This module fills a base file with new rows, a row group at a time, up to a limit of size."""

from collections.abc import Callable, Iterable

import pyarrow as pa

from lakewright.format.commits import WriteStat
from lakewright.format.parquet import RowWriter
from lakewright.schema.meta import COMMIT_TIME

# A file this close to its limit is full: the row groups that would still fit are too small to be worth it.
FULL = 0.9


class NewRows:
    """This queue of rows for base files learns how many of them fit in a given space."""

    def __init__(self, tables: Iterable[pa.Table]) -> None:
        self._tables = (rows for rows in tables if rows.num_rows)
        self._next: pa.Table | None = None
        self.compression = 1.0  # file bytes for each Arrow byte; the worst case until measured
        self.taken_bytes = 0  # of the rows that were taken last

    def __bool__(self) -> bool:
        if self._next is None:
            self._next = next(self._tables, None)
        return self._next is not None

    def take(self, nbytes: float) -> pa.Table:
        """Return about `nbytes` of Arrow data, and at least one row."""
        taken: list[pa.Table] = []
        self.taken_bytes = 0
        while (nbytes > 0 or not taken) and self and (rows := self._next) is not None:
            size = rows.nbytes
            fitting = max(1, int(rows.num_rows * nbytes / size))
            taken.append(rows.slice(0, fitting))
            self._next = rows.slice(fitting) if fitting < rows.num_rows else None
            self.taken_bytes += taken[-1].nbytes if self._next else size
            nbytes -= size
        return pa.concat_tables(taken)


class OpenBaseFile:
    """A base file takes rows while its `with` block lasts, and has a `stat` afterwards."""

    stat: WriteStat

    def __init__(self, writer: RowWriter, stamp: Callable[[pa.Table], pa.Table], row_group_bytes: int) -> None:
        self.writer, self._stamp, self._row_group_bytes = writer, stamp, row_group_bytes
        self.inserts = 0

    def has_room(self, max_size: int) -> bool:
        return not self.writer.rows or self.writer.next_size < FULL * max_size

    def add_row_group(self, new_rows: NewRows, max_size: int) -> pa.Table:
        """Write as many of the rows as make one row group and fit, and return them."""
        writer = self.writer
        # A limit so small that the footer alone would fill it must not leave a row to a file.
        room = max(max_size - writer.next_size, 0 if writer.rows else max_size / 2)
        # The next rows may compress far worse than the last, so no step is large beside the file.
        rows = new_rows.take(min(self._row_group_bytes, max_size / 2, FULL * room / new_rows.compression))
        start = writer.next_size
        # Rows that a service moves keep their commit's time.
        writer.write(rows if COMMIT_TIME in rows.column_names else self._stamp(rows), room)
        new_rows.compression = (writer.next_size - start) / new_rows.taken_bytes
        self.inserts += rows.num_rows
        return rows
