"""Under `partial`, each column of a key's versions is combined by its strategy, in the order of the ordering values.

The stored row is one version, with its highest ordering value. So a late row fills its nulls and adds to its sums.
"""

import numpy as np
import pyarrow as pa

from lakewright.execution.batches import Mask, Positions, flat, replacing, rows_differ
from lakewright.merge.combining import Combined, CombiningMerger, dense_keys
from lakewright.merge.key_versions import KeyVersions
from lakewright.merge.precedence import last_rows
from lakewright.merge.record_merger import RowConformer
from lakewright.merge.strategies import apply_strategy


class PartialMerger(CombiningMerger):
    takes_partial_rows = True

    @property
    def counts_repeats(self) -> bool:
        return not {"increment", "append"}.isdisjoint(self.contract.strategies.values())

    def contributors(self, versions: KeyVersions) -> Mask:
        """An overwrite may store a row that is older than its key's tombstone. Newer rows still update that row."""
        contributes = super().contributors(versions)
        if not (versions.deleted & ~versions.is_incoming).any():
            return contributes
        live = ~versions.is_incoming & ~versions.deleted
        to_beat = versions.highest(live | (versions.is_incoming & versions.deleted))[versions.keys]
        updates = (to_beat >= 0) & live[to_beat] & (versions.ranks > versions.ranks[to_beat])
        return np.asarray(contributes | (updates & ~versions.deleted))

    def combine(self, versions: KeyVersions, among: Positions, latest: pa.Table, conformer: RowConformer) -> Combined:
        among = among[np.argsort(versions.ranks[among])]
        values, keys = versions.values(conformer.schema.names, among), dense_keys(versions.keys[among])
        strategies, count = self.contract.strategies, latest.num_rows
        columns = {
            name: apply_strategy(flat(values[name]), keys, count, strategies.get(name, "overwrite"), name)
            for name in values.column_names
        }
        newest = last_rows(np.arange(len(among)), keys, count)
        is_changed = versions.is_incoming[among[newest]]
        if len(only_late := np.flatnonzero(~is_changed)):
            is_changed[only_late] = rows_differ(pa.table(columns).take(only_late), values.take(newest[only_late]))
        return replacing(latest, columns), is_changed
