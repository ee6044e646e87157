"""This module works out the position that each of Debezium's rows is stored with."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from lakewright.config.source import LOAD_POSITION
from lakewright.execution.batches import Mask, Positions
from lakewright.sources.codecs.debezium.eras import Era, EraTracker, Progress, Truncate
from lakewright.sources.codecs.debezium.provenance import POSSIBLE_TOMBSTONE, TOMBSTONE
from lakewright.sources.codecs.debezium.snapshots import Snapshots
from lakewright.sources.codecs.debezium.transactions import OpenTransaction, mark_transactions
from lakewright.sources.codecs.messages import grouped

_ANY_HEIGHT = 2**63 - 1
# Changes that have no position get their clock's tick, and then this many bits for their order within it.
_TICK_BITS = 12
_CHANGES = b"cudt"
# One pass finds the new eras and truncates, and the next applies them to the partitions that came first.
_MOST_PASSES = 3
# Connectors that share a topic have logs of their own. So a partition's number is raised by this for each further one.
_PER_CONNECTOR = 2**20


class PartitionState(NamedTuple):
    highest: int = 0  # the highest position of a change
    shift: int = 0
    servers: Mapping[int, Progress] = {}
    ends_in_delete: bool = False
    snapshots: Snapshots = Snapshots()


class Placed(NamedTuple):
    """These arrays have an item for each message."""

    positions: Positions  # a negative one asks for that of the version which the row replaces, up to its size
    shifts: Positions
    reached: Positions  # the highest position in its partition so far
    transactions: Positions
    is_skipped: Mask  # a tombstone that follows its delete
    begins_era: Mask  # it is of a log that no earlier batch had
    is_second_snapshot: Mask

    def take(self, places: Positions) -> "Placed":
        return Placed._make(each[places] for each in self)


@dataclass(frozen=True, slots=True)
class LogState:
    """This is what a checkpoint keeps of a change log, beside the offsets."""

    partitions: Mapping[int, PartitionState] = field(default_factory=dict)
    truncate: Truncate = field(default_factory=Truncate)
    eras: tuple[Era, ...] = ()
    transactions: Mapping[int, OpenTransaction] = field(default_factory=dict)
    floor: int = 0  # the highest position from before a rewind
    connectors: tuple[int, ...] = ()

    @classmethod
    def load(cls, highest: Mapping[str, int] | None, truncated: int | None, log: Mapping[str, Any] | None) -> Self:
        """Undo `dump`. Release 0.1.0 stored no `log`, and knew no tombstone but those that follow their deletes."""
        log, highest = log or {}, highest or {}
        partitions = {int(number): PartitionState(at, ends_in_delete=True) for number, at in highest.items()}
        for number, (shift, servers, ends_in_delete, *snapshots) in log.get("partitions", {}).items():
            progress = {server: Progress(*rest) for server, *rest in servers}
            state = PartitionState(highest.get(number, 0), shift, progress, ends_in_delete, Snapshots(*snapshots))
            partitions[int(number)] = state
        return cls(
            partitions,
            Truncate(truncated or 0, log.get("truncated_at", 0)),
            tuple(Era(*each) for each in log.get("eras", ())),
            {int(number): OpenTransaction(*each) for number, each in log.get("transactions", {}).items()},
            log.get("floor", 0),
            tuple(log.get("connectors", ())),
        )

    def dump(self) -> tuple[dict[str, int], int, dict[str, Any]]:
        """Return for JSON each partition's highest position, that of the last truncate, and all the rest."""
        partitions = {str(number): each for number, each in sorted(self.partitions.items()) if each != PartitionState()}
        log = {
            "partitions": {
                number: [
                    each.shift,
                    [[server, *rest] for server, rest in each.servers.items()],
                    each.ends_in_delete,
                    *(each.snapshots if each.snapshots.highest else ()),
                ]
                for number, each in partitions.items()
            },
            "truncated_at": self.truncate.time,
            "eras": [list(each) for each in self.eras],
            "transactions": {str(number): list(each) for number, each in sorted(self.transactions.items())},
            "floor": self.floor,
            "connectors": list(self.connectors),
        }
        highest = {number: each.highest for number, each in partitions.items() if each.highest}
        return highest, self.truncate.position, {name: value for name, value in log.items() if value}

    def rewound(self, partitions: Set[int]) -> Self:
        """Return the state from which to read these partitions again, which includes their first snapshot."""
        kept = {number: each for number, each in self.partitions.items() if number % _PER_CONNECTOR not in partitions}
        return replace(self, partitions=kept, transactions={}, floor=self._ceiling) if partitions else self

    def after(self, events: np.ndarray, partitions: Positions) -> tuple["LogState", Placed]:
        """Return the state after these events, and where their rows stand."""
        named = (name for name, _ in grouped(events["connector"]) if name)
        start = replace(self, connectors=tuple(dict.fromkeys([*self.connectors, *named])))
        streams = partitions.copy()
        for number, name in enumerate(start.connectors[1:], 1):
            streams[events["connector"] == name] += number * _PER_CONNECTOR
        for _ in range(_MOST_PASSES):
            end, placed = start._pass(events, streams)
            if (end.eras, end.truncate) == (start.eras, start.truncate):
                break
            start = replace(start, eras=end.eras, truncate=end.truncate)
        states = dict(end.partitions)
        for partition, places in grouped(partitions):
            state, ops = states.get(partition, PartitionState()), events["op"][places]
            follows_delete = np.append(state.ends_in_delete, ops == b"d")
            placed.is_skipped[places] = (ops == POSSIBLE_TOMBSTONE) & follows_delete[:-1]
            states[partition] = state._replace(ends_in_delete=bool(follows_delete[-1]))
        hints, transactions = mark_transactions(events, placed.positions, streams, self.transactions)
        begins_era = placed.shifts > max((era.shift for era in self.eras), default=0)
        end = replace(end, partitions=states, transactions=transactions)
        return end, placed._replace(transactions=hints, begins_era=begins_era)

    @property
    def _ceiling(self) -> int:
        return max([self.floor, *(each.highest for each in self.partitions.values())])

    def _pass(self, events: np.ndarray, partitions: Positions) -> tuple["LogState", Placed]:
        ops, states, eras, ceiling = events["op"], dict(self.partitions), list(self.eras), self._ceiling
        positions, shifts, reached = np.zeros((3, len(events)), np.int64)
        is_resent, is_second = np.zeros((2, len(events)), np.bool_)
        is_change = np.isin(ops.view(np.uint8), list(_CHANGES))
        for partition, places in grouped(partitions):
            # A connector that takes the place of another must win over it.
            first = self.partitions.get(partition % _PER_CONNECTOR, PartitionState())
            inherited = first._replace(servers={}, snapshots=Snapshots())
            own, state = events.take(places), states.get(partition, inherited)
            tracker = EraTracker(eras, self.truncate, ceiling, state.highest, state.shift, dict(state.servers))
            has_position = (own["position"] > 0) & (is_change[places] | (own["op"] == b"r"))
            snapshots, is_resent[places], is_second[places] = state.snapshots.after(own)
            placeable = own if has_position.all() else own.compress(has_position)
            found = tracker.shifts(placeable, is_resent[places][has_position])
            # A message that has no position gets the shift of the one before it.
            shifts[places] = np.append(state.shift, found)[np.cumsum(has_position)]
            at = (own["position"] + shifts[places]) * has_position
            so_far = np.maximum(np.maximum.accumulate(at * is_change[places]), state.highest)
            if len(bare := np.flatnonzero(is_change[places] & ~has_position)):
                at[bare] = self._in_order_of_arrival(own["clock"][bare], so_far[bare])
                so_far = np.maximum(np.maximum.accumulate(at * is_change[places]), so_far)
            positions[places], reached[places], ceiling = at, so_far, max(ceiling, int(so_far[-1]))
            state = state._replace(highest=int(so_far[-1]), shift=tracker.shift, servers=tracker.servers)
            states[partition] = state._replace(snapshots=snapshots)

        truncates = map(Truncate, positions[ops == b"t"].tolist(), events["time"][ops == b"t"].tolist())
        truncate = max([self.truncate, *truncates])
        positions = np.where(ops == b"r", _of_snapshot(positions, reached, events["time"], truncate), positions)
        is_second |= (positions < 0) & (events["position"] > 0) & ~is_resent
        positions[(ops == TOMBSTONE) | (ops == POSSIBLE_TOMBSTONE)] = -_ANY_HEIGHT
        end = replace(self, partitions=states, truncate=truncate, eras=tuple(eras))
        is_skipped, begins_era = np.zeros((2, len(ops)), np.bool_)
        return end, Placed(positions, shifts, reached, np.zeros_like(positions), is_skipped, begins_era, is_second)

    def _in_order_of_arrival(self, clocks: Positions, so_far: Positions) -> Positions:
        """Return rising positions. They keep up with the clock, so that a truncate parts other partitions rightly."""
        ticks = np.where((clocks > 0) & (clocks < 2 ** (62 - _TICK_BITS)), clocks << _TICK_BITS, self.floor + 1)
        steps = np.arange(len(clocks))
        return np.asarray(np.maximum.accumulate(np.maximum(ticks, so_far + 1) - steps) + steps)


def _of_snapshot(positions: Positions, so_far: Positions, times: Positions, truncate: Truncate) -> Positions:
    """Return the positions that these rows have if they are a snapshot's.

    A row of the first snapshot is lowest, whatever position it names: a transaction that was open across the
    snapshot has lower ones, and must win. A row of a later snapshot gets the negative of its position.
    """
    # An incremental snapshot names no position.
    unnamed = np.maximum(so_far, (truncate.position + 1) * (truncate.time > 0) * (times > truncate.time))
    reached = np.where(positions > 0, positions, unnamed)
    is_later = (so_far > 0) | ((truncate.position > 0) & (reached > truncate.position))
    return np.where(is_later, -reached, LOAD_POSITION)
