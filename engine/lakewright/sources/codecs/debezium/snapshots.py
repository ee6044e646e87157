"""This module tells a snapshot that is sent again from a new one, by the place in the log that it names."""

from typing import NamedTuple

import numpy as np

from lakewright.execution.batches import Mask
from lakewright.sources.codecs.debezium.eras import highest_before

# A connector that stops in a snapshot takes at least this long to begin the next.
_RESTART_MILLIS = 10_000


class Snapshots(NamedTuple):
    """A partition's snapshots have named positions in this range, and times up to this one."""

    lowest: int = 2**63 - 1
    highest: int = 0
    time: int = 0

    def after(self, events: np.ndarray) -> tuple["Snapshots", Mask, Mask]:
        """Return the state after a partition's events, the rows that come again, and those that begin another."""
        is_resent, begins_another = np.zeros((2, len(events)), np.bool_)
        if not len(places := np.flatnonzero((events["op"] == b"r") & (events["position"] > 0))):
            return self, is_resent, begins_another
        position, time = events["position"][places], events["time"][places]
        highest, latest = highest_before(position, self.highest), highest_before(time, self.time)
        is_known = (-position <= highest_before(-position, -self.lowest)) & (position <= highest)
        is_resent[places] = is_known & (time <= latest)
        begins_another[places] = ~is_known & (highest > 0) & (time > latest + _RESTART_MILLIS)
        lowest = int(position.min(initial=self.lowest))
        state = Snapshots(lowest, int(position.max(initial=self.highest)), int(time.max(initial=self.time)))
        return state, is_resent, begins_another
