"""One topic as a Source. Its offsets commit with the rows; a consumer group only ever gets a copy."""

import math
import re
import weakref
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cached_property

import numpy as np

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, DataError, InputError, RetryableError
from lakewright.ingest.message_batch import Format, MessageBatch, Taken, format_of
from lakewright.ingest.quarantine.rejects import Rejected
from lakewright.sources.codecs.debezium.positions import LogState
from lakewright.sources.kafka.allowance import Share, take_share
from lakewright.sources.kafka.checkpoint import Checkpoint
from lakewright.sources.kafka.cluster import Cluster, TopicState
from lakewright.sources.kafka.reading import Limits, OutOfRangeError, Reading
from lakewright.sources.source import Batch, InferredSchema, ReadSideFile

_ROWS, _SIZE, _TIME = 500_000, 128 * 2**20, timedelta(seconds=10)
# A row's number in its commit must leave room for its origin.
_MOST_ROWS = 50_000_000
_BAD_BATCHES_SURVEYED = 20
_OFFSETS = re.compile(r"\d{1,9}:\d{1,18}(,\d{1,9}:\d{1,18})*")


class KafkaSource:
    def __init__(self, table: TableConfig, config: SourceConfig) -> None:
        assert config.kafka
        self.name = config.name
        self.config = config
        self._table, self._settings = table, config.kafka
        self._joined: Cluster | None = None
        self._round: TopicState | None = None
        # A new table is made from it, and then takes it. If that fails or must wait, it is not kept.
        self._first: tuple[weakref.ref[MessageBatch], Checkpoint] | None = None

    def refresh(self) -> None:
        self._round = self._first = None

    def next_batch(self, checkpoint: str | None, read_side_file: ReadSideFile) -> Batch | None:
        if not (found := self._after(checkpoint)):
            return None
        return found[0].batch(CheckpointMove(self.name, checkpoint, str(found[1])))

    def survey(self) -> InferredSchema:
        survey, checkpoint, bad = self._messages([]).survey(), None, 0
        try:
            while not survey.has_rows and bad < _BAD_BATCHES_SURVEYED and (found := self._after(checkpoint)):
                later, checkpoint = found[0].survey(), str(found[1])
                survey, bad = later if later.has_rows or later.errors else survey, bad + bool(later.errors)
        except InputError as error:
            return replace(survey, errors=(error,))
        return survey

    def committed(self, checkpoint: str) -> None:
        group = self._settings.group or f"lakewright.{self._table.name}.{self.name}"
        self._cluster.mirror(group, self._settings.topic, Checkpoint.parse(checkpoint).offsets)

    def lag(self, checkpoint: str | None, read_side_file: ReadSideFile) -> int:
        topic = self._cluster.topic(self._settings.topic)
        offsets = Checkpoint.parse(checkpoint).offsets if checkpoint else self._cluster.starts(topic)
        return sum(max(0, end - offsets.get(partition, 0)) for partition, end in topic.ends.items())

    def describe(self, checkpoint: str | None, read_side_file: ReadSideFile) -> dict[str, object]:
        if checkpoint is None:
            return {"topic": self._settings.topic, "offsets": {}}
        stored = Checkpoint.parse(checkpoint)
        return {"topic": stored.topic, "offsets": {str(partition): at for partition, at in stored.offsets.items()}}

    def moved(self, checkpoint: str | None, read_side_file: ReadSideFile, to: str) -> CheckpointMove:
        topic = self._cluster.topic(self._settings.topic)
        starts, stored = self._cluster.starts(topic), Checkpoint.parse(checkpoint) if checkpoint else None
        same = stored if stored and _is_of(stored, topic) else None
        offsets = {partition: same.offsets.get(partition, 0) if same else at for partition, at in starts.items()}
        if to in ("earliest", "latest"):
            offsets = dict(starts if to == "earliest" else topic.ends)
        elif to == "available":
            offsets = {p: at if starts[p] <= at <= topic.ends[p] else starts[p] for p, at in offsets.items()}
        elif _OFFSETS.fullmatch(to := to.strip()):
            given = {int(partition): int(at) for partition, at in (pair.split(":") for pair in to.split(","))}
            for partition, at in given.items():
                if partition not in starts or not starts[partition] <= at <= topic.ends[partition]:
                    ranges = ", ".join(f"{p}: {starts[p]} to {topic.ends[p]}" for p in starts)
                    raise ConfigError(f"{topic.name} has no offset {at} in partition {partition}. It has {ranges}.")
            offsets |= given
        else:
            offsets = self._cluster.offsets_at(topic, _millis(to))
        log = stored.log if stored else LogState({})
        if same:  # what is read again includes the first snapshot, if it was in the partition
            rewound = {partition for partition, at in offsets.items() if at < same.offsets.get(partition, 0)}
            log = replace(log, highest={p: position for p, position in log.highest.items() if p not in rewound})
        return CheckpointMove(self.name, checkpoint, str(Checkpoint(topic.name, topic.id, offsets, log)))

    def replay(self, rejected: Sequence[Rejected]) -> Batch:
        return MessageBatch.replaying(self._table, self.config, self._settings.topic, self._format, rejected).batch(
            None
        )

    def close(self) -> None:
        self.refresh()
        if joined := self._joined:
            self._joined = None
            joined.leave()

    @property
    def _cluster(self) -> Cluster:
        self._joined = self._joined or Cluster.join(self._settings)
        return self._joined

    @cached_property
    def _format(self) -> Format:
        return format_of(self._table, self.config)

    def _after(self, checkpoint: str | None) -> tuple[MessageBatch, Checkpoint] | None:
        if checkpoint is None and self._first and (first := self._first[0]()):
            return first, self._first[1]
        self._first, stored = None, Checkpoint.parse(checkpoint) if checkpoint else None
        topic, offsets = self._begin(stored)
        if offsets == topic.ends:
            return None
        share = take_share()
        try:
            chunks, reached = Reading(self._cluster, topic, offsets, self._format).take(self._limits(share))
        except OutOfRangeError:
            self.refresh()
            self._begin(stored)  # names the gap, unless it lies beyond the checkpoint
            raise RetryableError(f"Messages of {topic.name} expired while they were read. Run this again.") from None
        if reached == offsets:
            return None
        values = [taken.messages.values for taken in chunks]
        share.part = max(sum(map(len, values)) / _ROWS, sum(some.nbytes for some in values) / _SIZE)
        before = stored.log if stored else LogState({})
        log, chunks = self._placed(before, chunks)
        messages = self._messages(chunks, log.truncated if log.truncated > before.truncated else 0, share)
        end = Checkpoint(topic.name, topic.id, reached, log)
        self._first = (weakref.ref(messages), end) if checkpoint is None else None
        return messages, end

    def _limits(self, share: Share) -> Limits:
        config = self.config
        return Limits(
            min(config.max_batch_rows or math.ceil(_ROWS * share.part), _MOST_ROWS),
            config.max_batch_size or math.ceil(_SIZE * share.part),
            (config.max_batch_time or _TIME).total_seconds(),
        )

    def _begin(self, stored: Checkpoint | None) -> tuple[TopicState, dict[int, int]]:
        """This round's ends, and where to read from. Stop if anything between the two is gone."""
        topic = self._round
        # Another process may have read further than this round goes.
        if topic is None or (stored and any(at > topic.ends.get(p, -1) for p, at in stored.offsets.items())):
            topic = self._round = self._cluster.topic(self._settings.topic)
        if stored is None:
            return topic, self._cluster.starts(topic)
        offsets = {partition: stored.offsets.get(partition, 0) for partition in topic.ends}
        if stored.topic != topic.name:
            raise self._stopped(f"its checkpoint is in the topic {stored.topic}, not in {topic.name}", "earliest")
        for partition, at in stored.offsets.items():
            if at > (end := topic.ends.get(partition, 0)):
                raise self._stopped(
                    f"partition {partition} of {topic.name} was read up to offset {at}, but now ends at {end}: "
                    "the topic was recreated, or has lost messages",
                    "available",
                )
        if not _is_of(stored, topic):
            raise self._stopped(
                f"the topic {topic.name} was deleted and made again since it was last read", "available"
            )
        starts = self._cluster.starts(topic) if offsets != topic.ends else offsets
        if gaps := [f"{at} to {starts[p] - 1} of partition {p}" for p, at in offsets.items() if at < starts[p]]:
            first = next(starts[p] for p, at in offsets.items() if at < starts[p])
            raise self._stopped(
                f"offsets {', and '.join(gaps)} of {topic.name} expired before they were read; "
                f"the first that is left is {first}",
                "available",
            )
        return topic, offsets

    def _stopped(self, cause: str, to: str) -> DataError:
        return DataError(
            f"{cause}. The table may lack changes, so the source has stopped. To go on without them, run "
            f"`lakewright checkpoint {self._table.name} --source {self.name} --to {to}`."
        )

    def _placed(self, log: LogState, chunks: Sequence[Taken]) -> tuple[LogState, list[Taken]]:
        placed = []
        for taken in chunks:
            ops, positions = taken.chunk.ops, taken.chunk.positions
            if ops is not None and positions is not None:
                ops = np.where(taken.chosen & ((ops != b"t") | (self._settings.truncates == "apply")), ops, b"")
                if (ops == b"t").any() and len(self._table.sources) > 1:
                    raise ConfigError(
                        f"{self._settings.topic} holds a truncate, which would also remove the rows of the table's "
                        "other sources. Delete its rows yourself, and set `truncates: ignore` under its `kafka`."
                    )
                log, positions = log.after(ops, positions, taken.messages.partitions)
            placed.append(replace(taken, positions=positions))
        return log, placed

    def _messages(self, chunks: Sequence[Taken], truncate_below: int = 0, share: Share | None = None) -> MessageBatch:
        return MessageBatch(self._table, self.config, self._settings.topic, chunks, truncate_below, share)


def _is_of(stored: Checkpoint, topic: TopicState) -> bool:
    """Old brokers give topics no id."""
    return stored.topic == topic.name and (stored.topic_id == topic.id or not (stored.topic_id and topic.id))


def _millis(text: str) -> int:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError(
            f"{text!r:.80} is no place in a topic. Give earliest, latest, available, offsets by partition such as "
            "0:80,1:12, or a time such as 2026-03-01T10:00:00Z."
        ) from None
    return max(0, int(time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1000))
