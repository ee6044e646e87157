"""What the batch loop needs from any source: rows since a checkpoint, and the next checkpoint."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import pyarrow as pa

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, RetryableError
from lakewright.format.instants import Instant
from lakewright.ingest.quarantine.rejects import Rejected, Rejects
from lakewright.ingest.typing.samples import InferredSchema as InferredSchema
from lakewright.ingest.typing.samples import SchemaOutgrownError
from lakewright.table import Table
from lakewright.write.dispatch import Dispatcher
from lakewright.write.splits import Stager
from lakewright.write.stage import Chunk

OutgrownError = SchemaOutgrownError
ReadSideFile = Callable[[str], bytes]


class SourceChangedError(RetryableError):
    """The input moved under a batch that was being read. Ask the source for its next batch again."""


@dataclass(frozen=True, slots=True)
class Batch:
    """One commit's worth of input. Nothing is decoded until `rows` is called with the table's schema.

    `rows` raises OutgrownError where it first meets what that schema cannot hold, and a wider one can. It is then
    called again. It may give no rows at all, and the checkpoint still moves.
    """

    rows: Callable[[pa.Schema, Rejects], Generator[pa.RecordBatch, None, None]]
    move: Callable[[], CheckpointMove] | None  # called once the rows have ended; a replay has none
    files: tuple[str, ...] = ()  # or a database's chunks
    # Instead of an upsert, whose `checkpoint` and `arrived_after` it is given. The list fills when the reader ends.
    write: Callable[[Table, pa.RecordBatchReader, list[CheckpointMove], str | None], Instant] | None = None
    extra: tuple[pa.Field, ...] = ()  # what the rows hold for `write`, after the table's columns
    is_load: bool = False  # its rows are older than any change
    # In place of `rows`, if a cluster's workers can read the batch's `nbytes` themselves.
    shares: Callable[[pa.Schema, Rejects, Stager, Dispatcher], Iterator[list[Chunk]]] | None = None
    nbytes: int = 0


class Source(Protocol):
    """Making one does no I/O. One thread uses it at a time, and may pass any checkpoint to any call."""

    @property
    def name(self) -> str: ...

    @property
    def config(self) -> SourceConfig: ...

    def refresh(self) -> None:
        """Begin a round, which offers the input that there is now and then ends. Cheap while nothing is new."""

    def next_batch(self, checkpoint: str | None, read_side_file: ReadSideFile) -> Batch | None:
        """What follows `checkpoint`, in arrival order and bounded in size; None if nothing does.

        The batch's move starts at `checkpoint`. A batch that is not committed is offered again.
        """

    def survey(self) -> InferredSchema:
        """Look at the first input, as much of it as a batch may hold."""

    def committed(self, checkpoint: str) -> None:
        """Tell outside monitors. The commit stands whatever happens here, so this never raises."""

    def lag(self, checkpoint: str | None, read_side_file: ReadSideFile) -> int | None:
        """How many messages, files or chunks follow `checkpoint`, if that can be told."""

    def describe(self, checkpoint: str | None, read_side_file: ReadSideFile) -> dict[str, object]:
        """The checkpoint for people, in values that JSON can hold."""

    def moved(self, checkpoint: str | None, read_side_file: ReadSideFile, to: str) -> CheckpointMove:
        """A move to `earliest`, `latest`, or a place in the source's own terms."""

    def replay(self, rejected: Sequence[Rejected]) -> Batch:
        """Rows that it once set aside, to be decoded under today's settings."""

    def close(self) -> None:
        """Let go of connections and caches. A later call may open them again."""


@runtime_checkable
class ChunkedSource(Source, Protocol):
    """Input in parts that can be loaded apart: files, or ranges of a database's keys."""

    only: frozenset[str] | None  # the chunks to offer; by default all

    def chunks(self, checkpoint: str | None, read_side_file: ReadSideFile) -> list[str]:
        """Their ids, taken or not, which stay the same from run to run."""


def moved_past(chunks: Sequence[str], to: str) -> int:
    """How many chunks lie before `earliest`, `latest`, `CHUNK` or `after:CHUNK`."""
    if to in ("earliest", "latest"):
        return 0 if to == "earliest" else len(chunks)
    if (name := to.removeprefix("after:")) not in chunks:
        example = f" Its first is {chunks[0]!r}." if chunks else ""
        raise ConfigError(f"it has no {name!r}. Move it to earliest, latest, NAME or after:NAME.{example}")
    return chunks.index(name) + (name != to)
