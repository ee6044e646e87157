"""Decodes messages that are one JSON object each. A tombstone is no row."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.execution.sql import shared_workspace
from lakewright.schema.names import fold
from lakewright.schema.types import MAX_NESTING
from lakewright.sources.codecs import json_text
from lakewright.sources.codecs.json_file import MAX_FIELDS, inner_type, read_json
from lakewright.sources.codecs.messages import Chunk, Decoded, DecodeError, Messages, Problems, as_file, bisect, refuse
from lakewright.sources.rows import Known


class JsonDecoder:
    """Reads messages as the lines of a file are read, so that both give the same rows."""

    def decode(self, messages: Messages) -> Chunk:
        indexes, texts, problems = messages.texts()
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
        with as_file(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()], "it ") as path:
            rows = read_json(path, known, shared_workspace())
            table = pa.Table.from_batches([batch.cast(rows.schema) for batch in rows.batches()], rows.schema)
        if not rows.schema:
            raise DecodeError("it is an empty object")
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
        children = zip(values.type.names, values.flatten(), strict=True)
        return any(_mixes_shapes(child, inner_type(wanted, name)) for name, child in children)
    are_lists = pa.types.is_list(values.type) and pa.types.is_list(wanted)
    return bool(are_lists and _mixes_shapes(pc.list_flatten(values), wanted.value_type))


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
