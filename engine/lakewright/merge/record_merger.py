"""A record merger is a merge rule as the writer applies it.

Readers and services know only `Precedence`. A rule that goes beyond it gives whole rows that win there.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar, Protocol

import pyarrow as pa

from lakewright.config.table import TableContract, TablePolicy
from lakewright.execution.batches import Mask
from lakewright.merge.absent import fill_absent
from lakewright.merge.key_versions import KeyVersions, MergeResult


class RowConformer(Protocol):
    """A conformer gives rows the table's columns, their record key and their delete flag."""

    @property
    def schema(self) -> pa.Schema: ...

    def conform(self, given: pa.Table, first_row: int) -> pa.Table: ...


@dataclass(frozen=True)
class RecordMerger:
    """A record merger decides what each key becomes, from its existing record and its incoming rows."""

    contract: TableContract

    # The version that the table's precedence picks is the result.
    follows_precedence: ClassVar[bool] = False
    # A result may be made of several versions, so merging needs the stored values and not only the keys.
    combines_rows: ClassVar[bool] = False
    # A row may leave any column out, even its partition's.
    takes_partial_rows: ClassVar[bool] = False
    # A delete keeps every later row out, whatever their ordering values.
    deletes_are_final: ClassVar[bool] = False
    # A row that is older than the live one is merged too, so tombstones count even for a live key.
    merges_late_rows: ClassVar[bool] = False
    # Readers pass over a late update by themselves, so it may be logged as evidence.
    may_log_late_updates: ClassVar[bool] = False
    # Another machine can run it.
    is_portable: ClassVar[bool] = True

    def merge(self, versions: KeyVersions, conformer: RowConformer) -> MergeResult:
        """Return one row for each key. By default it is the one that the table's precedence picks."""
        return versions.winners(versions.positions)

    def with_stored_values(self, versions: KeyVersions) -> KeyVersions:
        """Give the incoming rows the values that they do not carry, before they are merged."""
        return fill_absent(versions, nulls_are_absent=self.takes_partial_rows, only_winners=not self.combines_rows)

    @property
    def counts_repeats(self) -> bool:
        """Tell whether a row that is sent twice may change the table twice."""
        return False

    @property
    def deletes_keep_rows_out(self) -> bool:
        """Tell whether a row can lose to an earlier delete, which therefore needs a tombstone."""
        return self.deletes_are_final or bool(self.contract.compared)

    def record_ttl(self, policy: TablePolicy) -> timedelta | None:
        """Return how long after its commit a row or a delete takes part in merging. None is for good."""
        return None

    def latest_deletes(self, versions: KeyVersions, result: MergeResult) -> tuple[pa.Table, Mask]:
        """Return a row for each key, and which of those are deletes that may need a tombstone."""
        return result.rows, result.won & result.deleted

    def check_usable(self, location: str) -> None:
        """Raise if this process cannot merge by the rule."""
