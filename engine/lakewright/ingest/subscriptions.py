"""A table subscribes to its sources: it knows which they are and where it stands in each."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, DataError
from lakewright.format.interop_state import STREAMER, TopicOffsets
from lakewright.ingest.renamed_sources import FormerName, former_name, neighbours
from lakewright.merge.registry import record_merger
from lakewright.schema.names import fold
from lakewright.sources.codecs.debezium.positions import LogState
from lakewright.sources.kafka.checkpoint import TopicCheckpoint
from lakewright.sources.registry import open_source
from lakewright.sources.rows import ColumnRoles
from lakewright.sources.source import Checkpoint, Neighbour, ReadSideFile, Source, Subscription, no_side_file
from lakewright.table import Table

_ADOPTED_SOURCE = "stream"  # as `adopt` names it


def source_configs(table: TableConfig) -> dict[str, SourceConfig]:
    """Return the table's sources by name, the initial load first."""
    return {source.name: source for source in (table.initial_load, *table.sources.values()) if source}


@contextmanager
def all_sources(table: TableConfig, opened: Source | None = None) -> Iterator[list[Source]]:
    """Open the table's sources. One that is `opened` already is used as it is, and stays open."""
    with ExitStack() as stack:
        yield [
            opened if opened and opened.name == name else stack.enter_context(closing(open_source(config)))
            for name, config in source_configs(table).items()
        ]


@contextmanager
def error_context(table: TableConfig, source: str) -> Iterator[None]:
    """Name the table and the source in an error of input."""
    try:
        yield
    except (ConfigError, DataError) as error:
        where = f"Table {table.name!r}, {'initial load' if source == INITIAL_LOAD else f'source {source!r}'}: "
        first, *rest = error.args  # each is a line of the message
        raise (error.prefixed(where) if isinstance(error, DataError) else type(error)(where + first, *rest)) from error


def subscribe(table: TableConfig, checkpoint: str | None = None, read: ReadSideFile = no_side_file) -> Subscription:
    """Return all that a source may know of the table."""
    contract = table.contract
    identity = (*contract.key, *(contract.partition_columns if contract.key_scope == "partition" else ()))
    roles = ColumnRoles(contract.key, identity, contract.ordering, bool(contract.conventions.delete_when))
    roles = replace(roles, dropped=frozenset(map(fold, table.fates.dropped)))
    topics = frozenset(each.kafka.topic for each in table.sources.values() if each.kafka and each.is_change_stream)
    counts_repeats = record_merger(contract).counts_repeats
    return Subscription(
        table.name, checkpoint, read, roles, table.location, topics=topics, counts_repeats=counts_repeats
    )


def current_subscription(config: TableConfig, source: SourceConfig, table: Table | None) -> Subscription:
    """Return the subscription at the checkpoint that the table holds now."""
    stored = StoredCheckpoint.read(table, config, source)
    if table is None:
        return subscribe(config, stored.text)
    history = partial(table.checkpoint_history, archived=True)
    return replace(subscribe(config, stored.text, table.read_side_file), neighbours=stored.neighbours, history=history)


class StoredCheckpoint(NamedTuple):
    """A table stores a source's checkpoint, and Hudi Streamer's if that has read the same topic into it.

    Each of our batches moves both, so either program goes on where the other stopped. If they differ, Hudi Streamer
    has run since, and its offsets count.
    """

    source: str
    ours: str | None = None
    streamers: str | None = None
    former: FormerName | None = None
    neighbours: tuple[Neighbour, ...] = ()

    @classmethod
    def read(cls, table: Table | None, config: TableConfig, source: SourceConfig) -> Self:
        return cls.among(table.checkpoints(streamer=source.kafka is not None) if table else {}, config, source)

    @classmethod
    def among(cls, checkpoints: Mapping[str, str], config: TableConfig, source: SourceConfig) -> Self:
        theirs = TopicOffsets.parse(checkpoints.get(STREAMER, ""))
        names = [n for n, each in config.sources.items() if theirs and each.kafka and each.kafka.topic == theirs.topic]
        # Two sources that shared it would each skip what the other has read.
        is_shared = source.name in names and (len(names) == 1 or source.name == _ADOPTED_SOURCE)
        others = former_name(checkpoints, config, source), neighbours(checkpoints, config, source)
        return cls(source.name, checkpoints.get(source.name), checkpoints[STREAMER] if is_shared else None, *others)

    @property
    def text(self) -> str | None:
        latest = self.former.checkpoint if self.former else self.ours
        if not (theirs := TopicOffsets.parse(self.streamers or "")):
            return latest
        ours = TopicCheckpoint.parse(latest) if latest else None
        if ours is None or ours.topic != theirs.topic:
            ours = TopicCheckpoint(theirs.topic, "", {}, LogState())
        return str(replace(ours, offsets=theirs.offsets))

    def moves_to(self, checkpoint: Checkpoint) -> list[CheckpointMove]:
        moves = [CheckpointMove(self.source, self.ours, checkpoint.text, checkpoint.side_files)]
        moves += self.former.moves(self.source) if self.former else []
        if self.streamers is not None:
            end = TopicCheckpoint.parse(checkpoint.text)
            moves.append(CheckpointMove(STREAMER, self.streamers, str(TopicOffsets(end.topic, end.offsets))))
        return moves
