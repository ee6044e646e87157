"""Rows set aside in the table's own storage, where every worker reaches them."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain

import pyarrow as pa

from lakewright.clock import Clock
from lakewright.commit.runs import Gate
from lakewright.errors import StorageError
from lakewright.execution.spool import Piece, Spool
from lakewright.format import layout
from lakewright.storage import Storage

_BEAT_SECONDS, _DEAD_AFTER_SECONDS = 60, 3600


class Scratch(Spool):
    """One write's folder. It pickles, and so do its pieces. No two calls write the same file."""

    bundle_bytes = 0  # a worker would fetch the whole bundle for each part

    def __init__(self, storage: Storage, folder: str) -> None:
        super().__init__(0)
        self._storage, self._folder = storage, folder
        self.gate = Gate(storage, layout.join(folder, "open"))

    def __reduce__(self) -> tuple[object, ...]:
        return Scratch, (self._storage, self._folder)

    def put_all(self, tables: Iterable[pa.Table]) -> list[Piece]:
        tables = iter(tables)
        if (first := next(tables, None)) is None:
            return []
        path, pieces = layout.join(self._folder, uuid.uuid4().hex), []
        # It pays over a network, and not on a disk.
        options = pa.ipc.IpcWriteOptions(compression="lz4" if self._storage.has_round_trips else None)
        with self._storage.never_durable().create(path) as sink:
            for table in chain([first], tables):
                start = sink.tell()
                with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
                    writer.write_table(table)
                load = partial(_read, self._storage, path, start, sink.tell() - start)
                pieces.append(Piece(table.num_rows, table.nbytes, load, is_shared=True))
        return pieces


def _read(storage: Storage, path: str, start: int, size: int) -> pa.Table:
    try:
        return pa.ipc.open_stream(storage.read_range(path, start, size)).read_all()
    except FileNotFoundError:
        raise StorageError(
            f"{storage.location}/{path} is gone, and held rows of this write. A cleaning removes those of a process "
            "that has been silent for an hour. Nothing was written: run this again."
        ) from None


@contextmanager
def opened_scratch(storage: Storage, clock: Clock) -> Iterator[Scratch]:
    def beat() -> None:
        with suppress(StorageError):  # the work itself will meet the same fault
            scratch.gate.open()

    scratch = Scratch(storage, folder := layout.join(layout.SCRATCH, clock.new_id().hex))
    scratch.gate.open()
    stop_beating = clock.every(_BEAT_SECONDS, beat)
    try:
        yield scratch
    finally:
        stop_beating()
        with suppress(StorageError):  # what stays is for cleaning
            scratch.gate.close()
            storage.delete_folder(folder)


def remove_dead_scratch(storage: Storage) -> None:
    for folder in (layout.join(layout.SCRATCH, entry.name) for entry in storage.list(layout.SCRATCH)):
        times = [entry.modified for entry in storage.list(folder)]
        if times and storage.now() - max(times) > _DEAD_AFTER_SECONDS:
            storage.delete_folder(folder)
