"""Work on file groups that needs nothing from other work. Threads and workers run the same code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Concatenate, Self

from lakewright.execution.spool import Piece
from lakewright.format.commits import WriteStat
from lakewright.snapshot.files import FileSlice
from lakewright.write.slices import SliceWriter

Work = Callable[Concatenate[SliceWriter, ...], list[WriteStat]]


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Task:
    """`work` is called with a writer and each of `rows`. It must pickle, and read no slice but `slices`."""

    work: Work
    slices: Sequence[FileSlice] = ()
    rows: Sequence[Sequence[Piece]] = ()
    logs: bool = False  # whether it writes a log
    needs_the_lock: bool = False
    before: Callable[[], None] = _nothing  # called in this process, and raises if the work has become useless

    @classmethod
    def rewriting(cls, file_slice: FileSlice, changes: Sequence[Piece] = ()) -> Self:
        return cls(partial(_rewrite, file_slice), [file_slice], [changes])

    @classmethod
    def logging(cls, file_slice: FileSlice, changes: Sequence[Piece]) -> Self:
        return cls(partial(_append_log, file_slice), (), [changes], logs=True)

    @property
    def may_travel(self) -> bool:
        """Readers apply every log of a commit's time, so only one process may write it. A worker outlives our lock."""
        return not (self.logs or self.needs_the_lock)

    @property
    def size(self) -> int:
        """The bytes that it reads."""
        return sum(each.size for each in self.slices) + sum(piece.nbytes for pieces in self.rows for piece in pieces)

    def run(self, writer: SliceWriter) -> list[WriteStat]:
        self.before()
        return self.work(writer, *self.rows)


def _append_log(file_slice: FileSlice, writer: SliceWriter, changes: Sequence[Piece]) -> list[WriteStat]:
    return writer.append_log(file_slice, changes)


def _rewrite(file_slice: FileSlice, writer: SliceWriter, changes: Sequence[Piece]) -> list[WriteStat]:
    return writer.rewrite(file_slice, changes)
