"""This module streams a base file's keys into its key file."""

from collections.abc import Callable
from contextlib import ExitStack

import pyarrow as pa

from lakewright.format import key_file
from lakewright.format.key_file import KeyFileEncoder
from lakewright.snapshot.files import DataFile
from lakewright.storage import Storage

# A smaller base file is quickly read, and is cached instead, unless its keys fill a part.
LEAST_BASE_BYTES = 2 * 2**20

_PART_BYTES = 4 * 2**20


def has_key_file(base: DataFile) -> bool:
    """Tell whether a base file is meant to have a key file. It may still be missing."""
    return base.size >= LEAST_BASE_BYTES or base.notes.has_key_file


class KeyFileWriter(ExitStack):
    """This `with` block is given all the rows. Without `finish`, what it leaves is never used."""

    def __init__(self, storage: Storage, path: str, schema: pa.Schema, subject: Callable[[int], str]) -> None:
        super().__init__()
        self._storage, self._path, self._schema, self._subject = storage, path, schema, subject
        self._encoder: KeyFileEncoder | None = None
        self._held: list[pa.Table] = []
        self._held_bytes = self._rows = 0

    def add(self, rows: pa.Table) -> None:
        self._rows += rows.num_rows
        if rows.num_rows and self._rows <= key_file.MOST_ROWS:
            self._held.append(pa.table(rows.select(self._schema.names).columns, schema=self._schema))
            self._held_bytes += self._held[-1].nbytes
            if self._held_bytes >= _PART_BYTES:
                self._flush()

    def finish(self, base_size: int, is_wanted: bool = False) -> bool:
        """Return whether there is a key file."""
        is_wanted = is_wanted or self._encoder is not None or base_size >= LEAST_BASE_BYTES
        if is_whole := is_wanted and 0 < self._rows <= key_file.MOST_ROWS:
            self._flush().finish(self._subject(base_size))
        return is_whole

    def _flush(self) -> KeyFileEncoder:
        self._encoder = self._encoder or KeyFileEncoder(self.enter_context(self._storage.create(self._path)))
        if self._held:
            self._encoder.add_part(pa.concat_tables(self._held))
        self._held, self._held_bytes = [], 0
        return self._encoder
