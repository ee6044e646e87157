"""This module merges many small slices as one. A merge has a fixed cost that is far above that of a few rows."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import flat, replacing
from lakewright.read.slices import SliceReader, merge_into_base
from lakewright.schema.meta import RECORD_KEY
from lakewright.snapshot.files import FileSlice

_OWN_KEY = "lakewright.record_key"
_Numbered = tuple[int, pa.Table]  # Rows come with the number of their slice.


def rows_together(reader: SliceReader, slices: Sequence[FileSlice]) -> pa.Table | None:
    """Return the slices' live rows, or None if their files hold far more than their sizes suggest."""
    logged = [each for each in slices if each.logs]
    blocks = [(number, block) for number, each in enumerate(logged) for block in reader.log_blocks(each)]
    decoded = reader.file_reader.blocks([block for _, block in blocks])
    pruning, room = reader.where and reader.where.by_record_key, reader.memory_budget // 16

    def hold(tables: Iterable[_Numbered]) -> list[_Numbered]:
        nonlocal room
        held = []
        for number, rows in tables if room >= 0 else ():
            if (room := room - rows.get_total_buffer_size()) < 0:
                break
            held.append((number, rows))
        return held

    def bases() -> Iterator[_Numbered]:
        for number, each in enumerate(logged):
            yield from ((number, rows) for rows in (reader.file_reader.base(each.base, pruning) if each.base else ()))

    changes, stored = hold((blocks[at][0], rows) for at, rows in decoded), hold(bases())
    tables = [rows for _, rows in hold((0, rows) for each in slices if not each.logs for rows in reader.rows(each))]
    if room < 0:
        return None
    versions, base = (_with_keys_apart(reader, side) for side in (changes, stored))
    for merged in merge_into_base(versions, [base] if stored else [], reader.projection.merger, keep_order=False):
        rows = replacing(merged, {RECORD_KEY: merged[_OWN_KEY]})
        tables.append(reader.where.apply(rows) if reader.where else rows)
    names = reader.projection.schema.names
    return pa.concat_tables([rows.select(names) for rows in tables], promote_options="default")


def _with_keys_apart(reader: SliceReader, tables: list[_Numbered]) -> pa.Table:
    """Put each slice's number before its keys, since a key's versions in different slices must not meet."""
    rows = reader.concatenate([rows for _, rows in tables]).combine_chunks()
    prefixes = pa.array([str(number) for number, _ in tables], pa.string())
    prefixes = prefixes.take(np.repeat(np.arange(len(tables)), [len(rows) for _, rows in tables]))
    keys = pc.binary_join_element_wise(prefixes, flat(rows[RECORD_KEY]), " ")
    return replacing(rows, {RECORD_KEY: keys}).append_column(_OWN_KEY, rows[RECORD_KEY])
