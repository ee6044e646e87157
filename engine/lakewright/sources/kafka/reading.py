"""Reads one batch of a topic, while another thread decodes what has come so far."""

import gc
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.ingest.message_batch import Format, Taken
from lakewright.sources.codecs.messages import Chunk, Messages, grouped
from lakewright.sources.kafka.cluster import Cluster, TopicState, kafka
from lakewright.sources.kafka.key_changes import Half, halves_in, waiting, whole_inserts

_CHUNK_ROWS, _CHUNK_BYTES, _FIRST_CHUNK_ROWS = 10_000, 6 * 2**20, 256
_POLL_SECONDS = 0.05
# How long after one half of a key change its other may still be on the way, in milliseconds.
_GRACE = 30_000
_ROWS_READ_ON = 5_000


class OutOfRangeError(Exception):
    """A partition no longer has the offset that was to be read."""


@dataclass(frozen=True, slots=True)
class Limits:
    rows: int
    size: int
    seconds: float


class Reading:
    """Use it once. It reads from `starts`, and never past the topic's `ends`."""

    def __init__(self, cluster: Cluster, topic: TopicState, starts: Mapping[int, int], format: Format) -> None:
        self._cluster, self._topic, self._format = cluster, topic, format
        self._starts, self._next = starts, dict(starts)
        self._sent: dict[int, float] = {}  # by partition: when its last message that was read had been sent
        self._decoding: list[Future[tuple[Messages, Chunk, list[Half]]]] = []

    def take(self, limits: Limits) -> tuple[list[Taken], dict[int, int]]:
        """The batch, and the offsets that follow it."""
        with self._cluster.consumer(self._topic) as consumer, ThreadPoolExecutor(1) as decoder:
            self._read(consumer, decoder, self._unfinished, limits)
            freed: set[int] = set()
            looked_behind: set[Half] = set()
            while (stops := self._stops(freed)) and self._offsets(stops) == self._starts:
                first = min(stops.values())
                if others := self._unfinished - stops.keys():
                    self._read(consumer, decoder, others, replace(limits, rows=min(limits.rows, _ROWS_READ_ON)))
                elif first.partition in self._unfinished and first not in looked_behind:
                    looked_behind.add(first)  # its tombstone and its other half may be next
                    self._read(consumer, decoder, {first.partition}, Limits(2, 2**63, limits.seconds))
                elif self._unfinished or first.time < self._topic.at - _GRACE:
                    freed.add(first.position)  # were its other half anywhere, it would have been read by now
                else:
                    break
        offsets = self._offsets(stops)
        chunks = (future.result() for future in self._decoding)
        return [
            Taken(messages, chunk, _before(messages.partitions, messages.offsets, offsets))
            for messages, chunk, _ in chunks
        ], offsets

    @property
    def _unfinished(self) -> set[int]:
        return {partition for partition, end in self._topic.ends.items() if self._next[partition] < end}

    def _offsets(self, stops: Mapping[int, Half]) -> dict[int, int]:
        return self._next | {partition: half.offset for partition, half in stops.items()}

    def _stops(self, freed: set[int]) -> Mapping[int, Half]:
        decoded = [future.result() for future in self._decoding]
        halves = [half for _, _, some in decoded for half in some]
        whole = whole_inserts((chunk for _, chunk, _ in decoded), [half.position for half in halves])
        unfinished = self._unfinished
        horizon = min(
            max(self._sent.get(partition, 0), 0 if partition in unfinished else self._topic.at - _GRACE)
            for partition in self._topic.ends
        )
        return waiting(halves, freed | whole, horizon)

    def _read(self, consumer: Any, decoder: ThreadPoolExecutor, partitions: set[int], limits: Limits) -> None:
        topic = self._topic.name
        consumer.assign([kafka.TopicPartition(topic, each, self._next[each]) for each in sorted(partitions)])
        before, rows, size = dict(self._next), 0, 0
        began = heard = time.monotonic()
        while rows < limits.rows and size < limits.size and (unfinished := partitions & self._unfinished):
            now, has_moved = time.monotonic(), self._next != before
            if has_moved and (now - began > limits.seconds or now - heard > self._cluster.timeout):
                return
            if now - heard > self._cluster.timeout:
                raise self._cluster.failure(None, topic)
            fitting = min(_CHUNK_BYTES, limits.size - size) * rows // max(size, 1) + 1 if rows else _FIRST_CHUNK_ROWS
            left = sum(self._topic.ends[each] - self._next[each] for each in unfinished)
            records = _consume(consumer, min(_CHUNK_ROWS, limits.rows - rows, fitting, left))
            records, ended = self._without_events(records)
            reached = dict(self._next)
            messages, records, is_cut = self._messages(records, limits.size - size, may_be_empty=rows > 0)
            if records:
                rows, size = rows + len(records), size + pc.sum(pc.binary_length(messages.values), min_count=0).as_py()
                # A message object is larger than its value, so few may wait.
                if len(self._decoding) > 1:
                    self._decoding[-2].result()
                self._decoding.append(decoder.submit(self._decode, messages, records))
            if is_cut:
                return
            self._next |= {partition: self._topic.ends[partition] for partition in ended}
            heard = time.monotonic() if self._next != reached else heard

    def _without_events(self, records: list[Any]) -> tuple[list[Any], set[int]]:
        """The messages, and the partitions whose end was reached. Markers and aborted messages leave gaps before it."""
        events = [record for record in records if record.error() is not None]
        ended = set()
        for event in events:
            code = event.error().code()
            if event.topic() not in (None, self._topic.name) or code == kafka.KafkaError.GROUP_AUTHORIZATION_FAILED:
                continue
            if code == kafka.KafkaError._AUTO_OFFSET_RESET:
                raise OutOfRangeError
            if code != kafka.KafkaError._PARTITION_EOF:
                raise self._cluster.failure(event.error(), self._topic.name)
            if event.offset() >= self._topic.ends[event.partition()]:
                ended.add(event.partition())
        return [record for record in records if record.error() is None] if events else records, ended

    def _messages(self, records: list[Any], room: int, may_be_empty: bool) -> tuple[Messages, list[Any], bool]:
        """Those that are before their partition's end and fit in `room`, and whether any did not fit."""
        values = _values(records)
        partitions = np.array([record.partition() for record in records], np.int64)
        offsets = np.array([record.offset() for record in records], np.int64)
        in_round = _before(partitions, offsets, self._topic.ends)
        fits = np.cumsum(pc.binary_length(values).fill_null(0).to_numpy() * in_round) <= room
        fits[: 0 if may_be_empty or not in_round.any() else in_round.argmax() + 1] = True
        past = set(partitions[fits & ~in_round].tolist())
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
                self._sent[partition] = records[with_values[-1]].timestamp()[1]
        self._next |= {partition: self._topic.ends[partition] for partition in past}
        keys = {index: key for index in sorted(lone) if (key := records[index].key())}
        return Messages(values, partitions, offsets, lambda index: records[index].key(), keys), records, not fits.all()

    def _decode(self, messages: Messages, records: Sequence[Any]) -> tuple[Messages, Chunk, list[Half]]:
        chunk = self._format.decode(messages)
        return replace(messages, key=_no_key), chunk, list(halves_in(messages, chunk, records))


def _consume(consumer: Any, count: int) -> list[Any]:
    """Python 3.11 would collect garbage every 700 messages, and so soon take them for old and search its whole heap."""
    if collects := gc.isenabled():
        gc.disable()
    try:
        return consumer.consume(count, _POLL_SECONDS)  # type: ignore[no-any-return]
    finally:
        if collects:
            gc.enable()


def _values(records: Sequence[Any]) -> pa.Array:
    """`pa.array` would grow its buffer by doubling, which costs more than the rest of taking a message."""
    values = [record.value() or b"" for record in records]
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    is_valid = sizes > 0
    is_valid[~is_valid] = [records[index].value() is not None for index in np.flatnonzero(~is_valid).tolist()]
    parts = np.packbits(is_valid, bitorder="little"), np.append(0, np.cumsum(sizes)), b"".join(values)
    # The copy is in Arrow's pool, which hands memory on from thread to thread.
    return pa.concat_arrays([pa.Array.from_buffers(pa.large_binary(), len(values), list(map(pa.py_buffer, parts)))])


def _no_key(index: int) -> None:
    return None


def _before(partitions: Positions, offsets: Positions, ends: Mapping[int, int]) -> Mask:
    return np.asarray(offsets < np.array([ends.get(each, 0) for each in range(max(ends) + 1)])[partitions])
