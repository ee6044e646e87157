"""This module reads one batch of a topic, while other threads decode what has come so far."""

import gc
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.sources.codecs.debezium.changes import DecodedChanges
from lakewright.sources.codecs.messages import DecodedMessages, MessageDecoder, Messages, PackedValues, grouped
from lakewright.sources.kafka.cluster import Cluster, TopicState, kafka
from lakewright.sources.kafka.framing import contents_of_records
from lakewright.sources.kafka.memory import Segment, SharedTopic
from lakewright.sources.key_changes import Half, find_stops, mark_key_changes, possible_halves, whole_inserts
from lakewright.sources.messages import MessageRun
from lakewright.sources.read_ahead import READING_THREAD
from lakewright.sources.source import Source

_RUN_ROWS, _RUN_BYTES, _FIRST_RUN_ROWS = 10_000, 12 * 2**20, 256
_JOINED_VALUES = 64
_POLL_SECONDS = 0.05
# One thread fetches about as fast as this many decode.
_MOST_DECODERS = 2
# The other half of a key change may still be on its way for this long after the first.
_GRACE_MILLIS = 30_000
_ROWS_READ_AHEAD = 5_000
_KEY_CHANGE_HEADERS = frozenset({"__debezium.newkey", "__debezium.oldkey"})


class OutOfRangeError(Exception):
    """A partition no longer has the offset that was to be read."""


class Limits(NamedTuple):
    rows: int
    size: int
    seconds: float


@dataclass
class BatchFetcher:
    """This fetches one batch, from the offsets `starts` and never past the topic's `ends`.

    Messages come from the shared cache where it has them. Only for the others is a consumer borrowed.
    """

    reader: Source
    cluster: Cluster
    topic: TopicState
    starts: Mapping[int, int]
    decoder: MessageDecoder
    shared: SharedTopic
    cancelled: threading.Event | None = None

    def __post_init__(self) -> None:
        self._next = dict(self.starts)
        self._last_sent: dict[int, float] = {}  # by partition, when the last message that was read had been sent
        self._decoding: list[Future[tuple[Messages, DecodedMessages, list[Half]]]] = []
        self._resources = ExitStack()
        # A registry is asked for each schema once, which two threads would not keep to.
        has_registry = self.reader.config.kafka and self.reader.config.kafka.schema_registry
        self._decoders = 1 if has_registry else min(pa.cpu_count(), _MOST_DECODERS)
        self._threads = self._resources.enter_context(ThreadPoolExecutor(self._decoders, READING_THREAD))
        self._is_assigned = False

    def fetch(self, limits: Limits) -> tuple[list[MessageRun], dict[int, int]]:
        """Return the batch's messages, and the offsets that follow them."""
        with self._resources:
            self._read(self._unfinished, limits)
            offsets = self._offsets_with(self._stops_at_key_changes(limits))
        runs = []
        for messages, chunk, _ in (future.result() for future in self._decoding):
            included = _is_before(messages.partitions, messages.offsets, offsets)
            runs.append(MessageRun(messages, chunk, included, partial(_locate, self.topic.name, messages)))
        return runs, offsets

    @property
    def _unfinished(self) -> set[int]:
        return {partition for partition, end in self.topic.ends.items() if self._next[partition] < end}

    @cached_property
    def _consumer(self) -> Any:
        return self._resources.enter_context(self.cluster.consumer(self.topic))

    def _offsets_with(self, stops: Mapping[int, Half]) -> dict[int, int]:
        return self._next | {partition: half.offset for partition, half in stops.items()}

    def _stops_at_key_changes(self, limits: Limits) -> Mapping[int, Half]:
        """Return where partitions wait for the other half of a key change. Read on while the batch would be empty."""
        given_up, read_past = set[int](), set[Half]()
        while (stops := self._stops(given_up)) and self._offsets_with(stops) == self.starts:
            first = min(stops.values())
            if others := self._unfinished - stops.keys():
                self._read(others, limits._replace(rows=min(limits.rows, _ROWS_READ_AHEAD)))
            elif first.partition in self._unfinished and first not in read_past:
                read_past.add(first)  # its tombstone and its other half may be next
                self._read({first.partition}, Limits(2, 2**63, limits.seconds))
            elif self._unfinished or first.time < self.topic.at - _GRACE_MILLIS:
                given_up.add(first.position)  # were its other half anywhere, it would have been read by now
            else:
                break
        return stops

    def _stops(self, given_up: set[int]) -> Mapping[int, Half]:
        decoded = [future.result() for future in self._decoding]
        halves = [half for _, _, some in decoded for half in some]
        settled, positions = set(given_up), [half.position for half in halves]
        for _, chunk, _ in decoded if halves else ():
            settled.update(np.intersect1d(whole_inserts(chunk), positions))
        unfinished = self._unfinished
        horizon = min(
            max(self._last_sent.get(partition, 0), 0 if partition in unfinished else self.topic.at - _GRACE_MILLIS)
            for partition in self.topic.ends
        )
        return find_stops(halves, settled, horizon)

    def _read(self, partitions: set[int], limits: Limits) -> None:
        """Read these partitions up to their ends or the limits, and hand the messages to the decoding threads."""
        before, rows, size, self._is_assigned = dict(self._next), 0, 0, False
        elapsed = self.reader.context.clock.elapsed
        began = heard = elapsed()
        while rows < limits.rows and size < limits.size and (unfinished := partitions & self._unfinished):
            if self.cancelled and self.cancelled.is_set():
                raise CancelledError
            is_silent = (now := elapsed()) - heard > self.cluster.timeout
            if self._next != before and (is_silent or now - began > limits.seconds):
                return
            if is_silent:
                raise self.cluster.failure(None, self.topic.name)
            fitting = min(_RUN_BYTES, limits.size - size) * rows // max(size, 1) + 1 if rows else _FIRST_RUN_ROWS
            left = sum(self.topic.ends[each] - self._next[each] for each in unfinished)
            count, reached = min(_RUN_ROWS, limits.rows - rows, fitting, left), dict(self._next)
            messages, is_full = self._read_run(unfinished, count, limits.size - size, may_be_empty=rows > 0)
            if is_full:
                return
            rows += len(messages.values)
            size += pc.sum(pc.binary_length(messages.values), min_count=0).as_py()
            heard = elapsed() if self._next != reached else heard

    def _read_run(self, partitions: set[int], count: int, room: int, may_be_empty: bool) -> tuple[Messages, bool]:
        """Read up to `count` messages, and say whether some did not fit in `room`."""
        starts = dict(self._next)
        cached = self.shared.fetch(self.topic.id, {partition: starts[partition] for partition in partitions}, count)
        records, ends = cached or self._poll(partitions, count)
        self._is_assigned = not cached
        messages, records, is_full = self._accept(records, room, may_be_empty)
        if not is_full:
            self._next |= {partition: min(end, self.topic.ends[partition]) for partition, end in ends.items()}
        if not cached:
            moved = {partition: end for partition, end in self._next.items() if end > starts[partition]}
            segment = Segment(self.topic.id, starts, moved, records, messages.partitions, messages.offsets)
            self.shared.offer(self.reader, segment, messages.values.nbytes)
        if records:
            if len(self._decoding) > self._decoders:  # a record is larger than its value, so few may wait
                self._decoding[-1 - self._decoders].result()
            self._decoding.append(self._threads.submit(self._decode, messages, records))
        return messages, is_full

    def _poll(self, partitions: set[int], count: int) -> tuple[list[Any], dict[int, int]]:
        """Return the broker's records, and the ends that were reached, which may lie past markers and aborted ones."""
        topic, ends = self.topic.name, {}
        if not self._is_assigned:
            self._consumer.assign([kafka.TopicPartition(topic, each, self._next[each]) for each in sorted(partitions)])
        records = _consume(self._consumer, count)
        events = [record for record in records if record.error() is not None]
        for event in events:
            code = event.error().code()
            if event.topic() not in (None, topic) or code == kafka.KafkaError.GROUP_AUTHORIZATION_FAILED:
                continue
            if code == kafka.KafkaError._AUTO_OFFSET_RESET:
                raise OutOfRangeError
            if code != kafka.KafkaError._PARTITION_EOF:
                raise self.cluster.failure(event.error(), topic)
            if event.offset() >= self.topic.ends[event.partition()]:
                ends[event.partition()] = event.offset()
        return [record for record in records if record.error() is None] if events else records, ends

    def _accept(self, records: list[Any], room: int, may_be_empty: bool) -> tuple[Messages, list[Any], bool]:
        """Move past the records that lie in this round and fit in `room`. Say whether any did not fit."""
        value_of, key_of = contents_of_records(self.reader.config)
        values = _values(list(map(value_of, records)))
        partitions = np.array([record.partition() for record in records], np.int64)
        offsets = np.array([record.offset() for record in records], np.int64)
        in_round = _is_before(partitions, offsets, self.topic.ends)
        fits = np.cumsum(pc.binary_length(values).fill_null(0).to_numpy() * in_round) <= room
        fits[: 0 if may_be_empty or not in_round.any() else in_round.argmax() + 1] = True
        past_their_end = set(partitions[fits & ~in_round].tolist())
        if not (kept := in_round & fits).all():
            records = [record for record, is_kept in zip(records, kept.tolist(), strict=True) if is_kept]
            values, partitions, offsets = values.filter(kept), partitions[kept], offsets[kept]

        is_null, lone = as_mask(values.is_null()), []
        for partition, places in grouped(partitions):
            after_gap = np.diff(offsets[places], prepend=self._next[partition] - 1) > 1
            lone += places[is_null[places] & after_gap].tolist()
            self._next[partition] = int(offsets[places[-1]]) + 1
            # A tombstone is sent between the halves of a key change.
            if len(with_values := places[~is_null[places]]):
                self._last_sent[partition] = records[with_values[-1]].timestamp()[1]
        self._next |= {partition: self.topic.ends[partition] for partition in past_their_end}
        if not self.reader.config.is_change_stream:  # one is enough to show that the rows are not plain
            lone = np.flatnonzero(is_null)[:1].tolist()
        keys = {index: key for index in sorted(lone) if (key := key_of(records[index]))}
        return (
            Messages(values, partitions, offsets, lambda index: key_of(records[index]), keys),
            records,
            not fits.all(),
        )

    def _decode(self, messages: Messages, records: Sequence[Any]) -> tuple[Messages, DecodedMessages, list[Half]]:
        """Decode a run, and find the halves of key changes by their headers."""
        chunk, halves = self.decoder(messages), []
        for index, position, is_insert in possible_halves(chunk):
            if _changes_key(record := records[index]):
                halves.append(Half(record.timestamp()[1], position, is_insert, record.partition(), record.offset()))
        if isinstance(chunk, DecodedChanges):
            mark_key_changes(chunk, messages.partitions, halves, lambda index: _changes_key(records[index]))
            messages = replace(messages, values=PackedValues(messages.values))
        return replace(messages, key=lambda _: None), chunk, halves  # so that the client's records can be freed


def _changes_key(record: Any) -> bool:
    return not _KEY_CHANGE_HEADERS.isdisjoint(dict(record.headers() or ()))


def _consume(consumer: Any, count: int) -> list[Any]:
    """Python 3.11 would collect garbage every 700 messages, and so soon take them for old and search its whole heap."""
    if collects := gc.isenabled():
        gc.disable()
    try:
        return consumer.consume(count, _POLL_SECONDS)  # type: ignore[no-any-return]
    finally:
        if collects:
            gc.enable()


def _values(given: Sequence[bytes | None]) -> pa.Array:
    """`pa.array` would grow its buffer by doubling, which costs more than the rest of taking a message."""
    values = [value or b"" for value in given]
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    is_valid = sizes > 0
    is_valid[~is_valid] = [given[index] is not None for index in np.flatnonzero(~is_valid).tolist()]
    bounds = np.append(0, np.cumsum(sizes))
    # Arrow's pool hands memory on from thread to thread. A few values at a time stay in the processor's cache.
    data = pa.allocate_buffer(int(bounds[-1]))
    target = memoryview(data).cast("B") if data.size else memoryview(bytearray())
    for first in range(0, len(values), _JOINED_VALUES):
        joined = b"".join(values[first : first + _JOINED_VALUES])
        target[bounds[first] : bounds[first] + len(joined)] = joined
    parts = np.packbits(is_valid, bitorder="little"), bounds
    return pa.Array.from_buffers(pa.large_binary(), len(values), [*map(pa.py_buffer, parts), data])


def _locate(topic: str, messages: Messages, index: int) -> str:
    return f"{topic}, partition {messages.partitions[index]}, offset {messages.offsets[index]}"


def _is_before(partitions: Positions, offsets: Positions, ends: Mapping[int, int]) -> Mask:
    return np.asarray(offsets < np.array([ends.get(each, 0) for each in range(max(ends) + 1)])[partitions])
