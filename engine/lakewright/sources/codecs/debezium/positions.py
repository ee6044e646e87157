"""This module works out the position that each of Debezium's rows is stored with."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lakewright.config.source import LOAD_POSITION
from lakewright.execution.batches import Positions
from lakewright.sources.codecs.debezium.changes import TOMBSTONE
from lakewright.sources.codecs.messages import grouped

_ANY_HEIGHT = 2**63 - 1


@dataclass(frozen=True, slots=True)
class LogState:
    """This holds the highest position of a change in each partition that has had one, and that of the last truncate."""

    highest: Mapping[int, int]
    truncated: int = 0

    def after(self, ops: np.ndarray, given: Positions, partitions: Positions) -> tuple["LogState", Positions]:
        """Return the state after these messages, and their rows' positions.

        A row of the first snapshot is lowest, whatever position it names: a transaction that was open across the
        snapshot has lower ones, and must win. A row of a later snapshot gets the negative of its position, which asks
        the write for that of the version it replaces. So does a tombstone that stands for a delete.
        """
        highest, positions = dict(self.highest), given.copy()
        truncated = max(self.truncated, int(given[ops == b"t"].max(initial=0)))
        changes = np.where((ops == b"r") | (ops == b"m") | (ops == b""), 0, given)
        for partition, places in grouped(partitions):
            so_far = np.maximum(np.maximum.accumulate(changes[places]), highest.get(partition, 0))
            if so_far[-1]:
                highest[partition] = int(so_far[-1])
            # An incremental snapshot names no position.
            reached = np.where(given[places] > 0, given[places], so_far)
            is_later = (so_far > 0) | ((truncated > 0) & (reached > truncated))
            of_snapshot = np.where(is_later, -reached, LOAD_POSITION)
            positions[places] = np.where(ops[places] == b"r", of_snapshot, given[places])
        positions[ops == TOMBSTONE] = -_ANY_HEIGHT
        return LogState(highest, truncated), positions
