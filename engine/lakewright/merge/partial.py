"""Under `partial`, each column of a key's versions is combined by its strategy, in the order of the ordering values."""

import numpy as np
import pyarrow as pa

from lakewright.execution.batches import Mask, Positions, flat, replacing
from lakewright.merge.combining import Combined, CombiningMerger, dense_keys
from lakewright.merge.key_versions import KeyVersions
from lakewright.merge.record_merger import RowConformer
from lakewright.merge.strategies import apply_strategy


class PartialMerger(CombiningMerger):
    takes_partial_rows = True

    @property
    def counts_repeats(self) -> bool:
        return not {"increment", "append"}.isdisjoint(self.contract.strategies.values())

    def contributors(self, versions: KeyVersions) -> Mask:
        contributes = super().contributors(versions)
        if not self.contract.conventions.late_rows_fill:
            contributes[versions.is_incoming] &= ~versions.late_updates()
        return contributes

    def combine(self, versions: KeyVersions, among: Positions, latest: pa.Table, conformer: RowConformer) -> Combined:
        among = among[np.argsort(versions.ranks[among])]
        values, keys = versions.values(conformer.schema.names, among), dense_keys(versions.keys[among])
        strategies, count = self.contract.strategies, latest.num_rows
        columns = {
            name: apply_strategy(flat(values[name]), keys, count, strategies.get(name, "overwrite"), name)
            for name in values.column_names
        }
        return replacing(latest, columns), np.ones(count, np.bool_)
