"""This prepare step applies a change log to a table. It is the only way from `cdc` into a write."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.cdc.apply import ChangeApplier
from lakewright.cdc.backfill import Backfill
from lakewright.cdc.origins import LOAD, REPLAY, refuse_moved_keys, stored_origins
from lakewright.cdc.truncate import Truncation
from lakewright.cdc.unchanged import refresh_unavailable
from lakewright.config.source import POSITION
from lakewright.context import TableContext
from lakewright.errors import ContractError
from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.execution.spill import SpillStore
from lakewright.merge.record_merger import RecordMerger
from lakewright.merge.registry import record_merger
from lakewright.schema.hints import ORIGIN
from lakewright.snapshot.snapshot import Snapshot
from lakewright.write.prepare import MergeHooks, Prepared
from lakewright.write.stage import Chunk


@dataclass(frozen=True)
class ChangeLog:
    """This is a `PrepareStep`. `Table.upsert` explains its settings."""

    context: TableContext
    backfill: Backfill | None = None
    truncate_below: int = 0
    tombstone_all_deletes: bool = False

    def check_schema(self, schema: pa.Schema) -> None:
        if self.truncate_below and POSITION not in schema.names:
            raise ContractError(f"{self.context.storage.location} has no column {POSITION}, by which to truncate it.")

    def __call__(self, snapshot: Snapshot, chunks: Sequence[Chunk], spill: SpillStore) -> Prepared:
        truncation = Truncation(snapshot, self.truncate_below)
        # Nothing is older than an initial load, so its deletes have nothing to keep out.
        tombstone_all = self.tombstone_all_deletes and not (self.backfill and self.backfill.is_load)
        executor, budget = self.context.executor, self.context.policy.memory_budget
        return Prepared(
            hooks=_Hooks(record_merger(snapshot.contract), self.backfill, truncation.watermark, tombstone_all),
            replacement=ChangeApplier(executor, budget, snapshot, spill, truncation, self.backfill).apply(chunks),
            check_concurrent=truncation.check_concurrent,
            contributions=[truncation.contribute],
        )


@dataclass(frozen=True)
class _Hooks(MergeHooks):
    merger: RecordMerger
    backfill: Backfill | None
    watermark: int
    tombstone_all_deletes: bool

    @property
    def arrives_now(self) -> bool:
        return self.backfill is None

    def before_merge(self, rows: pa.Table, entries: pa.Table) -> tuple[pa.Table, pa.Table]:
        return self.backfill.resolve(rows, entries, self.merger) if self.backfill else (rows, rows[:0])

    def check_keys(self, rows: pa.Table, keys: Positions, entries: pa.Table, entry_keys: Positions) -> None:
        if ORIGIN in rows.column_names and not self.backfill:
            refuse_moved_keys(rows, keys, entries, entry_keys)

    def after_combining(self, rows: pa.Table) -> pa.Table:
        return refresh_unavailable(rows)

    def choose_tombstones(self, deletes: pa.Table, needed: Mask) -> Mask:
        chosen = needed | self.tombstone_all_deletes
        if self.watermark:  # it keeps lower rows out by itself
            chosen &= ~as_mask(pc.less(deletes[POSITION], self.watermark).fill_null(False))
        return chosen

    def arrived_earlier(self, written: pa.Table) -> bool:
        return bool(np.isin(stored_origins(written), (LOAD, REPLAY)).any())
