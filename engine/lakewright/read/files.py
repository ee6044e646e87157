"""Reads base files and logs as versions: tables of chosen columns, and `DELETED`."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from lakewright.errors import CorruptTableError, UnsupportedTableError
from lakewright.format import parquet
from lakewright.format.delete_block import decode_deletes
from lakewright.format.log_file import BlockType, read_blocks
from lakewright.schema.meta import DELETED
from lakewright.snapshot.files import DataFile
from lakewright.storage import Storage


def as_versions(rows: pa.Table, columns: pa.Schema, deleted: bool) -> pa.Table:
    """Exactly `columns`, null where the rows lack one."""
    present = set(rows.column_names)
    arrays = [rows[f.name] if f.name in present else pa.nulls(rows.num_rows, f.type) for f in columns]
    return pa.Table.from_arrays(
        [*arrays, pa.repeat(deleted, rows.num_rows)], schema=columns.append(pa.field(DELETED, pa.bool_()))
    )


@contextmanager
def open_committed(storage: Storage, path: str) -> Iterator[pa.NativeFile]:
    """Open a file that a commit vouches for: whatever goes wrong while reading it names the file."""
    try:
        with storage.open(path) as source:
            yield source
    except FileNotFoundError as error:
        raise CorruptTableError(
            f"{storage.location}/{path} is gone. If a cleaning ran during this read, read again and retain "
            "more; otherwise restore the file from a backup."
        ) from error
    except (OSError, ValueError, pa.ArrowNotImplementedError) as error:
        raise CorruptTableError(f"{storage.location}/{path} is damaged: {error}. Restore it from a backup.") from error


@dataclass(frozen=True)
class FileReader:
    """`columns` must hold the `ordering` columns, which a delete block carries."""

    storage: Storage
    columns: pa.Schema
    ordering: tuple[str, ...] = ()

    def base(self, file: DataFile) -> Generator[pa.Table, None, None]:
        with open_committed(self.storage, file.path) as source:
            yield from self._rows(source)

    def log(self, file: DataFile) -> Generator[pa.Table, None, None]:
        with open_committed(self.storage, file.path) as source:
            if not source.size():
                raise ValueError("it is empty")
            for block in read_blocks(source):
                if block.type == BlockType.PARQUET:
                    yield from self._rows(pa.BufferReader(block.content))
                elif block.type == BlockType.DELETE:
                    deletes = decode_deletes(block.content, [self.columns.field(name) for name in self.ordering])
                    yield as_versions(deletes, self.columns, deleted=True)
                else:
                    raise UnsupportedTableError(
                        f"{self.storage.location}/{file.path} has a block of type {block.type.name}, which we "
                        "cannot read. Compact the table with the engine that wrote it."
                    )

    def _rows(self, source: pa.NativeFile) -> Iterator[pa.Table]:
        for rows in parquet.read_rows(source, self.columns.names):
            yield as_versions(rows, self.columns, deleted=False)
