"""Our commits record some of other engines' work on the same table, and repeat their checkpoints."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

_KEY = "lakewright.outside"

# Hudi Streamer's checkpoint moves as that of a source with this name, which no real source can have.
STREAMER = "hudi:streamer"
# Hudi Streamer's checkpoint, under its newer name and its older one.
STREAMER_CHECKPOINT = ("streamer.checkpoint.key.v2", "deltastreamer.checkpoint.key")
# Hudi Streamer reads these together, from the newest active commit that has a checkpoint or a reset.
STREAMER_KEYS = (
    *STREAMER_CHECKPOINT,
    "deltastreamer.checkpoint.reset_key",
    "deltastreamer.checkpoint.ignore_key",
    "streamer.checkpoint.reset.key.v2",
)
# Spark's structured streaming: JSON, with the last batch of each query.
SINK_KEY = "_hudi_streaming_sink_checkpoint"


def checkpoints_in(extra: Mapping[str, str]) -> dict[str, str]:
    """Return other engines' checkpoints among a commit's `extraMetadata`."""
    return {key: extra[key] for key in (*STREAMER_KEYS, SINK_KEY) if extra.get(key)}


class TopicOffsets(NamedTuple):
    """This holds Hudi Streamer's checkpoint in Kafka, `orders,0:80,1:12`: each partition's next offset."""

    topic: str
    offsets: Mapping[int, int]

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Return None for another source's checkpoint."""
        if not re.fullmatch(r"[\w.-]+(,\d{1,9}:\d{1,18})+", text, re.ASCII):
            return None
        topic, *pairs = text.split(",")
        return cls(topic, {int(partition): int(at) for partition, at in (pair.split(":") for pair in pairs)})

    def __str__(self) -> str:
        return ",".join([self.topic, *(f"{partition}:{at}" for partition, at in sorted(self.offsets.items()))])


@dataclass(frozen=True, slots=True)
class InteropState:
    """The tombstones cover every commit before our write `covered_by`, except those that were `pending` then."""

    covered_by: str = ""
    pending: tuple[str, ...] = ()
    last_commit: str = ""  # of another engine
    # Its checkpoints, repeated where it will look. None if a write of its, which sorts before ours, may move them.
    checkpoints: Mapping[str, str] | None = field(default_factory=dict)
    previous_write: str = ""  # the one of ours whose checkpoints `covered_by` carried on

    @classmethod
    def of(cls, extra: Mapping[str, str]) -> Self:
        recorded = json.loads(extra[_KEY])
        pending, last_commit = tuple(recorded.get("pending", ())), recorded.get("last_commit", "")
        checkpoints = None if recorded.get("undecided") else checkpoints_in(extra)
        return cls(recorded.get("followed", ""), pending, last_commit, checkpoints, recorded.get("previous", ""))

    def to_extra(self) -> dict[str, str]:
        recorded = {"followed": self.covered_by, "pending": self.pending, "last_commit": self.last_commit}
        recorded["previous"] = self.previous_write
        given = {name: value for name, value in {**recorded, "undecided": self.checkpoints is None}.items() if value}
        return {_KEY: json.dumps(given), **(self.checkpoints or {})}
