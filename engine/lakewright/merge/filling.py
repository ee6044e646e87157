"""Partial updates: a winning version takes what it lacks from the versions that it met."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.format.merge_settings import MergeSettings
from lakewright.merge.precedence import Precedence, first_rows, last_rows, unordered_deletes
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, DELETED

# A block of partial updates leaves columns out. This prefix and a column's name is true for its rows.
ABSENT = "lakewright.absent."

_PLACEHOLDER_TYPES = {"text": (pa.string(),), "text and bytes": (pa.string(), pa.binary())}


@dataclass(frozen=True)
class Merger:
    """Gives what Hudi gets by merging a key's versions two at a time, in order of arrival."""

    rule: Precedence
    settings: MergeSettings

    def merge(self, versions: pa.Table, keys: Positions, key_count: int) -> pa.Table:
        """One version for each key, deletes included. Every key has at least one."""
        if len(rows := self._contenders(versions, keys, key_count)) < len(keys):
            versions, keys = versions.take(rows), keys[rows]
        winners = self.rule.winners(versions, keys, key_count)
        merged = versions.take(winners)
        if not self.combines(versions):
            return merged
        rows, deleted = np.arange(len(keys)), as_mask(versions[DELETED])
        leading = self.rule.leaders(versions, keys)
        # A delete that won cuts the key's story: nothing before the row that revived it is inherited.
        death = last_rows(rows[leading & deleted], keys, key_count)
        birth = first_rows(rows[leading & ~deleted & (rows > death[keys])], keys, key_count)
        givers = ~deleted & (rows >= birth[keys]) & (leading | self.settings.late_rows_fill)

        last_giver = winners
        for name in [name for name in versions.column_names if not name.startswith(("_hoodie_", "lakewright."))]:
            if not (lacking := self._lacking(versions, name))[winners].any():
                continue
            # A leader overwrites what was there; a late row only fills a gap, so the first of those counts.
            led = last_rows(rows[givers & ~lacking & leading], keys, key_count)
            late = first_rows(rows[givers & ~lacking], keys, key_count)
            sources = np.where(led >= 0, led, np.where(late < len(keys), late, winners))
            merged = _taking(merged, versions, sources, name, ABSENT + name)
            last_giver = np.maximum(last_giver, sources)
        # A late row that filled a gap changed the row, and an incremental read must see that.
        return _taking(merged, versions, last_giver, COMMIT_TIME, COMMIT_SEQNO)

    def winners(self, versions: pa.Table, keys: Positions, key_count: int) -> Positions:
        if len(rows := self._contenders(versions, keys, key_count)) == len(keys):
            return self.rule.winners(versions, keys, key_count)
        return np.asarray(rows[self.rule.winners(versions.take(rows), keys[rows], key_count)])

    def combines(self, versions: pa.Table) -> bool:
        """Whether a merged row may be made of several versions."""
        return self.settings.fills != "nothing" or any(name.startswith(ABSENT) for name in versions.column_names)

    def _contenders(self, versions: pa.Table, keys: Positions, key_count: int) -> Positions:
        """The rows that are left after two ways in which Hudi departs from the ordering values."""
        rows, deleted = np.arange(len(keys)), as_mask(versions[DELETED])

        def next_live(after: Positions) -> Positions:
            return first_rows(rows[~deleted[rows] & (rows > after[keys[rows]])], keys, key_count)

        # A delete with no ordering value is not replaced by another delete.
        if (unordered := unordered_deletes(versions, self.rule.ordering)).any():
            barrier = last_rows(rows[unordered], keys, key_count)
            rows = rows[(barrier[keys] < 0) | (rows <= barrier[keys]) | (rows >= next_live(barrier)[keys])]
        # Each round drops what came before one more revival of each key.
        while not self.settings.deletes_stop_late_rows and self.rule.ordering and deleted[rows].any():
            leading = self.rule.leaders(versions.select([*self.rule.ordering, DELETED]).take(rows), keys[rows])
            revival = next_live(first_rows(rows[leading & deleted[rows]], keys, key_count))[keys[rows]]
            if (revival == len(keys)).all():
                break
            rows = rows[(revival == len(keys)) | (rows >= revival)]
        return rows

    def _lacking(self, versions: pa.Table, name: str) -> Mask:
        values = versions[name]
        lacking = np.zeros(versions.num_rows, np.bool_)
        if self.settings.fills == "nulls":
            lacking = as_mask(values.is_null())
        elif values.type in _PLACEHOLDER_TYPES.get(self.settings.fills, ()):
            lacking = as_mask(pc.equal(values, pa.scalar(self.settings.placeholder, values.type)).fill_null(False))
        if ABSENT + name in versions.column_names:
            lacking = lacking | as_mask(versions[ABSENT + name].fill_null(False))
        return lacking


def _taking(merged: pa.Table, versions: pa.Table, sources: Positions, *names: str) -> pa.Table:
    for name in names:
        if (position := merged.schema.get_field_index(name)) >= 0:
            merged = merged.set_column(position, merged.field(position), versions[name].take(sources))
    return merged
