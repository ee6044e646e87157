"""This module collects a write's input: rows that this process reads, and splits that a cluster may read instead."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeVar

import pyarrow as pa

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.context import TableContext
from lakewright.errors import DataError
from lakewright.execution.spill import Piece, SpillStore
from lakewright.execution.splits import OutOfReachError, Split, warn_out_of_reach
from lakewright.execution.threads import Executor
from lakewright.write.prepare import PrepareStep
from lakewright.write.runner import TaskRunner
from lakewright.write.stage import Chunk, Stager, row_count

if TYPE_CHECKING:
    from lakewright.write.one_pass import OnePassLoad

_SHORT_WRITE_BYTES = 4 * 2**20

_Result = TypeVar("_Result")
_Staged = tuple[list[Chunk], _Result]
Operation = Literal["bulk_insert", "upsert", "delete", "insert_overwrite", "insert_overwrite_table", "delete_partition"]


@dataclass(frozen=True)
class WriteRequest:
    """A request holds all that an attempt needs, so that a retry never reads the input again."""

    operation: Operation
    schema: pa.Schema
    chunks: Sequence[Chunk] = ()
    replaces: Callable[[str], bool] | None = None  # tells which partitions it takes out of the table
    remote: TaskRunner | None = None  # the cluster that staged its rows, which then tags them too
    moves: Sequence[CheckpointMove] = ()
    prepare: PrepareStep | None = None
    inherited_tombstones: Sequence[Piece] = ()  # another table's, for this one to take over
    given: Sequence[pa.Field] = ()  # the columns that its input has, which are all that it may add or widen
    read_for: pa.Schema | None = None  # the table's columns, if its input was read to fit them
    follows_compaction: bool = False  # it has asked for a compaction once, and does not ask again
    load: "OnePassLoad | None" = None  # it may have begun the first attempt, and written its base files

    @property
    def has_begun(self) -> bool:
        """Tell whether a load has begun the next attempt already."""
        return self.load is not None and self.load.has_begun

    @property
    def is_short(self) -> bool:
        """Tell whether an attempt is likely to be over so soon that it may hold the lock throughout."""
        is_plain = not (self.replaces or self.remote or self.has_begun)
        return is_plain and sum(chunk.nbytes for chunk in self.chunks) <= _SHORT_WRITE_BYTES


@dataclass
class StagedInput:
    """These are the rows of one write so far, in the columns of `schema`. No reader sees them yet."""

    context: TableContext
    operation: Operation
    schema: pa.Schema
    stager: Stager
    spill: SpillStore
    remote: TaskRunner | None  # the cluster, if it may take this write
    given: Sequence[pa.Field] = ()
    load: "OnePassLoad | None" = None
    chunks: list[Chunk] = field(default_factory=list)

    def append(self, tables: Iterable[pa.Table]) -> None:
        """Stage rows in this process."""
        self.chunks += self._stage_here(tables)

    def split_bytes(self, nbytes: int) -> int:
        """Return the size of the splits into which to cut an input of this size."""
        return self.context.executor.split_bytes(nbytes) if self.remote else sys.maxsize

    def stage(self, splits: Sequence[Split[_Result]]) -> Iterator[_Result]:
        """Stage splits, and yield each one's result. Rows, results and errors come in order, wherever they are read."""
        executor, done = self.context.executor, 0
        if self.remote and executor.cluster_for(sum(split.nbytes for split in splits)):
            try:
                for result in self._stage_remotely(self.remote, splits):
                    done += 1
                    yield result
            except OutOfReachError as error:
                warn_out_of_reach(self.context.storage.location, str(error))
        for split in splits[done:]:
            chunks, result = _stage(split, self._stage_here)
            self.chunks += chunks
            yield result

    def request(self) -> WriteRequest:
        """Return the write of the rows that have been staged."""
        is_remote = bool(self.chunks) and all(chunk.hashes.is_shared for chunk in self.chunks)
        remote = self.remote if is_remote else None
        request = WriteRequest(
            self.operation, self.schema, self.chunks, remote=remote, given=self.given, load=self.load
        )
        if self.operation == "insert_overwrite" and self.stager.contract.partition_by:
            partitions = frozenset().union(*(chunk.live_partitions for chunk in self.chunks))
            return replace(request, replaces=partitions.__contains__)
        is_overwrite = self.operation in ("insert_overwrite", "insert_overwrite_table")
        return replace(request, replaces=lambda partition: True) if is_overwrite else request

    def _stage_here(self, tables: Iterable[pa.Table]) -> list[Chunk]:
        if self.load:
            return self.load.stage(self.stager, tables, row_count(self.chunks))
        return self.stager.stage(tables, self.spill, self.context.executor, row_count(self.chunks))

    def _stage_remotely(self, runner: TaskRunner, splits: Sequence[Split[_Result]]) -> Iterator[_Result]:
        task = partial(_stage_on_worker, self.stager, runner.spill)
        results = runner.stream(partial(task, split, 0) for split in splits)
        for split in splits:
            rows_before = row_count(self.chunks)
            try:
                chunks, result = next(results)
            except DataError:
                # Only now is it known how many rows came before, which the message counts from.
                list(runner.stream([partial(task, split, rows_before)]))
                raise
            self.chunks += [chunk.shifted(rows_before) for chunk in chunks]
            yield result


def _stage_on_worker(stager: Stager, spill: SpillStore, split: Split[_Result], first_row: int) -> _Staged[_Result]:
    split.check_reach()
    return _stage(split, partial(stager.stage, spill=spill, executor=Executor(1), first_row=first_row))


def _stage(split: Split[_Result], stage: Callable[[Iterable[pa.Table]], list[Chunk]]) -> _Staged[_Result]:
    results = []

    def tables() -> Generator[pa.Table, None, None]:
        results.append((yield from split.read()))

    with closing(tables()) as rows:
        return stage(rows), results[0]
