"""The Kafka source reads one topic. Its offsets commit with the rows, and a consumer group only gets a copy."""

import math
import re
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property, partial

import pyarrow as pa

from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, DataError, RetryableError
from lakewright.sources.codecs.debezium.positions import LogState
from lakewright.sources.codecs.registry import message_decoder
from lakewright.sources.kafka.checkpoint import TopicCheckpoint
from lakewright.sources.kafka.cluster import Cluster, NoTopicError, TopicState, connection_key
from lakewright.sources.kafka.framing import GlueDecoder
from lakewright.sources.kafka.memory import BatchMemory, MessageCache, SharedTopic
from lakewright.sources.kafka.reading import BatchFetcher, Limits, OutOfRangeError
from lakewright.sources.messages import MessageSplit, assign_positions, replayed_run
from lakewright.sources.read_ahead import ReadAhead
from lakewright.sources.rows import Rejected
from lakewright.sources.source import ChangeBatch, Checkpoint, Source, SourceContext, Subscription
from lakewright.text import get_logger

_log = get_logger(__name__)

_ROWS, _SIZE, _TIME = 500_000, 128 * 2**20, timedelta(seconds=10)
# A row's number in its commit must leave room for its origin.
_MOST_ROWS = 50_000_000
# A stream asks for its lag after each small commit, when the round's ends are still as good as new ones.
_RECENT_ENDS_MILLIS = 1000
_OFFSETS = re.compile(r"\d{1,9}:\d{1,18}(,\d{1,9}:\d{1,18})*")


class KafkaSource(Source):
    """The sources of one context that name the same topic share their reads of it."""

    def __init__(self, config: SourceConfig, context: SourceContext) -> None:
        assert config.kafka
        super().__init__(config, context)
        self._settings, self._topic = config.kafka, config.kafka.topic
        self._decoder_for = cache(lambda roles: GlueDecoder.around(message_decoder(config, roles), config))
        self._awaits_topic = False
        self._round: TopicState | None = None
        # A new table's columns are inferred from the batch that it then takes, so that batch is not read twice.
        self._first_batch: weakref.ref[ChangeBatch] | None = None
        self._ahead: ReadAhead | None = None
        messages = context.caches.of(MessageCache)
        self._shared = messages.topics.setdefault((connection_key(config.kafka), self._topic), SharedTopic(messages))
        self._shared.track(self, {})

    def next_batch(self, subscription: Subscription) -> ChangeBatch | None:
        if subscription.checkpoint is None and self._first_batch and (batch := self._first_batch()):
            return batch
        try:
            batch = self._read_batch(subscription)
        finally:
            self.expect(None)
        self._first_batch = weakref.ref(batch) if batch and subscription.checkpoint is None else None
        return batch

    def expect(self, subscription: Subscription | None) -> None:
        if self._ahead:
            self._ahead.close()
            self._ahead = None
        if not (subscription and (topic := self._round)):
            return
        is_size_set = bool(self.config.max_batch_size or self.config.max_batch_rows)
        if pa.cpu_count() == 1 or not self.context.caches.of(BatchMemory).has_room_ahead(is_size_set):
            return
        if (stored := _stored(subscription)) and stored.offsets != topic.ends:
            read = partial(self._fetch, subscription, topic, stored.offsets)
            self._ahead = ReadAhead((subscription, topic, stored.offsets), read)

    def replay(self, subscription: Subscription, rejected: Sequence[Rejected]) -> ChangeBatch:
        run = replayed_run(self._decoder_for(subscription.roles), rejected)
        return MessageSplit(f"topic {self._topic}", self.config, [run]).batch(self._topic)

    def acknowledge(self, subscription: Subscription) -> None:
        if stored := _stored(subscription):
            self._shared.track(self, stored.offsets)
            group = self._settings.group or f"lakewright.{subscription.reader}.{self.name}"
            self._cluster.mirror(group, self._topic, stored.offsets)

    def lag(self, subscription: Subscription) -> int:
        topic = self._round
        if not (topic and 0 <= time.time() * 1000 - topic.at < _RECENT_ENDS_MILLIS):
            topic = self._cluster.topic(self._topic)
        return self._lag_behind(topic, subscription)

    def backlog(self) -> Callable[[Subscription], int]:
        return partial(self._lag_behind, self._cluster.topic(self._topic))

    def describe(self, subscription: Subscription) -> dict[str, object]:
        if not (stored := _stored(subscription)):
            return {"topic": self._topic, "offsets": {}}
        return {"topic": stored.topic, "offsets": {str(partition): at for partition, at in stored.offsets.items()}}

    def seek(self, subscription: Subscription, to: str) -> Checkpoint:
        topic, stored = self._cluster.topic(self._topic), _stored(subscription)
        same = stored if stored and _is_of(stored, topic) else None
        offsets = self._offsets_at(topic, same, to)
        log = stored.log if stored else LogState()
        if same:
            log = log.rewound({partition for partition, at in offsets.items() if at < same.offsets.get(partition, 0)})
        return Checkpoint(str(TopicCheckpoint(topic.name, topic.id, offsets, log)))

    def refresh(self) -> None:
        self.expect(None)
        self._round = self._first_batch = None

    def close(self) -> None:
        self.refresh()
        self._shared.track(self, None)
        if joined := vars(self).pop("_cluster", None):
            joined.leave()

    @cached_property
    def _cluster(self) -> Cluster:
        return Cluster.join(self._settings)

    def _lag_behind(self, topic: TopicState, subscription: Subscription) -> int:
        offsets = stored.offsets if (stored := _stored(subscription)) else self._cluster.starts(topic)
        return sum(max(0, end - offsets.get(partition, 0)) for partition, end in topic.ends.items())

    def _read_batch(self, subscription: Subscription) -> ChangeBatch | None:
        try:
            topic, offsets = self._resume(subscription)
        except NoTopicError as error:
            # An empty table has no topic yet. `lag` still raises, so that a mistyped name fails the table's checks.
            if subscription.checkpoint or not self.config.is_change_stream:
                raise
            if not self._awaits_topic:
                _log.warning("Table %r, source %r is waiting: %s", subscription.reader, self.name, error)
            self._awaits_topic = True
            return None
        self._shared.track(self, offsets)
        if offsets == topic.ends:
            return None
        if self._ahead and (batch := self._ahead.batch_from((subscription, topic, offsets))):
            return batch
        self.expect(None)
        try:
            return self._fetch(subscription, topic, offsets)
        except OutOfRangeError:
            self.refresh()
            self._resume(subscription)  # names the gap, unless it lies beyond the checkpoint
            raise RetryableError(f"Messages of {topic.name} expired while they were read. Run this again.") from None

    def _fetch(
        self,
        subscription: Subscription,
        topic: TopicState,
        offsets: Mapping[int, int],
        cancelled: threading.Event | None = None,
    ) -> ChangeBatch | None:
        decoder = self._decoder_for(subscription.roles)
        fetcher = BatchFetcher(self, self._cluster, topic, offsets, decoder, self._shared, cancelled)
        with self._shared.reading:
            reservation = self.context.caches.of(BatchMemory).reserve()
            runs, reached = fetcher.fetch(self._limits(reservation.fraction))
        if reached == offsets:
            return None
        values = [run.messages.values for run in runs]
        reservation.fraction = max(sum(map(len, values)) / _ROWS, sum(some.nbytes for some in values) / _SIZE)
        stored = _stored(subscription)
        runs, log, truncate_below = assign_positions(stored.log if stored else LogState(), runs, self.config)
        checkpoint = Checkpoint(str(TopicCheckpoint(topic.name, topic.id, reached, log)))
        batch = MessageSplit(f"topic {topic.name}", self.config, runs, reservation).batch(topic.name)
        return replace(batch, checkpoint=checkpoint, truncate_below=truncate_below)

    def _limits(self, fraction: float) -> Limits:
        rows = min(self.config.max_batch_rows or math.ceil(_ROWS * fraction), _MOST_ROWS)
        size = self.config.max_batch_size or math.ceil(_SIZE * fraction)
        return Limits(rows, size, (self.config.max_batch_time or _TIME).total_seconds())

    def _resume(self, subscription: Subscription) -> tuple[TopicState, dict[int, int]]:
        """Return this round's ends and the offsets to read from. Stop if any message between them is gone."""
        topic, stored = self._round, _stored(subscription)
        # Another process may have read further than this round goes.
        if topic is None or (stored and any(at > topic.ends.get(p, -1) for p, at in stored.offsets.items())):
            topic = self._round = self._cluster.topic(self._topic)
        if stored is None:
            return topic, self._cluster.starts(topic)
        offsets = {partition: stored.offsets.get(partition, 0) for partition in topic.ends}
        if gap := self._gap(topic, stored, offsets):
            to = "available" if stored.topic == topic.name else "earliest"
            raise DataError(
                f"{gap}. The table may lack changes, so the source has stopped. To go on without them, run "
                f"`lakewright checkpoint {subscription.reader} --source {self.name} --to {to}`."
            )
        return topic, offsets

    def _gap(self, topic: TopicState, stored: TopicCheckpoint, offsets: dict[int, int]) -> str | None:
        """Say why the topic does not go on from the checkpoint, if it does not."""
        if stored.topic != topic.name:
            return f"its checkpoint is in the topic {stored.topic}, not in {topic.name}"
        for partition, at in stored.offsets.items():
            if at > (end := topic.ends.get(partition, 0)):
                fault = f"partition {partition} of {topic.name} was read up to offset {at}, but now ends at {end}"
                return f"{fault}: the topic was recreated, or has lost messages"
        if not _is_of(stored, topic):
            return f"the topic {topic.name} was deleted and made again since it was last read"
        starts = self._cluster.starts(topic) if offsets != topic.ends else offsets
        if not (expired := [partition for partition, at in offsets.items() if at < starts[partition]]):
            return None
        ranges = ", and ".join(f"{offsets[p]} to {starts[p] - 1} of partition {p}" for p in expired)
        left = starts[expired[0]]
        return f"offsets {ranges} of {topic.name} expired before they were read; the first that is left is {left}"

    def _offsets_at(self, topic: TopicState, stored: TopicCheckpoint | None, to: str) -> dict[int, int]:
        starts = self._cluster.starts(topic)
        offsets = {partition: stored.offsets.get(partition, 0) if stored else at for partition, at in starts.items()}
        if to in ("earliest", "latest"):
            return dict(starts if to == "earliest" else topic.ends)
        if to == "available":
            return {p: at if starts[p] <= at <= topic.ends[p] else starts[p] for p, at in offsets.items()}
        if not _OFFSETS.fullmatch(to := to.strip()):
            return self._cluster.offsets_at(topic, _epoch_millis(to))
        given = {int(partition): int(at) for partition, at in (pair.split(":") for pair in to.split(","))}
        for partition, at in given.items():
            if partition not in starts or not starts[partition] <= at <= topic.ends[partition]:
                ranges = ", ".join(f"{p}: {starts[p]} to {topic.ends[p]}" for p in starts)
                raise ConfigError(f"{topic.name} has no offset {at} in partition {partition}. It has {ranges}.")
        return offsets | given


def _stored(subscription: Subscription) -> TopicCheckpoint | None:
    return TopicCheckpoint.parse(subscription.checkpoint) if subscription.checkpoint else None


def _is_of(stored: TopicCheckpoint, topic: TopicState) -> bool:
    """Say whether the checkpoint is in this very topic. Old brokers give topics no id."""
    return stored.topic == topic.name and (stored.topic_id == topic.id or not (stored.topic_id and topic.id))


def _epoch_millis(text: str) -> int:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError(
            f"{text!r:.80} is no place in a topic. Give earliest, latest, available, offsets by partition such as "
            "0:80,1:12, or a time such as 2026-03-01T10:00:00Z."
        ) from None
    return max(0, int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000))
