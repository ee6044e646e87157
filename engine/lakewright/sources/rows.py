"""Rows travel from a source to a table in these forms."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from lakewright.errors import RetryableError
from lakewright.execution.sql import BATCH_ROWS, Workspace

# The columns to expect, by folded name, with their types where those are known.
Known = Mapping[str, pa.DataType | None]

# A column whose name starts so is a source's note on the row, and no part of its data.
NOTE_PREFIX = "_lakewright_"

# On a text field: the file wrote every value in quotes that mean text, so "123" is no number.
QUOTED = {b"quoted": b"true"}

# The most rows that one source's quarantine holds.
MAX_REJECTED_ROWS = 100_000


class SourceChangedError(RetryableError):
    """The split that is the argument changed while it was read. The reader should postpone it, and ask again."""

    def __str__(self) -> str:
        return f"{super().__str__()} changed while it was read."


@dataclass(frozen=True, slots=True)
class ColumnRoles:
    """This is all that a codec may know of what the columns are for."""

    key: tuple[str, ...] = ()
    identity: tuple[str, ...] = ()  # the key, and the partition columns if a key is unique only within them
    ordering: tuple[str, ...] = ()
    keeps_operation: bool = False  # the column that names a change's operation is stored too
    dropped: frozenset[str] = frozenset()  # the folded names of those that the source no longer has


@dataclass(frozen=True, slots=True)
class Rejected:
    """This row, line or message cannot be stored, and is kept as its source wrote it."""

    position: str
    raw: bytes
    reason: str
    context: bytes = b""  # whatever else its source needs to replay it
    values: str | None = None  # as in `DataError`: for the quarantine, and for no message
    is_doubtful: bool = False  # it was refused with a `DoubtfulValueError`

    @property
    def size(self) -> int:
        return len(self.raw) + len(self.context)


@dataclass(frozen=True, slots=True)
class Rows:
    """These rows can be read more than once: each call of `batches` starts at the top."""

    schema: pa.Schema
    batches: Callable[[], Iterator[pa.RecordBatch]]
    is_text: bool
    skip: int = 0  # how many rows at the top were taken before
    repeats_a_row: bool = False  # the first one not skipped was taken before, cut short
    # By a row's index from the top: all that its source needs to replay it. Without this, its values are kept.
    origin: Callable[[int], Rejected] | None = None
    raw: Callable[[int], bytes] | None = None  # a row as the file spells it, by index
    unreadable: Callable[[], Sequence[Rejected]] = tuple  # after a pass: what was no row at all
    delimiter: str = ""  # empty unless the rows are CSV
    omits_nulls: bool = False  # a column that `schema` lacks is null, as in JSON, and not absent

    def numbered(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield the batches that follow the skipped rows, each with the number of its first row."""
        seen = 0
        for batch in self.batches():
            skipped = max(0, self.skip - seen)
            if skipped < batch.num_rows:
                yield seen + skipped + 1, batch.slice(skipped)
            seen += batch.num_rows


class RawRows:
    """A pass gives the rows as their file spells them. They are asked for nearly in order, so one pass finds all."""

    def __init__(self, batches: Callable[[], Iterator[pa.Array]]) -> None:
        self._from_the_top = batches
        self._batches, self._start, self._held = batches(), 0, pa.array([], pa.string())

    def at(self, index: int) -> bytes:
        if index < self._start:
            self._batches, self._start, self._held = self._from_the_top(), 0, self._held[:0]
        while index >= self._start + len(self._held):
            if (batch := next(self._batches, None)) is None:
                return b""  # the file is broken or has changed, and is refused when its last row has been read
            self._start, self._held = self._start + len(self._held), batch
        return bytes(self._held[index - self._start].as_buffer())


@dataclass(frozen=True, slots=True)
class Part:
    """A part is a file, a database's chunk or a run of messages, with one set of columns. Errors start with `name`."""

    name: str
    open: Callable[[Known, Workspace], AbstractContextManager[Rows]]

    @classmethod
    def of(cls, name: str, table: pa.Table, *, is_text: bool, origin: Callable[[int], Rejected]) -> Self:
        rows = Rows(
            table.schema, lambda: iter(table.to_batches(BATCH_ROWS)), is_text, origin=origin, omits_nulls=is_text
        )
        return cls(name, lambda known, workspace: nullcontext(rows))
