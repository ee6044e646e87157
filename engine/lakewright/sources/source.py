"""Every source gives batches of changes since a checkpoint, each with the checkpoint that follows it.

A transport gives bytes, a codec turns them into rows, and a source cuts those into batches. A source holds no table.
What it must know of its reader comes with each call, as a `Subscription`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa

from lakewright.clock import Clock
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, TableNotFoundError
from lakewright.sources.rows import ColumnRoles, Known, Part, Rejected
from lakewright.storage.caches import Caches

ReadSideFile = Callable[[str], bytes]


def no_side_file(name: str) -> bytes:
    raise TableNotFoundError(f"A table that does not exist has no side file {name!r}.")


class Neighbour(NamedTuple):
    """This is where the reader stands in another source of the same kind. It has no `config` once it is gone."""

    checkpoint: str
    config: SourceConfig | None


@dataclass(frozen=True, slots=True)
class Subscription:
    """A subscription says who reads a source, and where that reader stands."""

    reader: str
    checkpoint: str | None = None
    read_side_file: ReadSideFile = no_side_file
    roles: ColumnRoles = field(default_factory=ColumnRoles)
    location: str = ""  # where the reader stores its rows, which must never become its input
    chunks: frozenset[str] | None = None  # the only chunks that it wants
    counts_repeats: bool = False  # a row that it is given twice may count twice
    neighbours: tuple[Neighbour, ...] = field(default=(), compare=False)
    # The checkpoints that each of its commits changed, oldest first. This is slow.
    history: Callable[[], Mapping[str, Mapping[str, str]]] = field(default=dict, compare=False)
    topics: frozenset[str] = frozenset()  # those from which it follows a database's log


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """Every later commit copies a checkpoint's `text`, so anything large goes in a side file that it names."""

    text: str
    side_files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class SplitContents:
    """This has the rows of a split, and what its codec could not make rows of."""

    parts: Sequence[Part]
    unreadable: Sequence[Rejected] = ()
    ambiguities: Mapping[str, str] = field(default_factory=dict)  # why a column's type must be declared, by column
    absent: Set[str] = frozenset()  # the columns that some change has no value for, as they did not change


class Split(ABC):
    """A split is a piece of a batch that can be read alone, and more than once."""

    # A split that has a size must pickle, because a cluster's worker may read it.
    nbytes = 0

    @abstractmethod
    def read(self, known: Known) -> SplitContents:
        """Return the rows. `known` has the types that the reader expects, for values that do not tell their own."""

    def is_in_reach(self) -> bool:
        """Say whether this process sees the input that the source saw."""
        return True

    def finish(self) -> Mapping[str, str]:
        """Raise SourceChangedError if the input changed during the read. Return what reading told of each chunk."""
        return {}


@dataclass(frozen=True)
class PartSplit(Split):
    """This split is one part, which is read in this process."""

    part: Part

    def read(self, known: Known) -> SplitContents:
        return SplitContents([self.part])


@dataclass(frozen=True)
class ChangeBatch:
    """A batch is one commit's worth of changes to one stream. It may hold no rows, and its checkpoint still counts.

    A row's operation, position and absent columns are columns beside its data: see `notes`, and `messages.py`.
    """

    stream: str  # a topic, a database's table, or a source of files
    splits: Sequence[Split]
    checkpoint: Checkpoint | None = None  # None for a batch that is only sampled or replayed
    chunks: tuple[str, ...] = ()  # the files, or ranges of a database's keys, that it comes from
    rewritten: tuple[str, ...] = ()  # the chunks that were taken before, with other content
    superseded: tuple[str, ...] = ()  # the chunks that it reads again, whose quarantined rows are therefore outdated
    arrived_after: str | None = None  # the commit in its reader's history that its rows count as having followed
    is_load: bool = False  # its rows are older than any change
    truncate_below: int = 0  # the position of a truncate that it holds
    notes: tuple[pa.Field, ...] = ()  # the columns that its rows have beside their data, and that are not stored
    column_types: Mapping[str, pa.DataType] = field(default_factory=dict)  # as the origin declares them


@dataclass(frozen=True, slots=True)
class SourceContext:
    """The sources of one run share this. Through `caches`, one read can feed many of them."""

    clock: Clock = field(default_factory=Clock)
    caches: Caches = field(default_factory=Caches)


class Source(ABC):
    """Making a source does no I/O. One thread uses it at a time, and may pass any checkpoint to any call."""

    def __init__(self, config: SourceConfig, context: SourceContext) -> None:
        self.config, self.name, self.context = config, config.name, context

    @abstractmethod
    def next_batch(self, subscription: Subscription) -> ChangeBatch | None:
        """Return what follows the checkpoint, in arrival order and bounded in size, or None if nothing does."""

    @abstractmethod
    def lag(self, subscription: Subscription) -> int | None:
        """Count the messages, files or chunks that follow the checkpoint, if that can be told."""

    @abstractmethod
    def describe(self, subscription: Subscription) -> dict[str, object]:
        """Describe the checkpoint for people, in values that JSON can hold."""

    @abstractmethod
    def seek(self, subscription: Subscription, to: str) -> Checkpoint:
        """Return the checkpoint at `earliest`, `latest`, or a place in the source's own terms."""

    def backlog(self) -> Callable[[Subscription], int | None]:
        """Return a function that counts what a reader has yet to take of the input that there is now.

        A source that cannot tell that from later input counts both.
        """

        def count(subscription: Subscription) -> int | None:
            self.refresh()
            return self.lag(subscription)

        return count

    def sample(self, subscription: Subscription) -> Iterator[ChangeBatch]:
        """Yield batches from the very start, from which a new table's columns are inferred."""
        side_files: dict[str, bytes] = {}
        subscription = replace(subscription, read_side_file=side_files.__getitem__)
        while (batch := self.next_batch(subscription)) and batch.checkpoint:
            yield batch
            side_files |= batch.checkpoint.side_files
            subscription = replace(subscription, checkpoint=batch.checkpoint.text)

    def replay(self, subscription: Subscription, rejected: Sequence[Rejected]) -> ChangeBatch:
        """Return quarantined input as a batch. It has no splits if the quarantine holds the rows' values itself."""
        return ChangeBatch(self.name, [])

    def chunks(self, subscription: Subscription) -> list[str]:
        """List the parts that can be loaded apart, taken or not, by ids that stay the same from run to run."""
        return []

    def with_digests(self, checkpoint: Checkpoint, digests: Mapping[str, str]) -> Checkpoint:
        """Return a batch's checkpoint with what `Split.finish` reported. It may be asked for twice."""
        return checkpoint

    def expect(self, subscription: Subscription | None) -> None:  # noqa: B027
        """Learn what will be asked for next if a commit succeeds, or with None that nothing soon will.

        A source may read ahead, but must give that batch only to a call with this very checkpoint.
        """

    def refresh(self) -> None:  # noqa: B027
        """Begin a round, which offers the input that there is now and then ends."""

    def postpone(self, subscription: Subscription, split: str) -> None:  # noqa: B027
        """Leave a split that keeps changing for the next round."""

    def acknowledge(self, subscription: Subscription) -> None:  # noqa: B027
        """Tell the outside that the checkpoint was committed. The commit stands, so this must never raise."""

    def close(self) -> None:  # noqa: B027
        """Let go of connections and caches. A later call may open them again."""

    @staticmethod
    def chunks_before(chunks: Sequence[str], to: str) -> int:
        """Count the chunks that lie before `earliest`, `latest`, `CHUNK` or `after:CHUNK`."""
        if to in ("earliest", "latest"):
            return 0 if to == "earliest" else len(chunks)
        if (name := to.removeprefix("after:")) not in chunks:
            example = f" Its first is {chunks[0]!r}." if chunks else ""
            raise ConfigError(f"it has no {name!r}. Move it to earliest, latest, NAME or after:NAME.{example}")
        return chunks.index(name) + (name != to)
