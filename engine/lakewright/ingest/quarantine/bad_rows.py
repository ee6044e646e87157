"""This module separates a batch's good rows from its bad ones, and keeps a bad one in a form that can be replayed."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa

from lakewright.errors import DataError
from lakewright.execution.sql import BATCH_ROWS, Workspace
from lakewright.schema.cast import plain_values
from lakewright.sources.rows import NOTE_PREFIX, Known, Part, Rejected, Rows

_IS_TEXT = b"lakewright.is_text"
_DELIMITER = b"lakewright.delimiter"
# What a write says of its whole input is not true of a row that is set aside.
_ABOUT_THE_WRITE = re.compile(r" in row 1 \(counted from 1\)| Nothing was written.*")


class NewColumnError(DataError):
    """The rows have a column or a nested field that the schema lacks, and whose type must be inferred."""


class DoubtfulValueError(DataError):
    """A value can be read, but may not mean what it reads as. A few such are no sign that a source has changed."""


class BadRowsError(DataError):
    """Certain rows of a batch cannot be stored. `reasons` looks for them, and gives at least one by its index."""

    def __init__(self, reasons: Callable[[], dict[int, DataError]]) -> None:
        super().__init__("some rows cannot be stored")
        self.reasons = reasons


def convert_good_rows(
    batch: pa.RecordBatch, work: Callable[[pa.RecordBatch], pa.Table], reject: Callable[[int, DataError], None]
) -> Iterator[pa.Table]:
    """Yield what `work` makes of the good rows, in order. If its error names no row, bisecting finds the bad ones."""
    waiting = [(batch, np.arange(batch.num_rows))]
    while waiting:
        rows, indexes = waiting.pop()
        try:
            done = work(rows)
        except NewColumnError:
            raise
        except BadRowsError as error:
            good = np.ones(len(indexes), bool)
            for index, reason in sorted(error.reasons().items()):
                reject(int(indexes[index]), reason)
                good[index] = False
            assert not good.all()
            waiting += [(rows.filter(good), indexes[good])] if good.any() else []
        except DataError as error:
            if middle := len(indexes) // 2:
                waiting += [(rows[middle:], indexes[middle:]), (rows[:middle], indexes[:middle])]
            else:
                message = _ABOUT_THE_WRITE.sub("", str(error)).rstrip(".")
                reject(int(indexes[0]), DataError(message, values=error.values))
        else:
            yield done


def rejected_row(part: str, rows: Rows, index: int, row: pa.RecordBatch, error: DataError) -> Rejected:
    if rows.origin:
        return replace(rows.origin(index), reason=str(error), values=error.values)
    # A slice would bring its whole dictionary along.
    fields = [field.with_type(plain_values(values).type) for field, values in zip(row.schema, row.columns, strict=True)]
    schema = pa.schema(fields, {_IS_TEXT: b"true", _DELIMITER: rows.delimiter} if rows.is_text else None)
    row = pa.record_batch([pa.concat_arrays([plain_values(values)]) for values in row.columns], schema=schema)
    with pa.ipc.new_stream(context := pa.BufferOutputStream(), schema) as writer:
        writer.write(row)
    raw = rows.raw(index) if rows.raw else _as_json(row)
    position, is_doubtful = f"{part}: row {index + 1}", isinstance(error, DoubtfulValueError)
    return Rejected(position, raw, str(error), context.getvalue().to_pybytes(), error.values, is_doubtful)


def replayed_parts(rejected: Sequence[Rejected]) -> list[Part]:
    """Turn quarantined rows back into parts. What never was a row, such as a short line, is left out."""
    kept = [(each, pa.ipc.open_stream(each.context).read_all()) for each in rejected if each.context]
    parts = []
    for _, run in groupby(kept, key=lambda pair: pair[1].schema.serialize().to_pybytes()):
        origins, tables = zip(*run, strict=True)
        rows = pa.concat_tables(tables).combine_chunks()
        notes = rows.schema.metadata or {}
        replayed = Rows(rows.schema, partial(_batches_of, rows), _IS_TEXT in notes, origin=origins.__getitem__)
        delimiter = notes.get(_DELIMITER, b"").decode()
        replayed = replace(replayed, delimiter=delimiter, omits_nulls=replayed.is_text and not delimiter)
        parts.append(Part(origins[0].position, partial(_opened, replayed)))
    return parts


def _batches_of(rows: pa.Table) -> Iterator[pa.RecordBatch]:
    yield from rows.to_batches(BATCH_ROWS)


def _opened(rows: Rows, known: Known, workspace: Workspace) -> AbstractContextManager[Rows]:
    return nullcontext(rows)


def _as_json(row: pa.RecordBatch) -> bytes:
    def plain(value: pa.Scalar) -> object:
        try:
            return value.as_py()
        except (ValueError, OverflowError):  # a time that Python cannot hold
            return " ".join(pa.repeat(value, 1).to_string().split())

    values = {name: plain(row[name][0]) for name in row.schema.names if not name.startswith(NOTE_PREFIX)}
    return json.dumps(values, default=str, ensure_ascii=False).encode()
