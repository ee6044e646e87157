"""This module reads the keys and ordering values of some rows of a base file, to confirm what a key file has found.

Scattered rows cost as much as both columns whole. So a process that keeps asking for them decodes the columns once
more, into a scratch file, from which each row then costs one access.
"""

import tempfile
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lakewright.execution.batches import Positions, take_from
from lakewright.index.lru import SharedLru
from lakewright.read.files import FileReader
from lakewright.snapshot.files import DataFile

# A look-up of this many rows is taken to decode the whole file.
_ROWS_FOR_A_WHOLE_FILE = 16


class _ScratchCopy:
    """The file has no name, so not even a killed process leaves it behind."""

    def __init__(self, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with pa.ipc.new_stream(self._file, schema) as writer:
            for rows in tables:
                writer.write_table(rows)
        self._file.flush()
        self.size = self._file.tell()

    def take(self, rows: Positions) -> Iterable[pa.Table]:
        batches = pa.ipc.open_stream(pa.py_buffer(np.memmap(self._file, np.uint8, "r")))
        return take_from((pa.Table.from_batches([batch]) for batch in batches), rows)


@dataclass
class _Reads:
    """This counts the rows that have been asked of one base file."""

    subject: object
    rows: int = 0
    copy: _ScratchCopy | None = None


# Each copy holds a file descriptor.
_reads: SharedLru[_Reads] = SharedLru(most_bytes=8 * 2**30, most_entries=256)


def stored_keys(files: FileReader, base: DataFile, rows: Positions) -> list[pa.Table]:
    """Return the rows with these numbers, which ascend. `files` reads only the key and the ordering columns."""
    schema, reads = files.projection.schema, _reads.take(files.storage, base.group)
    if not reads or reads.subject != (base.name, base.size, schema):
        reads = _Reads((base.name, base.size, schema))
    if not reads.copy and reads.rows >= _ROWS_FOR_A_WHOLE_FILE:
        reads.rows = 0
        with suppress(OSError):  # without scratch space, the base file still serves
            reads.copy = _ScratchCopy(schema, files.base(base))
    reads.rows += len(rows)
    found = list(reads.copy.take(rows) if reads.copy else files.base_rows(base, rows))
    _reads.put(files.storage, base.group, reads, reads.copy.size if reads.copy else 0)
    return found
