"""A backfill's rows count as having arrived in the past. It is an initial load, or a replay of the quarantine.

They lose a tie to whatever came after that time, though a tie otherwise goes to the later write.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.cdc.origins import LOAD, REPLAY, stored_origins
from lakewright.config.table import TableContract
from lakewright.execution.batches import Mask, as_mask, flat, replacing
from lakewright.index.index import NO_SLICE, SLICE
from lakewright.merge.precedence import latest_of_each_key, precedence_under
from lakewright.merge.record_merger import RecordMerger
from lakewright.schema.hints import ORIGIN
from lakewright.schema.keys import identities
from lakewright.schema.meta import COMMIT_TIME, DELETED, PARTITION_PATH, RECORD_KEY


@dataclass(frozen=True, slots=True)
class Backfill:
    """The rows arrived just after the instant `after`. A load's is empty: it came before everything."""

    after: str
    later_replays: Collection[str] = ()  # the commits of other backfills, whose rows had arrived after these

    @property
    def is_load(self) -> bool:
        return not self.after

    @property
    def origin(self) -> int:
        return LOAD if self.is_load else REPLAY

    def resolve(self, rows: pa.Table, entries: pa.Table, merger: RecordMerger) -> tuple[pa.Table, pa.Table]:
        """Return the rows that nothing later beats, and the stored rows that must be merged again on top of them."""
        contract, origins = merger.contract, stored_origins(entries)
        is_later = (origins != LOAD) & (origins != self.origin)
        if self.later_replays:
            is_later |= as_mask(pc.is_in(entries[COMMIT_TIME], pa.array(sorted(self.later_replays))))
        later = entries.filter(is_later & as_mask(pc.greater(entries[COMMIT_TIME], self.after).fill_null(False)))
        live, tombstoned = later.filter(pc.invert(later[DELETED])), later.filter(pc.equal(later[SLICE], NO_SLICE))
        if later.num_rows:
            ours = as_mask(pc.equal(rows[ORIGIN], self.origin))
            # Where rows are combined, an older one still has something to give.
            outranked = _lose_to(rows, live, contract) & (as_mask(rows[DELETED]) | (not merger.combines_rows))
            rows = rows.filter(~(ours & (outranked | _lose_to(rows, tombstoned, contract))))
        if not merger.combines_rows:
            return rows, rows[:0]
        places = pc.index_in(identities(live, contract), value_set=flat(identities(rows, contract)))
        stored = live.filter(places.is_valid())
        values = {name: stored[name] for name in rows.column_names if name in stored.column_names}
        return rows, replacing(rows.take(places.drop_null()), values | {ORIGIN: pa.array(stored_origins(stored))})


def _lose_to(rows: pa.Table, later: pa.Table, contract: TableContract) -> Mask:
    """Tell which rows lose to the last of `later` that has their key, if that arrives after them."""
    loses = np.zeros(rows.num_rows, np.bool_)
    if later.num_rows:
        later = latest_of_each_key(later.select([RECORD_KEY, PARTITION_PATH, *contract.compared, DELETED]), contract)
        places = pc.index_in(identities(rows, contract), value_set=flat(identities(later, contract)))
        met = rows.select([*contract.compared, DELETED]).filter(places.is_valid())
        loses[as_mask(places.is_valid())] = precedence_under(contract).beats(later.take(places.drop_null()), met)
    return loses
