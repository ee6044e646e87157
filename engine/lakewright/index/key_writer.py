"""This module gathers a base file's keys as it is written, and then stores its key file."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.hashing import Hashes, hash_text
from lakewright.format import key_file
from lakewright.schema.meta import KEY_HASH, RECORD_KEY
from lakewright.snapshot.files import DataFile
from lakewright.storage import Storage

# A smaller base file is quickly read, and is cached instead, unless it has many rows or long keys.
LEAST_BASE_BYTES = 2 * 2**20
_LEAST_ROWS, _MOST_UNHASHED_BYTES = 2**17, 4 * 2**20


def has_key_file(base: DataFile) -> bool:
    """Tell whether a base file is meant to have a key file. It may still be missing."""
    return base.size >= LEAST_BASE_BYTES or base.notes.has_key_file


class KeyFileWriter:
    """This is given all of a base file's rows in order. `ordering` has the columns whose ceiling it records."""

    def __init__(self, storage: Storage, path: str, ordering: pa.Schema, subject: Callable[[int], str]) -> None:
        self._storage, self._path, self._ordering, self._subject = storage, path, ordering, subject
        self._hashes: list[Hashes] = []
        self._highest: list[list[pa.Scalar]] = [[] for _ in ordering]
        # Most files end before they need a key file, so the first rows' keys and ordering values wait.
        self.unhashed: list[pa.Table] = []
        self._rows = self._size = 0

    def add(self, rows: pa.Table) -> None:
        self._rows += rows.num_rows
        if self._rows < _LEAST_ROWS and self._size < _MOST_UNHASHED_BYTES:
            # What is kept is copied, since a column that was spilled shares one buffer with all the others.
            names = (RECORD_KEY, *self._ordering.names)
            self.unhashed.append(pa.table({name: pa.concat_arrays(rows[name].chunks) for name in names}))
            self._size += self.unhashed[-1].nbytes
        elif self._rows <= key_file.MOST_ROWS:
            self._take_in(rows)

    def finish(self, base_size: int, is_wanted: bool = False) -> bool:
        """Return whether there is a key file."""
        is_wanted = is_wanted or bool(self._hashes) or base_size >= LEAST_BASE_BYTES
        if not (is_wanted and 0 < self._rows <= key_file.MOST_ROWS):
            return False
        self._take_in()
        columns = zip(self._highest, self._ordering.types, strict=True)
        ceiling = pa.table([[pc.max(pa.array(each, kind), skip_nulls=False)] for each, kind in columns], self._ordering)
        hashes, self._hashes = np.concatenate(self._hashes), []
        if parts := key_file.encode(hashes, ceiling, self._subject(base_size)):
            with self._storage.create(self._path) as sink:
                for part in parts:
                    sink.write(pa.py_buffer(part))
        return bool(parts)

    def _take_in(self, *more: pa.Table) -> None:
        for rows in (rows for rows in (*self.unhashed, *more) if rows.num_rows):
            is_hashed = KEY_HASH in rows.column_names
            self._hashes.append(rows[KEY_HASH].to_numpy().copy() if is_hashed else hash_text(rows[RECORD_KEY]))
            for highest, name in zip(self._highest, self._ordering.names, strict=True):
                highest.append(_highest(rows[name]))
        self.unhashed = []


def _highest(values: pa.ChunkedArray) -> pa.Scalar:
    """Return null where a value is null or NaN, since no ceiling stands for those."""
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    return pc.max(values, skip_nulls=False)
