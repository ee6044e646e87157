"""A Kafka source's checkpoint has the offset to read next in each partition."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from lakewright.errors import ConfigError
from lakewright.sources.codecs.debezium.positions import LogState


@dataclass(frozen=True, slots=True)
class TopicCheckpoint:
    """The offsets name every partition. `topic_id` tells a topic from a later one of the same name."""

    topic: str
    topic_id: str
    offsets: Mapping[int, int]
    log: LogState

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            stored = json.loads(text)
            offsets = {int(partition): at for partition, at in stored["offsets"].items()}
            log = LogState.load(stored["positions"], stored["truncated"], stored.get("log"))
            return cls(stored["topic"], stored["topic_id"], offsets, log)
        except (ValueError, KeyError, TypeError):
            raise ConfigError("its checkpoint is that of another kind of source. Give this one a new name.") from None

    def __str__(self) -> str:
        (positions, truncated, log), offsets = self.log.dump(), dict(sorted(self.offsets.items()))
        stored = {"topic": self.topic, "topic_id": self.topic_id, "offsets": offsets, "positions": positions}
        return json.dumps(stored | {"truncated": truncated} | ({"log": log} if log else {}), separators=(",", ":"))
