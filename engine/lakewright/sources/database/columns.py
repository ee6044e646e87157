"""A database's column is fetched and converted to the Arrow type that Debezium gives it, so that the two agree."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from lakewright.errors import DataError
from lakewright.execution.batches import offsets_and_bytes
from lakewright.schema.cast import null_mask

Convert = Callable[[pa.Array], pa.Array]

KEEP_AS_TEXT = "To keep it as text, declare it as a string under the source's `columns`"


class Column(NamedTuple):
    """A column whose `type` is not its `read_as` is read as text. The sink parses that, and quarantines bad rows."""

    name: str
    type: pa.DataType  # in the table
    read_as: pa.DataType
    selected: sa.ColumnElement[Any]
    convert: Convert | None = None  # from what is selected
    selected_as: pa.DataType | None = None  # if that is not `read_as`, and the driver cannot tell

    def converted(self, values: pa.Array) -> pa.Array:
        try:
            return (self.convert(values) if self.convert else values).cast(self.read_as)
        except pa.ArrowInvalid as error:
            raise self.misfit(error) from None

    def misfit(self, error: Exception) -> DataError:
        return DataError(f"column {self.name!r} holds a value that is no {self.type}. {KEEP_AS_TEXT}.", values=error)


def quoted(name: str) -> sa.ColumnClause[Any]:
    return sa.column(sa.quoted_name(name, True))


def binary_array(offsets: np.ndarray, data: np.ndarray, like: pa.Array) -> pa.Array:
    """Make a binary array of these buffers, which is null where `like` is."""
    buffers = [None, pa.py_buffer((offsets - offsets[0]).astype(np.int32)), pa.py_buffer(data)]
    values = pa.Array.from_buffers(pa.binary(), len(like), buffers)
    return values if (is_null := null_mask(like)) is None else pc.if_else(is_null, None, values)


def packed_bits(digits: pa.Array) -> pa.Array:
    """Turn binary digits into a number with its lowest byte first. Zeros on the left count towards its length."""
    backwards = pc.ascii_reverse(digits.fill_null(""))
    padding = pc.binary_repeat("0", -pc.binary_length(backwards).to_numpy() % 8)
    offsets, data = offsets_and_bytes(pc.binary_join_element_wise(backwards, padding, ""))
    return binary_array(offsets // 8, np.packbits(data == ord("1"), bitorder="little"), digits)


def compact_json(texts: pa.Array) -> pa.Array:
    """Remove the spaces between the tokens of JSON."""
    return pc.replace_substring_regex(texts, r'("(?:[^"\\]|\\.)*")| ', r"\1")
