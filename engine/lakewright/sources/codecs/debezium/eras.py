"""This module notices that a database's log has begun anew, as after a failover or a restore, and follows it.

Each log is an era, whose positions are shifted above those of the eras before it. A position also falls when Debezium
sends changes again, and those must lose. The two are told apart by time: a change that is sent again is no later than
the latest that its partition has had.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions
from lakewright.sources.codecs.debezium.provenance import PLACE_BITS
from lakewright.sources.codecs.messages import grouped

# An era starts this far above the last, whose other partitions may be unread: 16 TiB of WAL, or 16,384 binlog files.
_ROOM = {False: 2**44, True: 2 ** (PLACE_BITS + 14)}
# The latest transaction is not spread over more than this: 1 GiB of WAL, or two binlog files.
_FAR = {False: 2**30, True: 2 ** (PLACE_BITS + 1)}
# No server is replaced in less than this. It decides where a message says too little of its transaction.
_PAUSE_MILLIS = 60_000
_HIGHEST, _MOST_ERAS = 2**63 - 2**56, 1_000


class Era(NamedTuple):
    shift: int
    start: int  # the time of its earliest known change
    server: int


class Progress(NamedTuple):
    """A partition has had one server's changes up to here, under this `shift`. Older eras ended at `since`."""

    position: int = 0
    time: int = 0
    serial: int = 0
    shift: int = 0
    since: int = 0


class Truncate(NamedTuple):
    position: int = 0
    time: int = 0


@dataclass
class EraTracker:
    """This follows one partition. It adds to `eras`, which all partitions share so that their positions compare."""

    eras: list[Era]
    truncate: Truncate
    ceiling: int  # the highest position of any partition
    highest: int
    shift: int
    servers: dict[int, Progress] = field(default_factory=dict)

    def shifts(self, events: np.ndarray, is_resent_snapshot: Mask) -> Positions:
        """Return what to add to each event's position. They are in order, and each has one."""
        found = [np.zeros(0, np.int64)]
        while len(events):
            seen = _Seen(events, self.servers, self.shift)
            falls = self._falls(events, seen) & ~is_resent_snapshot[-len(events) :]
            joins = self._later_eras(events, seen)
            count = int(ends.argmax()) if (ends := falls | (joins > self.shift)).any() else len(events)
            found.append(seen.shifts[:count])
            self._record(events[:count], seen.shifts[:count], seen.is_old[:count])
            if len(events := events[count:]):
                self._enter(int(joins[count]) if joins[count] > self.shift else self._next_era(events[0]), events[0])
        return np.concatenate(found)

    def _falls(self, events: np.ndarray, seen: "_Seen") -> Mask:
        """Tell which events are later than a change that has a higher position."""
        is_snapshot, time = events["op"] == b"r", events["time"]
        # PostgreSQL sends whole transactions, so its `lsn` falls whenever two overlap. Its last commit does not.
        reach = np.maximum(events["position"], events["last_commit"])
        highest = highest_before(np.where(is_snapshot, 0, events["position"] + seen.shifts), self.highest)
        gap = highest - self.shift - reach
        latest = highest_before(time * ~is_snapshot, max((each.time for each in self.servers.values()), default=0))
        # An earlier release kept no times, so they say little until its position has been passed.
        has_times = np.maximum.accumulate(gap <= 0) | bool(self.servers)
        is_sure = events["is_binlog"] | (events["last_commit"] > 0) | (time > latest + _PAUSE_MILLIS)
        is_far = gap > np.where(events["is_binlog"], _FAR[True], _FAR[False])
        is_new = (seen.is_later & has_times & is_sure) | ((time > latest) & (gap > reach))
        is_new |= (is_far | is_snapshot) & (time >= latest)
        # A truncate comes in one partition, and is later than all that lies below it in any.
        pause = np.where((events["last_commit"] > 0) | (events["serial"] > 0), 0, _PAUSE_MILLIS)
        outlives_truncate = (reach + self.shift < self.truncate.position) & (time > self.truncate.time + pause)
        return np.asarray(((gap > 0) & is_new) | (outlives_truncate & ~seen.is_resent & (self.truncate.time > 0)))

    def _later_eras(self, events: np.ndarray, seen: "_Seen") -> Positions:
        """Return for each event the shift of the last era that had begun by its time, as another partition found."""
        shifts, time = np.zeros(len(events), np.int64), events["time"]
        for era in self.eras:
            if era.shift > self.shift and (era.start or era.server):
                has_begun = (time > era.start) | ((time == era.start) & (events["server"] == era.server))
                shifts[has_begun & ~seen.is_resent & ~seen.is_old] = era.shift
        return shifts

    def _next_era(self, event: np.void) -> int:
        """Return the shift of a known era that lifts the event far enough, or else that of a new one."""
        position, time, room = int(event["position"]), int(event["time"]), _ROOM[bool(event["is_binlog"])]
        for number, era in enumerate(self.eras):
            if era.shift > self.shift and position + era.shift > self.highest + room // 2:
                self.eras[number] = era._replace(start=min(era.start, time))
                return era.shift
        top = max(self.ceiling, self.highest, self.truncate.position) + room
        if top > _HIGHEST or len(self.eras) >= _MOST_ERAS:
            raise DataError(
                f"its database's log has begun anew {len(self.eras):,} times, which is too often. If several "
                "connectors write to the topic, give each its own `topic.prefix`. Then load a new table."
            )
        shift = max([top - position, *(era.shift + 1 for era in self.eras)])
        self.eras.append(Era(shift, time, int(event["server"])))
        return shift

    def _enter(self, shift: int, event: np.void) -> None:
        """A snapshot names no server, so any of them may go on from a lower position."""
        self.shift = shift
        for server in list(self.servers) if event["op"] == b"r" else [int(event["server"])]:
            old = self.servers.get(server, Progress())
            self.servers[server] = Progress(0, old.time, old.serial, shift, min(old.time, int(event["time"])))

    def _record(self, events: np.ndarray, shifts: Positions, is_old: Mask) -> None:
        counts = (events["op"] != b"r") & ~is_old
        reached = int((events["position"] + shifts)[counts].max(initial=0))
        if self.servers or reached >= self.highest:
            for server, places in _by_server(events["server"], counts):
                old = self.servers.get(server, Progress())
                position, time, serial = (int(events[name][places].max()) for name in ("position", "time", "serial"))
                highest = max(old.position, position), max(old.time, time), max(old.serial, serial)
                self.servers[server] = Progress(*highest, int(shifts[places][-1]), old.since)
        self.highest = max(self.highest, reached)


class _Seen:
    """This compares each event with those before it from the same server, as if no era began among them."""

    def __init__(self, events: np.ndarray, servers: dict[int, Progress], shift: int) -> None:
        self.is_later, self.is_resent, self.is_old = np.zeros((3, len(events)), np.bool_)
        self.shifts = np.full(len(events), shift)
        for server, places in _by_server(events["server"], events["op"] != b"r"):
            position, time, serial = (events[name][places] for name in ("position", "time", "serial"))
            known = servers.get(server, Progress(shift=shift))
            is_old = (time < known.since) & (serial == 0)
            highest = highest_before(position * ~is_old, known.position)
            last_serial = highest_before(serial, known.serial)
            # A transaction lies in one file, so the rest of one that comes from a lower file is another server's.
            is_continued = (serial > 0) & (serial == last_serial) & (position >> PLACE_BITS < highest >> PLACE_BITS)
            is_later = (time > highest_before(time, known.time)) | (serial > last_serial) | is_continued
            is_later[0] |= server not in servers
            is_resent = ~is_later & (position <= highest)
            self.is_later[places], self.is_resent[places], self.is_old[places] = is_later, is_resent, is_old
            is_current = np.maximum.accumulate(~is_resent & ~is_old)
            self.shifts[places] = np.where(is_old, 0, np.where(is_current, shift, known.shift))


def _by_server(servers: Positions, chosen: Mask) -> list[tuple[int, Positions]]:
    places = np.flatnonzero(chosen)
    return [(server, places[some]) for server, some in grouped(servers[places])]


def highest_before(values: Positions, first: int) -> Positions:
    """Return for each value the highest of those before it."""
    return np.maximum.accumulate(np.concatenate([[first], values[:-1]]))
