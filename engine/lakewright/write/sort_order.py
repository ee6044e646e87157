"""A rewrite puts each changed row where the old one was, so a sorted file may or may not stay sorted."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.format.parquet import ROW_GROUP_BYTES
from lakewright.snapshot.files import DataFile

# A filter skips whole row groups, so in sorted files they are small.
SORTED_ROW_GROUP_BYTES = 4 * 2**20


class SortOrderTracker:
    """This checks the first column of a linear order, by which filters skip. A curve's order cannot be checked."""

    def __init__(self, base: DataFile | None) -> None:
        linear = re.match(r"linear\((\w+)", base.notes.sorted_by) if base else None
        self.sorted_by = base.notes.sorted_by if base and linear else ""
        self.row_group_bytes = SORTED_ROW_GROUP_BYTES if linear else ROW_GROUP_BYTES
        self._column = linear[1] if linear else ""
        self._last: list[pa.Array] = []

    def check(self, rows: pa.Table) -> pa.Table:
        """Pass the next rows on, and clear `sorted_by` if they break the order."""
        if self.sorted_by and len(values := rows[self._column].drop_null()):
            values = pa.chunked_array([*self._last, *values.chunks])
            if pc.any(pc.greater(values[:-1], values[1:])).as_py():
                self.sorted_by = ""
            self._last = values[-1:].chunks
        return rows
