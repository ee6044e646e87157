"""This module sizes the batches of a reader that counts only rows, by the bytes that the rows take once decoded.

A file's own sizes say little of that, because a dictionary stores a repeated text once.
"""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

BATCH_BYTES = 16 * 2**20
SAMPLE_ROWS = 8

# Later rows may be far wider than the first, so few are read at once, and narrow ones are joined afterwards.
_MOST_ROWS_A_READ = 8_192
_MOST_ROWS_JOINED = 131_072


def rows_to_read(row_bytes: float) -> int:
    return max(1, min(_MOST_ROWS_A_READ, int(BATCH_BYTES / (row_bytes + 1))))


def parquet_rows_to_read(file: pq.ParquetFile) -> int:
    """Go by the widest row group as it is stored, and by the first rows as they are decoded."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    widths = [group.total_byte_size / max(1, group.num_rows) for group in groups]
    if file.metadata.num_rows > SAMPLE_ROWS:
        first = next(number for number in range(file.num_row_groups) if file.metadata.row_group(number).num_rows)
        widths.append(next(file.iter_batches(SAMPLE_ROWS, [first], use_threads=False)).nbytes / SAMPLE_ROWS)
    return rows_to_read(max(widths, default=0))


def joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join small batches into those of `BATCH_BYTES`, or fewer if their rows are narrow."""
    held, nbytes, rows = list[pa.RecordBatch](), 0, 0
    for batch in batches:
        size = batch.get_total_buffer_size()
        if held and (nbytes + size > BATCH_BYTES or rows >= _MOST_ROWS_JOINED):
            whole, held, nbytes, rows = _as_one(held), [], 0, 0
            yield whole
        held.append(batch)
        nbytes, rows = nbytes + size, rows + batch.num_rows
    if held:
        yield _as_one(held)


def _as_one(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
