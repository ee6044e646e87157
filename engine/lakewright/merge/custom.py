"""A user may bring a merge rule of their own, which a record merger then calls."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lakewright.config.merge_rules import CUSTOM_RULE
from lakewright.errors import ContractError, DataError
from lakewright.execution.batches import Positions, replacing, rows_differ
from lakewright.merge.absent import keep_absent
from lakewright.merge.combining import Combined, CombiningMerger, dense_keys
from lakewright.merge.key_versions import KeyVersions
from lakewright.merge.precedence import first_rows
from lakewright.merge.record_merger import RowConformer
from lakewright.schema.hints import ABSENT
from lakewright.schema.meta import DELETED, RECORD_KEY


class MergeRule(ABC):
    """A merge rule decides what a key's row becomes when another arrives.

    It runs in the writer, which stores the result as a whole row. So readers and services need no rule.
    """

    @property
    def name(self) -> str:
        """The table records this. A writer must bring a rule of this name: letters, digits, `_`, `.` and `-`."""
        return type(self).__name__

    @abstractmethod
    def merge(self, older: pa.Table, newer: pa.Table) -> pa.Table:
        """Row n of each table is a version of the same key. Return a table whose row n is that key's new row.

        Both have the table's columns, and `newer` arrived later. Deletes never come here. It may be called from
        several threads at once, and again for the same rows if a write is retried. A column that the input lacks is
        null in `newer`, and keeps its older value wherever the result has null.
        """


@dataclass(frozen=True)
class CustomMerger(CombiningMerger):
    """This merger gives the user's rule each key's versions in order of arrival."""

    rule: MergeRule | None = None

    is_portable = False
    counts_repeats = True

    def check_usable(self, location: str) -> None:
        if self.rule is None:
            name = self.contract.merge.removeprefix(CUSTOM_RULE)
            raise ContractError(
                f"{location} merges by the rule {name}, which this writer lacks. "
                f"Open it with Table.open(location, merge={name}())."
            )

    def with_stored_values(self, versions: KeyVersions) -> KeyVersions:
        """The rule sees an absent value as null: a sum would count the stored one twice."""
        return versions

    def combine(self, versions: KeyVersions, among: Positions, latest: pa.Table, conformer: RowConformer) -> Combined:
        among, names = among[np.argsort(versions.keys[among], kind="stable")], conformer.schema.names
        values, keys = versions.values(names, among), dense_keys(versions.keys[among])
        hints = None
        if ABSENT in versions.incoming.column_names:
            places = among - versions.existing.num_rows
            hints = versions.incoming[ABSENT].take(pa.array(places, mask=places < 0))
        merged = self._fold(values, keys, hints, latest[RECORD_KEY], conformer)
        first = first_rows(np.arange(len(among)), keys, latest.num_rows)
        is_changed = versions.is_incoming[among[first]] | rows_differ(merged.select(names), values.take(first))
        return replacing(latest, {name: merged[name] for name in [*names, DELETED]}), is_changed

    def _fold(
        self,
        rows: pa.Table,
        keys: Positions,
        hints: pa.ChunkedArray | None,
        record_keys: pa.ChunkedArray,
        conformer: RowConformer,
    ) -> pa.Table:
        """Merge each key's first version with its second, the result with its third, and so on."""
        counts = np.bincount(keys)
        starts, active = np.cumsum(counts) - counts, np.arange(len(counts))
        older, finished, finished_keys = rows.take(starts), [], []
        for depth in range(1, counts.max()):
            merged = self._call_rule(older, rows.take(starts[active] + depth), record_keys.take(active), conformer)
            if hints is not None:
                merged = keep_absent(merged, older, hints.take(starts[active] + depth))
            has_more = counts[active] > depth + 1
            finished.append(merged.filter(~has_more))
            finished_keys.append(active[~has_more])
            older, active = merged.filter(has_more).select(rows.column_names), active[has_more]
        return pa.concat_tables(finished).take(np.argsort(np.concatenate(finished_keys)))

    def _call_rule(self, older: pa.Table, newer: pa.Table, keys: pa.ChunkedArray, conformer: RowConformer) -> pa.Table:
        assert self.rule
        fixed = self.contract.partition_columns if self.contract.key_scope == "partition" else ()
        try:
            result = pa.table(self.rule.merge(older, newer))
            if missing := set(older.column_names) - set(result.column_names):
                raise DataError(f"its result lacks the column {min(missing)!r}")
            merged = conformer.conform(result, 0)
            has_same_partitions = all(merged[name].equals(newer[name]) for name in fixed)
            if not (merged[RECORD_KEY].equals(keys) and has_same_partitions):
                raise DataError("its result must have a row for each key that it was given, in the same order")
        except Exception as error:
            cause, values = (error, error.values) if isinstance(error, DataError) else (type(error).__name__, error)
            raise DataError(
                f"The merge rule {self.rule.name} failed: {cause}. Nothing was written: correct the rule.",
                values=values,
            ).with_traceback(error.__traceback__) from None
        return merged
