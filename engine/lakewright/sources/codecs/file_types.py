"""This module gives the types of Parquet and ORC that Hudi lacks the forms that they have from Avro and Debezium."""

import re
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import DataError
from lakewright.execution.batch_size import joined
from lakewright.execution.batches import flat, offsets_and_bytes
from lakewright.schema.decoding import decoded
from lakewright.schema.leaves import convert_leaves, leaf_types
from lakewright.schema.names import fold
from lakewright.schema.types import MAX_DECIMAL_DIGITS
from lakewright.sources.codecs.legacy_calendar import LegacyCalendar
from lakewright.sources.rows import Known, Rows

_Rows = TypeVar("_Rows", pa.Table, pa.RecordBatch)

_UUID_DIGITS = np.flatnonzero(np.frombuffer(b"00000000-0000-0000-0000-000000000000", np.uint8) != ord("-"))


@dataclass(frozen=True, slots=True)
class FileTypes:
    """This converts one file's batches."""

    known: Known = field(default_factory=dict)
    query: str = ""  # a column that the source's transform names keeps its type, for the query to convert
    calendar: LegacyCalendar = field(default_factory=LegacyCalendar)
    int96_columns: Set[str] = frozenset()

    def rows(self, schema: pa.Schema, batches: Callable[[], Iterator[pa.RecordBatch]]) -> Rows:
        """`batches` gives small batches, which are joined once their size is known."""
        [empty] = decoded(pa.record_batch([pa.nulls(0, kind) for kind in schema.types], schema=schema))
        is_plain = empty.schema == schema

        def read() -> Iterator[pa.RecordBatch]:
            return map(self._converted, joined(batches() if is_plain else chain.from_iterable(map(decoded, batches()))))

        return Rows(self._converted(empty).schema, read, is_text=False)

    def _converted(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for number, column in enumerate(batch.schema):
            values = given = batch.column(number)
            _check_text(values, column.name)
            if self.calendar.dates or self.calendar.int96:
                is_int96 = column.name in self.int96_columns
                values = convert_leaves(values, partial(_in_our_calendar, self.calendar, is_int96))
            if _needs_converting(column.type) and not self._is_in_query(column.name):
                try:
                    values = convert_leaves(values, _storable, self.known.get(fold(column.name)))
                except pa.ArrowInvalid as error:
                    cause = "a time that is finer than a microsecond or too long, or a map's key that is no text"
                    remedy = "Convert it in a `transform`."
                    raise DataError(f"column {column.name!r} has {cause}. {remedy}", values=error) from None
            if values is not given:
                batch = batch.set_column(number, column.with_type(values.type), values)
        return batch

    def _is_in_query(self, name: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", self.query, re.IGNORECASE))


def with_storable_uuids(rows: _Rows, known: Known) -> _Rows:
    for number, column in enumerate(rows.schema):
        if pa.uuid() in leaf_types(column.type):
            values = convert_leaves(flat(rows[number]), _storable, known.get(fold(column.name)))
            rows = rows.set_column(number, column.name, values)
    return rows


def _check_text(values: pa.Array, name: str) -> None:
    """The readers of Parquet and ORC trust that text is UTF-8, and the table's readers would fail on any other."""
    is_ascii = values.type == pa.string() and offsets_and_bytes(values)[1].max(initial=0) < 128
    try:
        if not is_ascii and any(kind in (pa.string(), pa.large_string()) for kind in leaf_types(values.type)):
            values.validate(full=True)
    except pa.ArrowInvalid:
        raise DataError(f"column {name!r} has text that is not UTF-8. Write it in UTF-8, or as binary.") from None


def _in_our_calendar(calendar: LegacyCalendar, is_int96: bool, values: pa.Array, _: object) -> pa.Array:
    return calendar.convert(values, is_int96)


def _needs_converting(kind: pa.DataType) -> bool:
    if pa.types.is_map(kind) and kind.key_type != pa.string():
        return True
    if kind.num_fields:
        return any(_needs_converting(kind.field(number).type) for number in range(kind.num_fields))
    return kind in (pa.uuid(), pa.float16()) or _is_span(kind) or _is_too_wide(kind)


def _is_span(kind: pa.DataType) -> bool:
    return bool(pa.types.is_time(kind) or pa.types.is_duration(kind))


def _is_too_wide(kind: pa.DataType) -> bool:
    return bool(pa.types.is_decimal(kind) and kind.precision > MAX_DECIMAL_DIGITS)


def _storable(values: pa.Array, known: pa.DataType | None) -> pa.Array:
    kind, wants_text = values.type, known == pa.string()
    if kind == pa.uuid():
        return values.storage if known == pa.binary() else uuids_as_text(values.storage)
    if kind == pa.float16():
        return values.cast(pa.float32())
    if _is_span(kind) and not (wants_text and pa.types.is_time(kind)):
        return values.cast(pa.time64("us") if pa.types.is_time(kind) else pa.duration("us")).view(pa.int64())
    if _is_too_wide(kind) and known is not None and not wants_text:
        return values
    is_key = wants_text and (pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or kind == pa.binary())
    return values.cast(pa.string()) if is_key or _is_too_wide(kind) else values


def uuids_as_text(values: pa.Array) -> pa.Array:
    """Spell values of 16 bytes as every database does."""
    raw = memoryview(values.buffers()[1] or b"")[16 * values.offset :][: 16 * len(values)]
    letters = np.full((len(values), 36), ord("-"), np.uint8)
    letters[:, _UUID_DIGITS] = np.frombuffer(raw.hex().encode(), np.uint8).reshape(-1, 32)
    texts = pa.Array.from_buffers(pa.binary(36), len(values), [None, pa.py_buffer(letters)])
    return pc.if_else(values.is_valid(), texts.cast(pa.binary()).cast(pa.string()), None)
