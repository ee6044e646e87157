"""Each change with its before and after images, found by comparing a file group before and after each commit.

It needs nothing from the writer. As in Spark's CDC query, a row that moves to another file group is a delete
and an insert.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import as_mask, flat, resized, rows_differ
from lakewright.execution.spool import Piece, Spool
from lakewright.format.instants import Instant
from lakewright.read.changes import Changes, Span, groups_changed_by
from lakewright.read.logs import committed_blocks
from lakewright.read.request import Request
from lakewright.read.slices import SliceReader
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, RECORD_KEY
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.timeline import Moment

INSERT, UPDATE, DELETE = "i", "u", "d"

_IDENTITY = (RECORD_KEY, COMMIT_TIME, COMMIT_SEQNO)
_BATCH_BYTES = 32 * 2**20


@dataclass(frozen=True)
class _Side:
    """A file group just before or just after a commit."""

    reader: SliceReader
    file_slice: FileSlice | None

    def rows(self, reader: SliceReader | None = None) -> Iterator[pa.Table]:
        return iter((reader or self.reader).rows(self.file_slice) if self.file_slice else ())

    def read(self, columns: Sequence[str], keys: pa.Array | None = None) -> pa.Table:
        reader = replace(self.reader, shape=self.reader.shape.only(columns))
        rows = self.rows(reader if keys is None else reader.matching(pc.field(RECORD_KEY).isin(keys)))
        return pa.concat_tables(some.select(reader.shape.names) for some in [reader.shape.schema.empty_table(), *rows])


def change_data(span: Span, request: Request) -> Changes:
    snapshot = request.snapshot
    inventory, timeline = snapshot.inventory, snapshot.timeline
    unrecorded = Moment(timeline, requested_by=span.first_recorded, without=span.first_recorded)
    if span.since < span.first_recorded and any(
        span.since < file.instant < span.first_recorded
        for group in inventory.groups
        for each in inventory.slices(group, unrecorded)
        for file in each.files
    ):
        raise snapshot.cleaned_error("that far back, as its timeline no longer records every commit")

    reader = request.with_original_times().reading(request.schema.names)
    steps: list[tuple[Instant, list[tuple[_Side, _Side]]]] = []
    for commit in span.writes:
        after = Moment(timeline, completed_by=commit.completion)
        pairs = []
        for group in sorted(groups_changed_by(timeline, commit)):
            before_side, after_side = (
                _Side(
                    replace(reader, moment=moment),
                    next(map(snapshot.checked, inventory.slices(group, moment)[-1:]), None),
                )
                for moment in (replace(after, without=commit.requested), after)
            )
            pairs.append((before_side, after_side))
        steps.append((commit, pairs))

    image = pa.struct(field.with_nullable(True) for field in request.schema)
    schema = pa.schema({"op": pa.string(), "instant": pa.string(), "before": image, "after": image})

    def read(_: Sequence[str]) -> Generator[pa.Table, None, None]:
        for commit, pairs in steps:
            differ = _Differ(commit.requested, schema, snapshot.properties.has_meta_columns)
            # A commit's deletes come first, so that replaying the changes in order leaves a moved key alive.
            with Spool(reader.memory_budget // 2) as spool:
                waiting: list[Piece] = []
                for changes in request.executor.interleave(differ.changes(*pair) for pair in pairs):
                    if changes["op"][0].as_py() == DELETE:
                        yield changes
                    else:
                        waiting += spool.put_all([changes])
                yield from (piece.load() for piece in waiting)

    return Changes(schema, read, span.until)


@dataclass(frozen=True)
class _Differ:
    instant: str
    schema: pa.Schema
    has_meta_columns: bool

    def changes(self, before: _Side, after: _Side) -> Generator[pa.Table, None, None]:
        """Tables that each have one kind of change, and at least one row."""
        if before.file_slice and after.file_slice:
            yield from (part for some in self._compared(before, after) for part in resized([some], _BATCH_BYTES))
        else:
            yield from (self._events(DELETE, rows, None) for rows in before.rows())
            yield from (self._events(INSERT, None, rows) for rows in after.rows())

    def _compared(self, before: _Side, after: _Side) -> Iterator[pa.Table]:
        keys = self._candidate_keys(before, after)
        if keys is not None and not len(keys):
            return
        # Without meta columns only the values tell an update, so all of them are compared.
        shape = before.reader.shape
        columns = [*shape.names, *_IDENTITY] if self.has_meta_columns else [*shape.stored.names]
        old, new = before.read(columns, keys), after.read(columns, keys)
        if self.has_meta_columns:
            old, new = _not_in(old, new), _not_in(new, old)
        old_keys, new_keys = flat(old[RECORD_KEY]), flat(new[RECORD_KEY])
        # A key may have several rows. Its first of each side make an update, and the rest come or go.
        partner = pc.index_in(new_keys, value_set=old_keys)
        paired = as_mask(partner.is_valid()) & (
            pc.index_in(new_keys, value_set=new_keys).to_numpy() == np.arange(len(new_keys))
        )
        partners = partner.filter(paired).to_numpy()
        gone = np.ones(len(old_keys), np.bool_)
        gone[partners] = False
        updates = self._events(UPDATE, old.take(partners), new.filter(paired))
        yield self._events(DELETE, old.filter(gone), None)
        yield updates if self.has_meta_columns else updates.filter(rows_differ(old.take(partners), new.filter(paired)))
        yield self._events(INSERT, None, new.filter(~paired))

    def _candidate_keys(self, before: _Side, after: _Side) -> pa.Array | None:
        """The keys that the commit may have changed, found cheaply. None stands for all."""
        assert before.file_slice
        assert after.file_slice
        if before.file_slice.base == after.file_slice.base:
            reader = replace(after.reader, shape=after.reader.shape.only([])).merging
            blocks = (
                b for b in committed_blocks(after.file_slice.logs, after.reader.moment) if b.instant == self.instant
            )
            found = [versions for block in blocks for versions in reader.block(block)]
        elif self.has_meta_columns:
            old, new = before.read(_IDENTITY), after.read(_IDENTITY)
            found = [_not_in(old, new), _not_in(new, old)]
        else:
            return None
        return pc.unique(pa.chunked_array([flat(rows[RECORD_KEY]) for rows in found], pa.string()))

    def _events(self, operation: str, before: pa.Table | None, after: pa.Table | None) -> pa.Table:
        kind = self.schema.field("before").type
        count = next(rows.num_rows for rows in (before, after) if rows is not None)
        images = (
            pa.nulls(count, kind)
            if rows is None
            else pa.StructArray.from_arrays([flat(rows[n]) for n in kind.names], fields=list(kind))
            for rows in (before, after)
        )
        return pa.Table.from_arrays(
            [pa.repeat(operation, count), pa.repeat(self.instant, count), *images], schema=self.schema
        )


def _not_in(rows: pa.Table, others: pa.Table) -> pa.Table:
    """A version keeps its commit time and sequence number wherever it is copied to."""
    ours, theirs = (
        flat(pc.binary_join_element_wise(*each.select(_IDENTITY).columns, "\n", null_handling="replace"))
        for each in (rows, others)
    )
    return rows.filter(pc.invert(pc.is_in(ours, value_set=theirs)))
