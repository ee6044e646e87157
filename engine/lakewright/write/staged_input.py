"""Collects a write's input: rows that this process reads, and splits that a cluster may read instead."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import pyarrow as pa

from lakewright.context import TableContext
from lakewright.errors import DataError
from lakewright.execution.runner import TaskRunner
from lakewright.execution.splits import OutOfReachError, Split, warn_out_of_reach
from lakewright.execution.spool import Spool
from lakewright.execution.threads import Executor
from lakewright.write.request import Operation, WriteRequest
from lakewright.write.stage import Chunk, Stager, row_count

_Result = TypeVar("_Result")


@dataclass
class StagedInput:
    """These are the rows of one write so far, in the columns of `schema`. The table is not yet changed."""

    context: TableContext
    operation: Operation
    schema: pa.Schema
    stager: Stager
    spill: Spool
    remote: TaskRunner | None  # the cluster, if it may take this write
    chunks: list[Chunk] = field(default_factory=list)

    def append(self, tables: Iterable[pa.Table]) -> None:
        """Stage rows in this process."""
        self.chunks += self.stager.stage(tables, self.spill, self.context.executor, row_count(self.chunks))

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
            chunks, result = _stage_split(self.stager, split, self.spill, executor, row_count(self.chunks))
            self.chunks += chunks
            yield result

    def request(self) -> WriteRequest:
        """Return the write of the rows that have been staged."""
        replaces: Callable[[str], bool] | None = None
        if self.operation == "insert_overwrite" and self.stager.contract.partition_by:
            replaces = frozenset().union(*(chunk.live_partitions for chunk in self.chunks)).__contains__
        elif self.operation in ("insert_overwrite", "insert_overwrite_table"):
            replaces = _every_partition
        is_remote = bool(self.chunks) and all(chunk.hashes.is_shared for chunk in self.chunks)
        return WriteRequest(self.operation, self.schema, self.chunks, replaces, self.remote if is_remote else None)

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


def _every_partition(path: str) -> bool:
    return True


def _stage_on_worker(
    stager: Stager, spill: Spool, split: Split[_Result], first_row: int
) -> tuple[list[Chunk], _Result]:
    split.check_reach()
    return _stage_split(stager, split, spill, Executor(1), first_row)


def _stage_split(
    stager: Stager, split: Split[_Result], spill: Spool, executor: Executor, first_row: int
) -> tuple[list[Chunk], _Result]:
    results = []

    def tables() -> Generator[pa.Table, None, None]:
        results.append((yield from split.read()))

    with closing(tables()) as rows:
        return stager.stage(rows, spill, executor, first_row), results[0]
