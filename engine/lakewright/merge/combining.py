"""Some rules make one row out of several versions. This module has what they share."""

from abc import ABC, abstractmethod

import numpy as np
import pyarrow as pa

from lakewright.execution.batches import Mask, Positions, replacing
from lakewright.merge.key_versions import KeyVersions, MergeResult
from lakewright.merge.record_merger import RecordMerger, RowConformer
from lakewright.schema.meta import PARTITION_PATH
from lakewright.schema.partitions import path_column

Combined = tuple[pa.Table, Mask]


class CombiningMerger(RecordMerger, ABC):
    """This handles deletes and the keys that have one version. A subclass combines the other keys' versions."""

    combines_rows = True
    merges_late_rows = True

    @abstractmethod
    def combine(self, versions: KeyVersions, among: Positions, latest: pa.Table, conformer: RowConformer) -> Combined:
        """Return `latest` with the combined values, and which of its rows must be written.

        `among` has several versions of each of some keys, and `latest` has each one's highest row, in key order.
        """

    def contributors(self, versions: KeyVersions) -> Mask:
        """Tell which versions give their values. A row that a delete has beaten gives none."""
        any_delete = versions.highest(versions.deleted)
        incoming_delete = versions.highest(versions.deleted & versions.is_incoming)
        # A tombstone has no hold on the live row, which came after it.
        delete = np.where(versions.is_incoming, any_delete[versions.keys], incoming_delete[versions.keys])
        return np.asarray(~versions.deleted & ((delete < 0) | (versions.ranks > versions.ranks[delete])))

    def latest_deletes(self, versions: KeyVersions, result: MergeResult) -> tuple[pa.Table, Mask]:
        """Late rows are merged, so even a delete that a newer row overtook must go on keeping older ones out."""
        rows, won = super().latest_deletes(versions, result)
        if not (deletes := versions.deleted & versions.is_incoming).any():
            return rows, won
        highest, keys = versions.highest(deletes), np.arange(versions.key_count)
        both = pa.concat_tables([rows, versions.result(highest, highest >= 0).rows])
        return both.take(np.where(won, keys, keys + versions.key_count)), won | (highest >= 0)

    def merge(self, versions: KeyVersions, conformer: RowConformer) -> MergeResult:
        contributes = self.contributors(versions)
        counts, used = versions.count(contributes), versions.count(contributes & versions.is_incoming)
        # A key gets its highest incoming row if any contributes, or else the delete that leaves it no row.
        delete = versions.highest(versions.deleted & versions.is_incoming)
        is_live = versions.count(~versions.is_incoming & ~versions.deleted) > 0
        is_deleted = (counts == 0) & (delete >= 0) & (is_live | (delete == versions.highest(versions.deleted)))
        chosen = np.where(used > 0, versions.highest(versions.is_incoming), delete)
        result = versions.result(chosen, (used > 0) | is_deleted)
        if not len(several := np.flatnonzero(counts > 1)):
            return result
        among = np.flatnonzero(contributes & (counts[versions.keys] > 1))
        won = result.won.copy()
        combined, won[several] = self.combine(versions, among, result.rows.take(several), conformer)
        if self.contract.key_scope == "table":
            paths = path_column(combined, self.contract.partition_by, self.contract.conventions)
            combined = replacing(combined, {PARTITION_PATH: paths})
        order = np.arange(versions.key_count)
        order[several] = versions.key_count + np.arange(len(several))
        return MergeResult(pa.concat_tables([result.rows, combined]).take(order), won, np.maximum(used, 1) * won)


def dense_keys(keys: Positions) -> Positions:
    """Number sorted keys afresh, from zero and with no gaps."""
    return np.cumsum(np.diff(keys, prepend=keys[:1]) != 0)
