"""This module merges stored versions as Hudi's readers do. The writer's merge of incoming rows is a `RecordMerger`.

Under a partial update, the winning version takes what it lacks from the versions that it met.
"""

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
class ReadMerger:
    """This is the readers' merge: what Hudi gets by merging a key's versions two at a time, in order of arrival."""

    rule: Precedence
    settings: MergeSettings

    def merge(self, versions: pa.Table, keys: Positions, key_count: int) -> pa.Table:
        """Return one version for each key, deletes included. Every key has at least one."""
        if len(rows := self._candidates(versions, keys, key_count)) < len(keys):
            versions, keys = versions.take(rows), keys[rows]
        winners = self.rule.winners(versions, keys, key_count)
        merged = versions.take(winners)
        if not self.combines(versions):
            return merged
        rows, deleted = np.arange(len(keys)), as_mask(versions[DELETED])
        leading = self.rule.leaders(versions, keys)
        # A delete that won ends the key's history: nothing before the row that revived it is inherited.
        last_delete = last_rows(rows[leading & deleted], keys, key_count)
        revival = first_rows(rows[leading & ~deleted & (rows > last_delete[keys])], keys, key_count)
        contributes = ~deleted & (rows >= revival[keys]) & (leading | self.settings.late_rows_fill)

        last_source = winners
        for name in [name for name in versions.column_names if not name.startswith(("_hoodie_", "lakewright."))]:
            if not (lacking := self._lacks_value(versions, name))[winners].any():
                continue
            # A leader overwrites what was there; a late row only fills a gap, so the first of those counts.
            led = last_rows(rows[contributes & ~lacking & leading], keys, key_count)
            late = first_rows(rows[contributes & ~lacking], keys, key_count)
            sources = np.where(led >= 0, led, np.where(late < len(keys), late, winners))
            merged = _take_columns(merged, versions, sources, name, ABSENT + name)
            last_source = np.maximum(last_source, sources)
        # A late row that filled a gap changed the row, and an incremental read must see that.
        return _take_columns(merged, versions, last_source, COMMIT_TIME, COMMIT_SEQNO)

    def winners(self, versions: pa.Table, keys: Positions, key_count: int) -> Positions:
        if len(rows := self._candidates(versions, keys, key_count)) == len(keys):
            return self.rule.winners(versions, keys, key_count)
        return np.asarray(rows[self.rule.winners(versions.take(rows), keys[rows], key_count)])

    def combines(self, versions: pa.Table) -> bool:
        """Tell whether a merged row may be made of several versions."""
        return self.settings.fills != "nothing" or any(name.startswith(ABSENT) for name in versions.column_names)

    def _candidates(self, versions: pa.Table, keys: Positions, key_count: int) -> Positions:
        """Return the rows that are left after two ways in which Hudi departs from the ordering values."""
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

    def _lacks_value(self, versions: pa.Table, name: str) -> Mask:
        values = versions[name]
        lacking = np.zeros(versions.num_rows, np.bool_)
        if self.settings.fills == "nulls":
            lacking = as_mask(values.is_null())
        elif values.type in _PLACEHOLDER_TYPES.get(self.settings.fills, ()):
            lacking = as_mask(pc.equal(values, pa.scalar(self.settings.placeholder, values.type)).fill_null(False))
        if ABSENT + name in versions.column_names:
            lacking = lacking | as_mask(versions[ABSENT + name].fill_null(False))
        return lacking


def _take_columns(merged: pa.Table, versions: pa.Table, sources: Positions, *names: str) -> pa.Table:
    for name in names:
        if (position := merged.schema.get_field_index(name)) >= 0:
            merged = merged.set_column(position, merged.field(position), versions[name].take(sources))
    return merged
