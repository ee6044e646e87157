"""What the batch loop needs from any source: rows since a checkpoint, and the next checkpoint."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.errors import DataError, InputError, RetryableError
from lakewright.ingest.inference import filled


class SourceChangedError(RetryableError):
    """The input moved under a batch that was being read. Ask the source for its next batch again."""


class DoubtError(DataError):
    """A column's values have more than one reading, and the project file must say which."""


class OutgrownError(Exception):
    """The rows need more columns, or wider ones. Read the batch again from its start, with `schema`."""

    def __init__(self, schema: pa.Schema) -> None:
        super().__init__(schema)
        self.schema = schema


@dataclass(frozen=True, slots=True)
class Batch:
    """One commit's worth of input. Nothing is decoded until `rows` is called with the table's schema.

    `rows` raises OutgrownError where it first meets what that schema cannot hold, and a wider one can.
    """

    move: CheckpointMove
    files: tuple[str, ...]
    rows: Callable[[pa.Schema], Generator[pa.RecordBatch, None, None]]


@dataclass(frozen=True, slots=True)
class Survey:
    """The columns that a source brings. One that holds no value yet has the null type."""

    schema: pa.Schema
    has_rows: bool
    guessed: bool  # the types were inferred from text
    doubts: dict[str, str]  # by column: why it may not be the text that it was taken for
    errors: tuple[InputError, ...]  # of the inputs that could not be read, and were left out
    texts: dict[str, pa.DataType]  # by column: its type, were `NA` and its like taken for text

    def or_text(self, name: str, kind: pa.DataType) -> pa.DataType:
        """A place that has held only `NA` cannot wait for a value: that may be one, and would be lost."""
        return filled(kind, self.texts.get(name, pa.null()))

    def refuse_doubt(self, name: str, kind: pa.DataType) -> None:
        if kind == pa.string() and name in self.doubts:
            raise DoubtError(f"{self.doubts[name]}. To keep it as text, declare it as a string under `columns`.")


class Source(Protocol):
    """Lives for one run, and offers the input that there was when the run began."""

    @property
    def name(self) -> str: ...

    def next_batch(self, checkpoint: str | None, read_side_file: Callable[[str], bytes]) -> Batch | None:
        """What follows `checkpoint`, in arrival order and bounded in size; None if nothing does.

        The batch's move starts at `checkpoint`. A batch that is not committed is offered again.
        """

    def survey(self) -> Survey:
        """Look at the first input, as many bytes of it as a batch may hold."""
