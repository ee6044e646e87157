"""A large load writes its rows to base files as it reads them. No commit names those yet, so nobody sees them.

The files stand in for the spill store: the pieces of the staged chunks read their rows back from them. Tagging then
runs as for any write. A file whose pieces all come through it untouched is committed as it is. The rows of any other
are set aside, and the file is deleted.
"""

import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from operator import call
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from lakewright.commit.transaction import Transaction
from lakewright.context import TableContext
from lakewright.errors import CorruptTableError, LakewrightError, StorageError, WriteConflictError
from lakewright.execution.batches import resized
from lakewright.execution.memory import release_free_memory
from lakewright.execution.spill import Piece, SpillStore
from lakewright.format.commits import WriteStat
from lakewright.format.file_names import file_id
from lakewright.interop.log_visibility import LARGE_FILE_BYTES
from lakewright.interop.unordered_deletes import CompactFirstError
from lakewright.schema.meta import DELETED, KEY_HASH, RECORD_KEY
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.timeline import FileGroup
from lakewright.write.base_file import NewRows
from lakewright.write.evolution import schema_after_write
from lakewright.write.file_tasks import slice_writer
from lakewright.write.slices import SliceWriter
from lakewright.write.stage import ARRIVAL, Chunk, Stager

# With more partitions at a time, row groups would be too small, and open uploads would hold too much memory.
_MOST_OPEN_FILES = 16
# Small files are written again if a partition has several, or if one has this many row groups.
_MOST_SMALL_ROW_GROUPS = 4
_USUAL_COMPRESSION = 8


def _removed_error(file: str) -> StorageError:
    return StorageError(
        f"{file} is gone, and held rows of this write. A restore or a rollback removes the files of a write that is "
        "under way. Nothing was written: run this again."
    )


def _explain_removal(transaction: Transaction, _: object, error: BaseException | None, __: object) -> None:
    """A file that is removed while it is being written fails as if the disk had."""
    if isinstance(error, StorageError):
        try:
            with suppress(StorageError):
                transaction.check()
        except WriteConflictError:
            raise _removed_error(f"A file of {transaction.committer.storage.location}") from error


class _LoadedFile(ExitStack):
    """This is one of a load's base files. Its row groups can be read back once it is closed."""

    stat: WriteStat

    def __init__(self, writer: SliceWriter, group: FileGroup) -> None:
        super().__init__()
        self.partition, self.lock, self.is_open = group.partition, threading.Lock(), True
        self.row_groups: list[range] = []
        self.decoded_bytes = 0
        self._writer, self._compression, self._copies = writer, 1.0, dict[int, Piece]()
        self._base = self.enter_context(writer.open_base(group, "CREATE"))

    def append(self, new_rows: NewRows, max_size: int) -> tuple[int, pa.Table]:
        """Write one row group, and return its number and its rows. A file that is then full is finished."""
        new_rows.compression, first = self._compression, self._base.inserts
        rows = self._base.add_row_group(new_rows, max_size)
        self._compression, self.decoded_bytes = new_rows.compression, self.decoded_bytes + new_rows.taken_bytes
        self.row_groups.append(range(first, self._base.inserts))
        if not self._base.has_room(max_size):
            self.finish()
        return len(self.row_groups) - 1, rows

    def finish(self) -> None:
        if self.is_open:
            self.is_open = False
            self.close()
            self.stat = self._base.stat
            del self._base  # it holds the file's keys

    def abandon(self) -> None:
        """End the file, if it is open, as after a failed write. The load's own error may be its input's."""
        with suppress(StorageError), self:
            raise StorageError("The load has ended.")

    def read(self, row_group: int) -> pa.Table:
        if copy := self._copies.get(row_group):
            return copy.load()
        stat, span = self.stat, self.row_groups[row_group]
        file = DataFile(stat.partition, str(stat.name), stat.size, stat.name, stat.size, stat.notes)
        try:
            return pa.concat_tables(self._writer.reader.file_reader.base_rows(file, np.arange(span.start, span.stop)))
        except CorruptTableError as error:
            raise _removed_error(f"{self._writer.storage.location}/{file.path}") from error

    def set_aside(self, spill: SpillStore) -> None:
        """Copy the rows to the spill store, so that they outlive the file."""
        for number in range(len(self.row_groups)):
            self._copies[number] = self._copies.get(number) or spill.put(self.read(number))


class OnePassLoad(ExitStack):
    """This `with` block begins its transaction with the first chunk that it can write, which may be never.

    `given` has the input's columns, and `schema` the table's with them. `begin` gives the transaction.
    `is_new` tells whether a chunk's keys are likely to be new to the table.
    """

    def __init__(
        self,
        context: TableContext,
        schema: pa.Schema,
        given: Sequence[pa.Field],
        spill: SpillStore,
        begin: Callable[[], Transaction],
        is_new: Callable[[Chunk], bool],
    ) -> None:
        super().__init__()
        self._context, self._schema, self._spill, self._begin, self._is_new = context, schema, spill, begin, is_new
        self._given, self._partitions = given, set[str]()
        self._guard, self._is_writing = threading.Lock(), True
        self._transaction: Transaction | None = None
        self._writer: SliceWriter | None = None
        self._files: list[_LoadedFile] = []
        self._open: OrderedDict[tuple[str, int], _LoadedFile] = OrderedDict()
        self._syncs, self._parts_per_chunk = ExitStack(), 2

    def stage(self, stager: Stager, tables: Iterable[pa.Table], first_row: int) -> list[Chunk]:
        """Stage rows as `stager` does, but into base files for as long as they are a plain load's."""
        parts, executor = resized(tables, stager.chunk_bytes), self._context.executor
        unstaged: list[pa.Table] = []

        def tasks() -> Iterator[Callable[[], Chunk]]:
            nonlocal first_row
            while self._is_writing and (pair := list(islice(parts, self._parts_per_chunk))):
                if len(pair) == 1 and not self._writer:  # so few rows wait in memory
                    unstaged.extend(pair)
                    return
                count = sum(rows.num_rows for rows in pair)
                if self._writer:
                    yield partial(self._chunk, stager, pair, first_row)
                elif first := self._start(_in_memory(stager, list(pair), first_row)):
                    yield partial(self._written, first)
                    del first
                else:
                    self._is_writing = False
                    unstaged.extend(pair)
                    return
                first_row += count

        chunks = list(executor.stream(call, tasks()))
        return chunks + stager.stage(chain(unstaged, parts), self._spill, executor, first_row)

    @property
    def has_begun(self) -> bool:
        return self._transaction is not None

    @contextmanager
    def attempt(self) -> Iterator[Transaction]:
        """Hand the transaction to the write's first attempt. If that must be redone, the rows are set aside first."""
        transaction, self._transaction, self._is_writing = self._transaction, None, False
        assert transaction
        with self:
            release_free_memory()
            self._context.executor.run(file.finish for file in self._open.values())
            self._syncs.close()
            try:
                yield transaction
            except (WriteConflictError, CompactFirstError):
                with suppress(StorageError):  # the next attempt meets the same fault, and reports it
                    self._set_aside(self._files)
                raise
            finally:
                self._files = []

    def settle(self, new_rows: Mapping[str, Sequence[Piece]]) -> tuple[list[WriteStat], dict[str, list[Piece]]]:
        """Return the files that stay as they are, and the new rows that are in none of those. Delete the others."""
        untouched = Counter(piece.home for pieces in new_rows.values() for piece in pieces)
        homes = {partition: {piece.home for piece in pieces} for partition, pieces in new_rows.items()}

        def stays(file: _LoadedFile) -> bool:
            is_large = max(file.stat.size, file.decoded_bytes / _USUAL_COMPRESSION) >= self._large_bytes
            is_alone = homes.get(file.partition) == {id(file)} and len(file.row_groups) < _MOST_SMALL_ROW_GROUPS
            return untouched[id(file)] == len(file.row_groups) and (is_large or is_alone)

        kept = {id(file): file for file in self._files if stays(file)}
        self._set_aside(dropped := [file for file in self._files if id(file) not in kept])
        if self._writer:
            self._writer.discard([file.stat for file in dropped])
        left = {partition: [each for each in pieces if each.home not in kept] for partition, pieces in new_rows.items()}
        return [file.stat for file in kept.values()], {path: pieces for path, pieces in left.items() if pieces}

    @property
    def _large_bytes(self) -> float:
        return min(LARGE_FILE_BYTES, self._context.policy.max_file_size / 2)

    def _set_aside(self, files: Sequence[_LoadedFile]) -> None:
        self._context.executor.run(partial(file.set_aside, self._spill) for file in files)

    def _start(self, first: Chunk) -> Chunk | None:
        """Begin the transaction and return the chunk, if it looks like a load's and the table still has its columns."""
        has_repeats = not np.diff(np.sort(first.hashes.load()[KEY_HASH].to_numpy())).all()
        if has_repeats or not _is_plain(first) or not self._is_new(first):
            return None
        self.push(self._remove_empty_folders)
        try:
            self._transaction = self.enter_context(self._begin())
        except WriteConflictError:  # The rows are spilled instead, and their write has several attempts.
            return None
        self.push(partial(_explain_removal, self._transaction))
        if schema_after_write(snapshot := self._transaction.snapshot, self._given) != self._schema:
            return None
        writer = slice_writer(self._transaction, snapshot.evolved(self._schema))
        target = self.enter_context(self._syncs).enter_context(writer.storage.durable_at_the_end())
        self._writer = replace(writer, target=target)
        # Each partition of a chunk is a row group, so with several of those the chunks are larger.
        self._parts_per_chunk = 2 if len(first.by_partition) > 2 else 1
        return first

    def _chunk(self, stager: Stager, tables: list[pa.Table], first_row: int) -> Chunk:
        if _is_plain(chunk := _in_memory(stager, tables, first_row)):
            return self._written(chunk)
        self._is_writing = False
        paths, pieces = zip(*chunk.by_partition, strict=True)
        hashes, *spilled = self._spill.put_all(piece.load() for piece in (chunk.hashes, *pieces))
        return replace(chunk, by_partition=list(zip(paths, spilled, strict=True)), hashes=hashes)

    def _written(self, chunk: Chunk) -> Chunk:
        hashes, count, spans = chunk.hashes.load(), chunk.arrivals.stop - chunk.arrivals.start, _spans(chunk)
        stored_hashes, pieces, done = self._spill.put_in_file(hashes), [], 0
        for (partition, piece), (first, last) in zip(chunk.by_partition, spans, strict=True):
            rows = piece.load()
            new_rows = NewRows([rows.append_column(KEY_HASH, hashes[KEY_HASH].slice(done, rows.num_rows))])
            hints = [name for name in rows.column_names if name not in (*self._schema.names, *_NEVER_SPILLED)]
            # Only a partition that has most of the rows needs a file for each thread.
            thread = threading.get_ident() if 2 * rows.num_rows > count else 0
            # In an input that is sorted by partition, only those at a chunk's two ends get more rows.
            is_inside = chunk.arrivals.start + count / 16 < first and last < chunk.arrivals.stop - count / 16
            while new_rows:
                file, number, written = self._append(
                    (partition, thread), new_rows, is_inside and len(spans) > _MOST_OPEN_FILES
                )
                spilled = self._spill.put(written.select(hints)) if hints else None
                read = partial(_read_back, file, number, rows.schema, stored_hashes, done, spilled)
                nbytes = piece.nbytes * written.num_rows // rows.num_rows
                pieces.append((partition, Piece(written.num_rows, nbytes, read, home=id(file))))
                done += written.num_rows
        return replace(chunk, by_partition=pieces, hashes=stored_hashes)

    def _append(self, place: tuple[str, int], new_rows: NewRows, is_last: bool) -> tuple[_LoadedFile, int, pa.Table]:
        max_size = self._context.policy.max_file_size
        while True:
            file = self._file_for(place)
            with file.lock:
                if file.is_open:  # another thread may have filled it meanwhile
                    number, rows = file.append(new_rows, max_size)
                    if is_last and not new_rows:
                        file.finish()
                    return file, number, rows

    def _file_for(self, place: tuple[str, int]) -> _LoadedFile:
        assert self._writer
        with self._guard:
            self._open = OrderedDict((where, file) for where, file in self._open.items() if file.is_open)
            if place not in self._open:
                group = FileGroup(place[0], file_id(self._context.clock.new_id(), 0))
                self._open[place] = _LoadedFile(self._writer, group)
                self.callback(self._open[place].abandon)
                self._files.append(self._open[place])
                self._partitions.add(place[0])
            self._open.move_to_end(place)
            file, has_too_many = self._open[place], len(self._open) > _MOST_OPEN_FILES + self._context.executor.workers
            idle = self._open.popitem(last=False)[1] if has_too_many else None
        if idle:
            with idle.lock:
                idle.finish()
        return file

    def _remove_empty_folders(self, _: object, error: BaseException | None, __: object) -> None:
        with suppress(LakewrightError):
            paths = map(PurePosixPath, self._partitions if error or self.has_begun else ())
            for folder in sorted({str(each) for path in paths for each in (path, *path.parents)} - {"."}, reverse=True):
                self._context.storage.remove_folder(folder)


_NEVER_SPILLED = (RECORD_KEY, DELETED, ARRIVAL)


class _InMemory(SpillStore):
    bundle_bytes = 0


def _in_memory(stager: Stager, tables: list[pa.Table], first_row: int) -> Chunk:
    """Empty the list into a chunk, so that the rows are in memory only once."""
    rows = pa.concat_tables(tables, promote_options="default")
    tables.clear()
    return stager.chunk(rows, first_row, _InMemory(sys.maxsize))


def _is_plain(chunk: Chunk) -> bool:
    """Rows with deletes among them, or that go to many partitions at a time, are better spilled."""
    firsts, lasts = (np.sort(ends) for ends in zip(*_spans(chunk), strict=True))
    at_a_time = (np.arange(1, len(firsts) + 1) - np.searchsorted(lasts, firsts)).max()
    return not chunk.has_deletes and bool(at_a_time <= _MOST_OPEN_FILES)


def _spans(chunk: Chunk) -> list[tuple[int, int]]:
    """Return the arrival numbers of each piece's first and last row."""
    arrivals, ends = (
        chunk.hashes.load()[ARRIVAL].to_numpy(),
        np.cumsum([piece.num_rows for _, piece in chunk.by_partition]),
    )
    return list(zip(arrivals[np.append(0, ends[:-1])].tolist(), arrivals[ends - 1].tolist(), strict=True))


def _read_back(
    file: _LoadedFile, row_group: int, schema: pa.Schema, hashes: Piece, first: int, hints: Piece | None
) -> pa.Table:
    rows = file.read(row_group)
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    columns[ARRIVAL] = hashes.load()[ARRIVAL].slice(first, rows.num_rows)
    if hints:
        spilled = hints.load()
        columns |= zip(spilled.column_names, spilled.columns, strict=True)
    return pa.table([columns[name] for name in schema.names], schema=schema)
