"""A dictionary or a view holds a repeated text once. This module spells such values out, a bounded batch at a time."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batch_size import BATCH_BYTES
from lakewright.schema.cast import plain_values
from lakewright.schema.leaves import convert_leaves, leaf_types

_VIEWS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def decoded(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Yield the same rows in at least one batch. None of them has a dictionary or a view, so each has its true size."""
    shared = [number for number, kind in enumerate(batch.schema.types) if any(map(_is_shared, leaf_types(kind)))]
    parts = sum(_decoded_bytes(batch.column(number)) for number in shared) // BATCH_BYTES + 1
    if parts > 1 and len(batch) > 1:
        step = max(1, len(batch) // parts)
        for start in range(0, len(batch), step):
            yield from decoded(batch.slice(start, step))
        return
    for number in shared:
        values = convert_leaves(batch.column(number), _spelt_out)
        batch = batch.set_column(number, batch.field(number).with_type(values.type), values)
    yield batch


def _is_shared(kind: pa.DataType) -> bool:
    return bool(pa.types.is_dictionary(kind) or kind in _VIEWS)


def _spelt_out(values: pa.Array, _: object) -> pa.Array:
    values = plain_values(values) if pa.types.is_dictionary(values.type) else values
    return values.cast(_VIEWS[values.type]) if values.type in _VIEWS else values


def _decoded_bytes(column: pa.Array) -> int:
    sizes = []

    def measure(values: pa.Array, _: object) -> pa.Array:
        sizes.append(pc.sum(_lengths(values)).as_py() or 0)
        return values

    convert_leaves(column, measure)
    return sum(sizes)


def _lengths(values: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(values.type):
        return _lengths(values.dictionary).take(values.indices)
    if values.type in _VIEWS and len(values):  # each view has 16 bytes, and begins with its length
        lengths = np.frombuffer(values.buffers()[1], np.int32, 4 * len(values), 16 * values.offset)[::4]
        return pc.if_else(values.is_valid(), lengths, 0)
    return pc.binary_length(values) if values.type in _TEXTS else pa.nulls(len(values), pa.int32())
