"""Hudi 1.0.2 cannot read a slice whose logs have a delete with no ordering value, and then a row of that key.

Spark logs such deletes. So in version 8, a write that brings one's key back has that slice compacted first. So does
one that changes a stored row with a null ordering value, with which Spark cannot merge a log.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import flat
from lakewright.execution.spill import Piece
from lakewright.merge.precedence import unordered_deletes
from lakewright.read.slices import SliceReader
from lakewright.schema.meta import DELETED, RECORD_KEY
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup


class CompactFirstError(Exception):
    """These file groups must be compacted before the write is attempted again. It never reaches the user."""

    def __init__(self, groups: set[FileGroup]) -> None:
        self.groups = groups


def refuse_unreadable_logs(
    snapshot: Snapshot,
    slices: Sequence[FileSlice],
    changes: Mapping[int, Sequence[Piece]],
    unordered: Set[int],
    memory_budget: int,
) -> None:
    """`changes` and `unordered` number the slices. In the latter, a change meets a row with no ordering value."""
    if groups := {slices[number].group for number in unordered if slices[number].logs}:
        raise CompactFirstError(groups)  # only a slice with no logs is rewritten by a write
    if snapshot.dialect.reads_row_after_unordered_delete:
        return
    reader = SliceReader.of(snapshot, [RECORD_KEY], memory_budget)
    if groups := {slices[n].group for n, pieces in changes.items() if _revives(reader, slices[n], pieces)}:
        raise CompactFirstError(groups)


def _revives(reader: SliceReader, file_slice: FileSlice, pieces: Sequence[Piece]) -> bool:
    ordering = reader.projection.merger.rule.ordering
    theirs = replace(file_slice, logs=tuple(log for log in file_slice.logs if not log.is_ours))
    logged = reader.log_versions(theirs) if ordering else ()
    deletes = [flat(rows[RECORD_KEY].filter(unordered_deletes(rows, ordering))) for rows in logged]
    if not len(deleted_keys := pa.chunked_array(deletes, pa.string())):
        return False
    changes = (piece.load() for piece in pieces)
    revivals = (pc.and_not(pc.is_in(rows[RECORD_KEY], flat(deleted_keys)), rows[DELETED]) for rows in changes)
    return any(pc.any(each).as_py() for each in revivals)
