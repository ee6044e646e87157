"""Shares a topic's checkpoint with Hudi Streamer, so that either goes on where the other stopped.

Each of our batches moves both checkpoints. If they differ, Hudi Streamer has run since, and its own counts.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.format.outside import STREAMER, TopicOffsets
from lakewright.sources.codecs.debezium.positions import LogState
from lakewright.sources.kafka.checkpoint import Checkpoint
from lakewright.table import Table

_ADOPTED = "stream"  # as `adopt` names the source


@dataclass(frozen=True, slots=True)
class Standing:
    """Where any source stands. `streamers` is None unless Hudi Streamer has read the same topic into the table."""

    own: str | None = None
    streamers: str | None = None

    @classmethod
    def of(cls, table: Table | None, config: TableConfig, source: SourceConfig) -> Self:
        return cls.among(table.checkpoints(streamer=source.kafka is not None) if table else {}, config, source)

    @classmethod
    def among(cls, checkpoints: Mapping[str, str], config: TableConfig, source: SourceConfig) -> Self:
        theirs = TopicOffsets.parse(checkpoints.get(STREAMER, ""))
        names = [n for n, each in config.sources.items() if theirs and each.kafka and each.kafka.topic == theirs.topic]
        # Two that shared it would each skip what the other has read.
        is_shared = source.name in names and (len(names) == 1 or source.name == _ADOPTED)
        return cls(checkpoints.get(source.name), checkpoints[STREAMER] if is_shared else None)

    @property
    def checkpoint(self) -> str | None:
        if not (theirs := TopicOffsets.parse(self.streamers or "")):
            return self.own
        ours = Checkpoint.parse(self.own) if self.own else None
        if ours is None or ours.topic != theirs.topic:
            ours = Checkpoint(theirs.topic, "", {}, LogState({}))
        return str(replace(ours, offsets=theirs.offsets))

    def moves(self, move: CheckpointMove) -> list[CheckpointMove]:
        """`move` starts at `checkpoint`."""
        if self.streamers is None:
            return [move]
        end = Checkpoint.parse(move.end)
        theirs = CheckpointMove(STREAMER, self.streamers, str(TopicOffsets(end.topic, end.offsets)))
        return [replace(move, start=self.own), theirs]
