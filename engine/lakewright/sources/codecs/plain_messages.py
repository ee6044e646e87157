"""Decodes messages that are one row each, a JSON object or an Avro record. A tombstone is no row."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.execution.sql import shared_workspace
from lakewright.schema.names import fold
from lakewright.schema.types import MAX_NESTING
from lakewright.sources.codecs import json_text
from lakewright.sources.codecs.avro.reader import AvroReader, is_framed
from lakewright.sources.codecs.json_file import MAX_FIELDS, read_json
from lakewright.sources.codecs.logical_types import WireType, to_logical
from lakewright.sources.codecs.messages import Chunk, Decoded, DecodeError, Messages, Problems, bisect, refuse
from lakewright.sources.rows import Known


@dataclass(frozen=True)
class AvroDecoder:
    reader: AvroReader

    def decode(self, messages: Messages) -> Chunk:
        problems: Problems = {}
        indexes = messages.with_values(problems)
        framed = is_framed(values := messages.values.take(indexes))
        refuse(indexes, ~framed, "it does not begin with a zero byte and a schema's id", problems)
        tables = [
            run
            for kind, places, records in self.reader.records(values.filter(framed), indexes[framed], problems)
            for run in bisect(places, partial(_avro_rows, records, kind), problems)
        ]
        return Chunk(lambda *_: tables, problems)


def _avro_rows(records: pa.StructArray, kind: WireType, run: slice) -> pa.Table:
    return pa.Table.from_struct_array(to_logical(records[run], kind))


class JsonDecoder:
    """Reads messages as the lines of a file are read, so that both give the same rows."""

    def decode(self, messages: Messages) -> Chunk:
        problems: Problems = {}
        indexes, texts = messages.texts(problems)
        [kinds] = json_text.evaluate(texts, "try(json_type(j))")
        refuse(indexes, as_mask(kinds.is_null()), json_text.NOT_JSON, problems)
        refuse(indexes, _too_deep(texts), f"it nests over {MAX_NESTING} deep", problems)
        refuse(indexes, as_mask(pc.not_equal(kinds, "OBJECT").fill_null(False)), "it is not a JSON object", problems)
        good = ~np.isin(indexes, list(problems))
        objects = (texts if good.all() else texts.filter(good)).cast(pa.large_binary())
        return Chunk(partial(self._rows, objects, indexes[good]), problems, is_text=True)

    def _rows(self, values: pa.Array, indexes: Positions, known: Known, problems: Problems) -> list[Decoded]:
        tables = list(bisect(indexes, partial(self._read, values, known), problems))
        # Halving would otherwise make thousands of columns of what is meant as a map.
        if len(tables) > 1 and len({path for _, rows in tables for path in _paths(rows.schema)}) > MAX_FIELDS:
            raise DataError(f"its messages have over {MAX_FIELDS:,} different keys. Declare the column as a map.")
        return tables

    def _read(self, values: pa.Array, known: Known, run: slice) -> pa.Table:
        lines = pc.binary_join_element_wise(values[run], pa.scalar(b"", values.type), pa.scalar(b"\n", values.type))
        with tempfile.NamedTemporaryFile(prefix="lakewright-") as file:
            file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])
            file.flush()
            try:
                rows = read_json(Path(file.name), known, shared_workspace())
                batches = [batch.cast(rows.schema) for batch in rows.batches()]
            except DataError as error:
                raise DecodeError(f"it {error}".rstrip(".")) from None
        if not rows.schema:
            raise DecodeError("it is an empty object")
        table = pa.Table.from_batches(batches, rows.schema)
        # One message with a number where the others have an object would spoil the column for them all.
        if table.num_rows > 1 and any(_mixes_shapes(table[name], known.get(fold(name))) for name in table.column_names):
            raise DecodeError("a column holds both objects and other values")
        return table


def _mixes_shapes(values: pa.ChunkedArray, wanted: pa.DataType | None) -> bool:
    if wanted is None or not pa.types.is_nested(wanted):
        return False
    if pa.types.is_string(values.type):
        return bool(pc.any(pc.match_substring_regex(values, r"^(\[|\{\s*\S+\s*\S)")).as_py())
    if pa.types.is_struct(values.type) and pa.types.is_struct(wanted):
        inner = {fold(field.name): field.type for field in wanted}
        children = zip(values.type, values.flatten(), strict=True)
        return any(_mixes_shapes(child, inner.get(fold(field.name))) for field, child in children)
    if pa.types.is_list(values.type) and pa.types.is_list(wanted):
        return _mixes_shapes(pc.list_flatten(values), wanted.value_type)
    return False


def _paths(fields: pa.Schema | pa.StructType, prefix: str = "") -> Iterator[str]:
    for field in fields:
        yield prefix + field.name
        kind = field.type.value_type if pa.types.is_list(field.type) else field.type
        if pa.types.is_struct(kind):
            yield from _paths(kind, f"{prefix}{field.name}.")


def _too_deep(texts: pa.Array) -> Mask:
    """Tell which texts nest too deep, by counting the brackets that lie outside their strings."""
    openers = pc.add(pc.count_substring(texts, "{"), pc.count_substring(texts, "["))
    deep = as_mask(pc.greater(openers, MAX_NESTING)).copy()
    if deep.any():
        bare = pc.replace_substring_regex(texts.filter(deep), r'"(?:[^"\\]|\\.)*"', "").cast(pa.large_binary())
        starts = np.concatenate([[0], np.cumsum(pc.binary_length(bare).to_numpy())])
        raw = np.frombuffer(bare.buffers()[2], np.uint8, starts[-1]) | 32  # makes each square bracket a brace
        places = np.flatnonzero((raw == ord("{")) | (raw == ord("}")))
        depths = np.concatenate([[0], np.cumsum(np.where(raw[places] == ord("{"), 1, -1))])
        owners = np.searchsorted(starts, places, side="right") - 1
        own_depths = depths[1:] - depths[np.searchsorted(places, starts[:-1])][owners]
        deep[deep] = np.bincount(owners[own_depths > MAX_NESTING], minlength=len(bare)) > 0
    return deep
