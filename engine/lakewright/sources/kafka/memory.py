"""A run's Kafka sources share memory: room for their batches, and a cache of fetched messages.

Each source goes by its own checkpoint, and fetches for itself whatever the cache lacks. So one that is behind,
paused or broken holds up no other, and costs no more than the cache's size.
"""

import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# A full batch must fit, with the client's object for each of its messages.
_MOST_BYTES, _BYTES_PER_RECORD = 256 * 2**20, 200
# These count in full batches. The least that a read gets still lets every topic move on.
_TOTAL, _LEAST = 1.5, 1 / 64
# A smaller batch is written too soon for reading beside it to gain anything.
_LEAST_TO_OVERLAP = 1 / 32


@dataclass(eq=False)
class Reservation:
    """This fraction of a full batch is held while anything refers to it. Its holder lowers it to what it used."""

    fraction: float


class BatchMemory:
    """This shares out room for batches among the topics that are read at a time. Nobody waits for it."""

    def __init__(self) -> None:
        self._reservations: weakref.WeakSet[Reservation] = weakref.WeakSet()
        self._guard = threading.Lock()

    def reserve(self) -> Reservation:
        """Reserve a whole batch while no other is held, and otherwise a part of what is left."""
        with self._guard:
            left = _TOTAL - sum(reservation.fraction for reservation in self._reservations)
            self._reservations.add(reservation := Reservation(max(_LEAST, left / _TOTAL)))
        return reservation

    def has_room_ahead(self, is_size_set: bool) -> bool:
        """Say whether a batch should be read beside the one that is held. Several topics overlap each other anyway.

        A batch whose size is set cannot shrink to what is left.
        """
        with self._guard:
            held = [reservation.fraction for reservation in self._reservations]
        return len(held) == 1 and _LEAST_TO_OVERLAP <= held[0] <= _TOTAL * (0.5 if is_size_set else 0.75)


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    """Every message of a topic from the offsets `starts` up to the offsets `ends`."""

    topic_id: str
    starts: Mapping[int, int]
    ends: Mapping[int, int]
    records: Sequence[Any]
    partitions: np.ndarray
    offsets: np.ndarray

    def is_ahead_of(self, offsets: Mapping[int, int]) -> bool:
        return any(offsets.get(partition, 0) < end for partition, end in self.ends.items())


class MessageCache:
    """This keeps the segments of all topics under one limit. Beyond it the oldest go first."""

    def __init__(self) -> None:
        self.guard = threading.Lock()
        self.topics: dict[Hashable, SharedTopic] = {}
        self._owners: dict[Segment, tuple[SharedTopic, int]] = {}  # with each segment's size
        self._nbytes = 0

    def add(self, topic: "SharedTopic", segment: Segment, nbytes: int) -> None:
        topic.segments.append(segment)
        self._owners[segment] = topic, nbytes
        self._nbytes += nbytes
        while self._nbytes > _MOST_BYTES:
            self.remove(next(iter(self._owners)))

    def remove(self, segment: Segment) -> None:
        topic, nbytes = self._owners.pop(segment)
        topic.segments.remove(segment)
        self._nbytes -= nbytes


class SharedTopic:
    """This caches one topic. A source holds `reading` for a whole read, so that two never fetch the same."""

    def __init__(self, cache: MessageCache) -> None:
        self.reading = threading.Lock()
        self.segments: list[Segment] = []
        self._cache = cache
        self._readers: dict[object, Mapping[int, int]] = {}

    def track(self, reader: object, offsets: Mapping[int, int] | None) -> None:
        """Note where a reader stands, or with None that it has left, and drop what no reader needs any more."""
        with self._cache.guard:
            if offsets is None:
                self._readers.pop(reader, None)
            else:
                self._readers[reader] = offsets
            for segment in list(self.segments):
                if not any(map(segment.is_ahead_of, self._readers.values())):
                    self._cache.remove(segment)

    def offer(self, reader: object, segment: Segment, value_bytes: int) -> None:
        """Keep what a reader has fetched, if another reader has yet to read it."""
        with self._cache.guard:
            if any(segment.is_ahead_of(offsets) for other, offsets in self._readers.items() if other is not reader):
                self._cache.add(self, segment, value_bytes + _BYTES_PER_RECORD * (len(segment.records) + 1))

    def fetch(self, topic_id: str, offsets: Mapping[int, int], count: int) -> tuple[list[Any], dict[int, int]] | None:
        """Return up to `count` records that follow `offsets`, and the offsets up to which there are no others."""
        with self._cache.guard:
            segments = [segment for segment in self.segments if segment.topic_id == topic_id]
        for segment in segments:
            ends = {p: end for p, end in segment.ends.items() if segment.starts[p] <= offsets.get(p, -1) < end}
            if not ends:
                continue
            firsts = np.full(max(segment.ends) + 1, np.iinfo(np.int64).max)
            firsts[list(ends)] = [offsets[partition] for partition in ends]
            wanted = np.flatnonzero(segment.offsets >= firsts[segment.partitions]).tolist()
            return [segment.records[index] for index in wanted[:count]], ends if len(wanted) <= count else {}
        return None
