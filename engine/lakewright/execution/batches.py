"""This module cuts and groups Arrow tables, without looking at single rows from Python."""

from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Positions = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]

# Arrow's cost for each chunk of a column is about that of this many rows.
_LEAST_ROWS_APART = 1024


def flat(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return one array, copied only if the column has several chunks."""
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def as_mask(column: pa.Array | pa.ChunkedArray) -> Mask:
    return np.asarray(flat(column).to_numpy(zero_copy_only=False), dtype=np.bool_)


def all_false(count: int) -> pa.Array:
    """This is faster than `pa.repeat`, which sets one bit at a time."""
    return pa.Array.from_buffers(pa.bool_(), count, [None, pa.py_buffer(bytes((count + 7) // 8))])


def offsets_and_bytes(texts: pa.Array) -> tuple[Positions, NDArray[np.uint8]]:
    """Return the buffers of a `string` or `binary` array. The bytes begin at the first offset."""
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(texts) + 1, texts.offset * 4)
    return offsets, np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]


def grouped(rows: pa.Table, labels: Positions) -> tuple[pa.Table, Positions, Positions]:
    """Sort rows by a non-negative label each. Also return the labels that occur, and the bounds of their rows."""
    counts = np.bincount(labels)
    present = np.flatnonzero(counts)
    bounds = np.concatenate([[0], np.cumsum(counts[present])])
    if len(present) <= 1 or not (labels[1:] < labels[:-1]).any():
        return rows, present, bounds
    if 1 < len(batches := rows.to_batches()) <= rows.num_rows // (len(present) * _LEAST_ROWS_APART):
        # A batch at a time stays in the processor's cache, and spares the copy that joins them.
        parts = np.split(labels, np.cumsum([batch.num_rows for batch in batches[:-1]]))
        each = (grouped(pa.Table.from_batches([batch]), part) for batch, part in zip(batches, parts, strict=True))
        pieces = [(label, some[ends[n] : ends[n + 1]]) for some, its, ends in each for n, label in enumerate(its)]
        return pa.concat_tables(piece for _, piece in sorted(pieces, key=itemgetter(0))), present, bounds
    # On up to 16 bits NumPy's stable sort is a radix sort.
    keys = labels.astype(np.min_scalar_type(len(counts)))
    return pc.take(rows, np.argsort(keys, kind="stable"), boundscheck=False), present, bounds


def cut(rows: pa.Table, nbytes: int) -> Iterator[pa.Table]:
    """Resize one table that is most likely small enough. An exact size is slow to find."""
    return iter([rows]) if rows.num_rows and rows.get_total_buffer_size() < nbytes else resized([rows], nbytes)


def resized(tables: Iterable[pa.Table], nbytes: int) -> Iterator[pa.Table]:
    """Yield the same rows in tables of about `nbytes`: small ones are joined, and large ones cut."""
    held: list[pa.Table] = []
    held_bytes = 0
    for table in tables:
        if not table.num_rows:
            continue
        row_bytes = max(1.0, table.nbytes / table.num_rows)
        while table.num_rows:
            part = table.slice(0, int((nbytes - held_bytes) / row_bytes) + 1)
            table = table.slice(part.num_rows)
            held.append(part)
            held_bytes += int(part.num_rows * row_bytes)
            if held_bytes >= nbytes:
                yield pa.concat_tables(held, promote_options="default")
                held, held_bytes = [], 0
    if held:
        yield pa.concat_tables(held, promote_options="default")


def take_from(tables: Iterable[pa.Table], rows: Positions) -> Iterator[pa.Table]:
    """Yield the rows with these numbers, which ascend and count through all the tables."""
    first = 0
    for table in tables:
        start, end = np.searchsorted(rows, [first, first + table.num_rows])
        if start < end:
            yield table.take(rows[start:end] - first)
        first += table.num_rows


def if_within(nbytes: int, tables: Iterable[pa.Table]) -> list[pa.Table] | None:
    """Return the tables, unless they are larger than that. A file's size says little of how large its rows are."""
    taken = []
    for rows in tables:
        if (nbytes := nbytes - rows.get_total_buffer_size()) < 0:
            return None
        taken.append(rows)
    return taken


def replacing(rows: pa.Table, columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> pa.Table:
    for name, values in columns.items():
        rows = rows.set_column(rows.schema.get_field_index(name), name, values)
    return rows


def rows_differ(ours: pa.Table, theirs: pa.Table) -> Mask:
    """Compare two tables of one schema, row by row."""
    import polars as pl  # Arrow cannot compare nested values. Slow to import, and rarely needed.

    left, right = (pl.DataFrame(rows).to_struct() for rows in (ours, theirs))
    return np.asarray(left.ne_missing(right).to_numpy(), np.bool_)
