"""This reads JSON as columns that keep their nesting, with text at every leaf. A message is one object, or no row."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from duckdb.sqltypes import VARCHAR, DuckDBPyType

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.execution.sql import BATCH_ROWS, Workspace, cause, literal, path_literal, shared_workspace
from lakewright.schema.names import check_distinct, fold
from lakewright.schema.types import MAX_NESTING
from lakewright.sources.codecs import json_text
from lakewright.sources.codecs.json_text import MAX_FIELDS
from lakewright.sources.codecs.messages import (
    Decoded,
    DecodedMessages,
    DecodeError,
    Messages,
    Problems,
    as_file,
    bisect,
    refuse,
)
from lakewright.sources.rows import MAX_REJECTED_ROWS, QUOTED, Known, RawRows, Rejected, Rows

MAX_OBJECT_BYTES = 16 * 2**20

# DuckDB describes an empty object as it does a clash of types.
_STRUCTURE = r"json_structure(regexp_replace(json, '\{\s*\}', 'null', 'g'))"

# DuckDB reads a fraction as a double, so one of over 15 digits is put in quotes first. The added last number lets
# every search end in a match: a search that failed would start again inside a string.
_LONG_FRACTION = r"-?(?:" + "|".join(rf"\d{{{n}}}\d*\.\d{{{16 - n}}}" for n in range(1, 16)) + r")\d*(?:[eE][-+]?\d+)?"
_LAST = "0." + "0" * 15
_EXACT = rf"""
    CASE WHEN regexp_matches(json, '[0-9.]{{17}}')
    THEN regexp_replace(
        json || ',{_LAST}', '((?:"(?:[^"\\]|\\.)*"|[^"])*?[:,\[]\s*)({_LONG_FRACTION})', '\1"\2"', 'g'
    )[:-{len(_LAST) + 4}]
    ELSE json END
"""


@dataclass
class _JsonStructure:
    """This records what a file holds at one path. `kinds` are "object", "array" and DuckDB's names for the scalars."""

    kinds: set[str] = field(default_factory=set)
    fields: dict[str, "_JsonStructure"] = field(default_factory=dict)
    item: "_JsonStructure | None" = None

    def add(self, structure: object, known: pa.DataType | None, depth: int) -> None:
        if depth > MAX_NESTING:
            raise DataError(f"nests over {MAX_NESTING} deep. Declare the column as a string, to keep it as JSON text.")
        if isinstance(structure, str):
            self.kinds |= {structure} - {"NULL"}
        elif known == pa.string():
            self.kinds.add("JSON")
        elif isinstance(structure, dict) and not (known and pa.types.is_map(known)):
            self.kinds.add("object")
            for name, inner in structure.items():
                self.fields.setdefault(name, _JsonStructure()).add(inner, _inner_type(known, name), depth + 1)
            if len(self.fields) > MAX_FIELDS:
                raise DataError(f"has an object with over {MAX_FIELDS:,} different keys. Declare the column as a map.")
        elif isinstance(structure, dict | list):
            self.kinds.add("map" if isinstance(structure, dict) else "array")
            self.item = self.item or _JsonStructure()
            for inner in structure.values() if isinstance(structure, dict) else structure:
                self.item.add(inner, _inner_type(known), depth + 1)

    def text_field(self, name: str) -> pa.Field:
        if self.kinds == {"object"} and self.fields:
            check_distinct(self.fields)
            return pa.field(name, pa.struct([child.text_field(inner) for inner, child in self.fields.items()]))
        if self.item and self.kinds == {"array"}:
            return pa.field(name, pa.list_(self.item.text_field("item")))
        if self.item and self.kinds == {"map"}:
            return pa.field(name, pa.map_(pa.string(), self.item.text_field("value")))
        return pa.field(name, pa.string(), metadata=QUOTED if self.kinds == {"VARCHAR"} else None)

    def keeps_json_text(self) -> bool:
        if "JSON" in self.kinds or (len(self.kinds) > 1 and bool(self.fields or self.item)):
            return True
        return any(child.keeps_json_text() for child in (*self.fields.values(), self.item) if child)


class _NotRowsError(DataError):
    """Some of the text is not JSON, or not an object."""


@contextmanager
def open_json(path: Path, config: SourceConfig, known: Known, workspace: Workspace) -> Iterator[Rows]:
    """Where each line is a row, a broken line spoils only itself."""
    try:
        rows = read_json(path, known, workspace)
    except _NotRowsError as error:
        with tempfile.NamedTemporaryFile(dir=workspace.scratch) as copy:
            if not (broken := _copy_whole_lines(path, copy.write)):
                raise error from None
            copy.flush()
            yield replace(read_json(Path(copy.name), known, workspace), unreadable=lambda: broken)
    else:
        yield rows


def _copy_whole_lines(path: Path, write: Callable[[bytes], object]) -> list[Rejected]:
    """Return the other lines; none if the fault is the whole file's, which may be unfinished or not in lines."""
    broken, whole = list[Rejected](), 0
    with path.open("rb") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_OBJECT_BYTES), b""), start=1):
            try:
                text = line.decode("utf-8-sig")
                if text.strip() and not isinstance(json.loads(text, parse_int=str), dict):
                    raise ValueError("each row is one JSON object")
            except UnicodeError:
                return []
            except (ValueError, RecursionError) as error:
                if not line.endswith(b"\n") or len(broken) > MAX_REJECTED_ROWS:
                    return []
                reason = f"not a valid row of JSON: {getattr(error, 'msg', error)}"
                broken.append(Rejected(f"line {number}", line.rstrip(b"\r\n"), reason))
            else:
                whole += bool(text.strip())
                write(text.encode())
    return broken if whole >= len(broken) else []


def read_json(path: Path, known: Known, workspace: Workspace) -> Rows:
    objects = f"""read_json_objects(
        {path_literal(path)}, format = 'auto', compression = 'uncompressed', hive_partitioning = false,
        maximum_object_size = {MAX_OBJECT_BYTES}
    )"""

    def run(query: str) -> Iterator[pa.RecordBatch]:
        with workspace.connect() as connection:
            try:
                yield from connection.sql(query).to_arrow_reader(BATCH_ROWS)
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                raise _invalid_json(error) from None

    row, row_type = _JsonStructure(), pa.struct({name: data_type for name, data_type in known.items() if data_type})
    for batch in run(f"SELECT DISTINCT json_type(json), {_STRUCTURE} FROM {objects}"):
        for kind, structure in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            if kind != "OBJECT":
                raise _NotRowsError(f"holds a value of type {kind} where a row should be. Each row is one JSON object.")
            try:
                row.add(json.loads(structure), row_type, depth=0)
            except RecursionError:
                raise DataError(f"nests over {MAX_NESTING} deep.") from None
    check_distinct(row.fields)
    schema = pa.schema([child.text_field(name) for name, child in row.fields.items()])

    # What is kept as JSON text must keep its numbers as numbers.
    verbatim = [column for column in schema if row.fields[column.name].keeps_json_text()]
    exact = [column for column in schema if column not in verbatim]
    groups = [(text, _sql_type(pa.struct(some))) for text, some in ((_EXACT, exact), ("json", verbatim)) if some]
    parts = ", ".join(f"json_transform({text}, {literal(json.dumps(str(kind)))})" for text, kind in groups)

    def batches() -> Iterator[pa.RecordBatch]:
        for batch in run(f"SELECT {parts} FROM {objects}") if parts else ():
            columns = {field.name: part.field(field.name) for part in batch.columns for field in part.type}
            yield pa.record_batch([columns[name] for name in schema.names], names=schema.names)

    raw = RawRows(lambda: (batch[0] for batch in run(f"SELECT json::VARCHAR FROM {objects}")))
    return Rows(schema, batches, is_text=True, raw=raw.at, omits_nulls=True)


def _inner_type(known: pa.DataType | None, name: str = "") -> pa.DataType | None:
    """Return the type of a struct's field, or of the items of a map or a list."""
    if known is None or not pa.types.is_nested(known):
        return None
    if pa.types.is_struct(known):
        return next((inner.type for inner in known if fold(inner.name) == fold(name)), None)
    return known.item_type if pa.types.is_map(known) else known.value_type


def _sql_type(text_type: pa.DataType) -> DuckDBPyType:
    if pa.types.is_struct(text_type):
        return duckdb.struct_type({inner.name: _sql_type(inner.type) for inner in text_type})
    if pa.types.is_map(text_type):
        return duckdb.map_type(VARCHAR, _sql_type(text_type.item_type))
    return duckdb.list_type(_sql_type(text_type.value_type)) if pa.types.is_list(text_type) else VARCHAR


def _invalid_json(error: Exception) -> DataError:
    """DuckDB's message may quote the file, so ours takes only the line from it."""
    # DuckDB names the line after the one that it was reading, and does not count empty ones.
    found = re.search(r"in (?:line|record/value) (\d+):", cause(error))
    near = f" near line {max(1, int(found[1]) - 1)}" if found else ""
    return _NotRowsError(
        f"not valid JSON{near}, or has a row of over {MAX_OBJECT_BYTES // 2**20} MiB. "
        "If the file is still being written, run again when it is done; if it is not UTF-8, set `encoding`.",
        values=cause(error),
    )


def decode_json(messages: Messages) -> DecodedMessages:
    """Read messages as the lines of a file are read, so that both give the same rows."""
    indexes, texts, problems = messages.texts()
    [kinds] = json_text.evaluate(texts, "try(json_type(j))")
    refuse(indexes, as_mask(kinds.is_null()), json_text.NOT_JSON, problems)
    refuse(indexes, _too_deep(texts), f"it nests over {MAX_NESTING} deep", problems)
    refuse(indexes, as_mask(pc.not_equal(kinds, "OBJECT").fill_null(False)), "it is not a JSON object", problems)
    good = ~np.isin(indexes, list(problems))
    objects = (texts if good.all() else texts.filter(good)).cast(pa.large_binary())
    return DecodedMessages(partial(_message_rows, objects, indexes[good]), problems, is_text=True)


def _message_rows(values: pa.Array, indexes: Positions, known: Known, problems: Problems) -> list[Decoded]:
    tables = list(bisect(indexes, partial(_read_messages, values, known), problems))
    # Halving would otherwise make thousands of columns of what is meant as a map.
    if len(tables) > 1 and len({path for _, rows in tables for path in _paths(rows.schema)}) > MAX_FIELDS:
        raise DataError(f"its messages have over {MAX_FIELDS:,} different keys. Declare the column as a map.")
    return tables


def _read_messages(values: pa.Array, known: Known, run: slice) -> pa.Table:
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
        return any(_mixes_shapes(child, _inner_type(wanted, name)) for name, child in children)
    are_lists = pa.types.is_list(values.type) and pa.types.is_list(wanted)
    return bool(are_lists and _mixes_shapes(pc.list_flatten(values), wanted.value_type))


def _paths(fields: pa.Schema | pa.StructType, prefix: str = "") -> Iterator[str]:
    for each in fields:
        yield prefix + each.name
        kind = each.type.value_type if pa.types.is_list(each.type) else each.type
        if pa.types.is_struct(kind):
            yield from _paths(kind, f"{prefix}{each.name}.")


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
