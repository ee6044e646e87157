"""Rows set aside for a later step: in memory up to a budget, then in a scratch file."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import IO, Self

import pyarrow as pa

from lakewright.errors import StorageError


@dataclass(frozen=True, slots=True)
class Piece:
    """Some spooled rows. `load` may be called any number of times, from any thread, until the spool closes."""

    num_rows: int
    nbytes: int
    load: Callable[[], pa.Table]
    is_shared: bool = False  # it lies in the table's storage, and pickles without its rows


def load_all(pieces: Iterable[Piece]) -> pa.Table:
    return pa.concat_tables((piece.load() for piece in pieces), promote_options="default")


class Spool:
    def __init__(self, memory_budget: int) -> None:
        self._memory_left = memory_budget
        self._guard = threading.Lock()
        self._closing = ExitStack()
        self._file: IO[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def put_all(self, tables: Iterable[pa.Table]) -> list[Piece]:
        """Set tables aside together: as slices of one table, any of them would keep all in memory."""
        sized = [(table, table.nbytes) for table in tables]
        total = sum(nbytes for _, nbytes in sized)
        with self._guard:
            fits = total <= self._memory_left
            self._memory_left -= total if fits else 0
        return [
            Piece(table.num_rows, nbytes, partial(pa.table, table) if fits else self._spill(table))
            for table, nbytes in sized
        ]

    def _spill(self, table: pa.Table) -> Callable[[], pa.Table]:
        try:
            with self._guard:
                # The file has no name, so not even a killed process leaves it behind.
                self._file = file = self._file or self._closing.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                start = file.seek(0, os.SEEK_END)
                with pa.ipc.new_stream(file, table.schema) as writer:
                    writer.write_table(table)
                file.flush()
                return partial(self._read, file, start, file.tell() - start)
        except OSError as error:
            raise StorageError(
                f"Cannot set rows aside in {tempfile.gettempdir()}: {error}. "
                "Free some space there, or point TMPDIR at a larger disk."
            ) from error

    @staticmethod
    def _read(file: IO[bytes], start: int, size: int) -> pa.Table:
        buffer = pa.allocate_buffer(size)
        os.preadv(file.fileno(), [buffer], start)
        return pa.ipc.open_stream(buffer).read_all()
