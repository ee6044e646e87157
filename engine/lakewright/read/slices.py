"""Merges a file slice: its logs among themselves first, as Hudi does, then into the streaming base file."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import as_mask, flat
from lakewright.merge.rules import MergeRule, rule_of
from lakewright.read.files import FileReader
from lakewright.schema.meta import DELETED, RECORD_KEY, nullable, with_meta_columns
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.storage import Storage


@dataclass(frozen=True)
class SliceReader:
    """Reads some columns of a table's slices. It holds no snapshot, so a task can carry it."""

    storage: Storage
    stored: pa.Schema
    columns: tuple[str, ...]
    rule: MergeRule

    @classmethod
    def of(cls, snapshot: Snapshot, columns: Sequence[str]) -> Self:
        stored = nullable(with_meta_columns(snapshot.schema))
        return cls(snapshot.storage, stored, tuple(columns), rule_of(snapshot.contract))

    @property
    def merging(self) -> FileReader:
        """Reads the columns that were asked for, and those that a merge needs."""
        return FileReader(
            self.storage, self._select([*self.columns, RECORD_KEY, *self.rule.ordering]), self.rule.ordering
        )

    def rows(self, file_slice: FileSlice, changes: pa.Table | None = None) -> Generator[pa.Table, None, None]:
        """The slice's live rows, after `changes` if given. They may have more columns than were asked for."""
        if file_slice.base and not file_slice.logs and changes is None:
            yield from FileReader(self.storage, self._select(self.columns)).base(file_slice.base)
            return
        changes = self.merged_logs(file_slice) if changes is None else changes
        base = self.merging.base(file_slice.base) if file_slice.base else ()
        yield from _apply(changes.select([*self.merging.columns.names, DELETED]), base, self.rule)

    def merged_logs(self, file_slice: FileSlice) -> pa.Table:
        """One version for each key in the slice's logs, deletes included."""
        reader = self.merging
        empty = reader.columns.append(pa.field(DELETED, pa.bool_())).empty_table()
        versions = pa.concat_tables([empty, *(block for log in file_slice.logs for block in reader.log(log))])
        keys = pc.dictionary_encode(flat(versions[RECORD_KEY]))
        return versions.take(self.rule.winners(versions, keys.indices.to_numpy(), len(keys.dictionary)))

    def _select(self, names: Iterable[str]) -> pa.Schema:
        return pa.schema(self.stored.field(name) for name in dict.fromkeys(names))


def _apply(changes: pa.Table, base: Iterable[pa.Table], rule: MergeRule) -> Generator[pa.Table, None, None]:
    """Put each change in the place of its key's row, so that the file keeps its order. New keys come last."""
    changes = changes.combine_chunks()
    keys, deleted = flat(changes[RECORD_KEY]), as_mask(changes[DELETED])
    compared = [*rule.ordering, DELETED]
    unmatched = np.ones(changes.num_rows, np.bool_)
    for rows in base:
        found = pc.index_in(flat(rows[RECORD_KEY]), value_set=keys)
        targets = np.flatnonzero(as_mask(found.is_valid()))
        sources = found.drop_null().to_numpy()
        unmatched[sources] = False
        pairs = pa.concat_tables([rows.select(compared).take(targets), changes.select(compared).take(sources)])
        won = rule.winners(pairs, np.tile(np.arange(len(targets)), 2), len(targets)) >= len(targets)
        if won.any():
            targets, sources = targets[won], sources[won]
            order = np.arange(rows.num_rows)
            order[targets] = np.where(deleted[sources], -1, rows.num_rows + np.arange(len(targets)))
            rows = pa.concat_tables([rows, changes.take(sources)]).take(order[order >= 0])
        yield rows
    if (new := unmatched & ~deleted).any():
        yield changes.filter(new)
