"""This reads JSON as columns that keep their nesting, with text at every leaf. A message is one object, or no row."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, partial
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from duckdb.sqltypes import VARCHAR, DuckDBPyType

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions, as_mask, offsets_and_bytes
from lakewright.execution.pools import default_workers, map_ahead
from lakewright.execution.sql import BATCH_ROWS, Workspace, literal
from lakewright.schema.leaves import convert_leaves, inner_type, leaf_types
from lakewright.schema.names import check_distinct, fold
from lakewright.schema.types import MAX_NESTING
from lakewright.sources.codecs import json_layout, json_text
from lakewright.sources.codecs.json_layout import Layout, LayoutError
from lakewright.sources.codecs.json_text import MAX_FIELDS
from lakewright.sources.codecs.messages import (
    Decoded,
    DecodedMessages,
    DecodeError,
    Messages,
    Problems,
    bisect,
    refuse,
)
from lakewright.sources.rows import MAX_REJECTED_ROWS, QUOTED, Known, RawRows, Rejected, Rows

_MOST_VALUES_A_BATCH = 2**22
_MOST_WORKERS = 4  # One thread cuts the blocks, and could not keep more busy.
_REPEATS_A_KEY = "an object in it has one key twice, with different values"

# DuckDB describes an empty object as it does a clash of types.
_EMPTY_OBJECT = r"\{\s*\}"

# DuckDB reads a fraction as a double, so one of over 15 digits is put in quotes first. The added last number lets
# every search end in a match: a search that failed would start again inside a string.
_LONG_FRACTION = r"-?(?:" + "|".join(rf"\d{{{n}}}\d*\.\d{{{16 - n}}}" for n in range(1, 16)) + r")\d*(?:[eE][-+]?\d+)?"
_LAST = "0." + "0" * 15
# What is kept as JSON text must keep its numbers as numbers, so there they are marked, and lose their quotes again.
_MARK = "lakewright-number:"
_MARKED = rf'"{_MARK}([^"]*)"|^{_MARK}'


def _with_long_fractions_quoted(mark: str) -> str:
    return rf"""
        CASE WHEN regexp_matches(j, '[0-9.]{{17}}')
        THEN regexp_replace(
            j || ',{_LAST}', '((?:"(?:[^"\\]|\\.)*"|[^"])*?[:,\[]\s*)({_LONG_FRACTION})', '\1"{mark}\2"', 'g'
        )[:-{len(_LAST) + len(mark) + 4}]
        ELSE j END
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
            if any(not name or "\0" in name for name in structure):
                remedy = "Rename it. If it is nested, you may declare its column as a map or a string instead."
                raise DataError(f"has a key that is empty, or holds a NUL. {remedy}")
            for name, inner in structure.items():
                self.fields.setdefault(name, _JsonStructure()).add(inner, inner_type(known, name), depth + 1)
            if len(self.fields) > MAX_FIELDS:
                raise DataError(f"has an object with over {MAX_FIELDS:,} different keys. Declare the column as a map.")
        elif isinstance(structure, dict | list):
            self.kinds.add("map" if isinstance(structure, dict) else "array")
            self.item = self.item or _JsonStructure()
            for inner in structure.values() if isinstance(structure, dict) else structure:
                self.item.add(inner, inner_type(known), depth + 1)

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


class _RowReader:
    """This learns the columns from all the rows' texts, and then reads the texts as those columns."""

    def __init__(self, known: Known) -> None:
        self._row = _JsonStructure()
        self._known = pa.struct({name: data_type for name, data_type in known.items() if data_type})

    def examine(self, texts: pa.Array) -> tuple[list[str], Positions]:
        """Return the rows' structures, and the indexes of the texts that are no rows. Any thread may call this."""
        has_empty = re.search(_EMPTY_OBJECT.encode(), content := offsets_and_bytes(texts)[1].data)
        given = f"regexp_replace(j, '{_EMPTY_OBJECT}', 'null', 'g')" if has_empty else "j"
        [structures] = json_text.evaluate(texts, f"try(json_structure({given}))")
        is_row = as_mask(structures.is_valid()) & json_text.starts(texts, "{")
        distinct, counts = (each.to_pylist() for each in pc.value_counts(structures.filter(is_row)).flatten())
        # A structure has each key once. If the texts have no more keys than that, none is repeated.
        keys = sum(count * each.count('":') for each, count in zip(distinct, counts, strict=True))
        if json_layout.most_keys(content) != keys and len(conflicts := _with_conflicts(texts, is_row, self._known)):
            is_row[conflicts] = False
            distinct = pc.unique(structures.filter(is_row)).to_pylist()
        return distinct, np.flatnonzero(~is_row)

    def learn(self, structures: list[str]) -> None:
        for structure in structures:
            try:
                self._row.add(json.loads(structure) or {}, self._known, depth=0)
            except RecursionError:
                raise DataError(f"nests over {MAX_NESTING} deep.") from None

    @cached_property
    def schema(self) -> pa.Schema:
        check_distinct(self._row.fields)
        return pa.schema([child.text_field(name) for name, child in self._row.fields.items()])

    @cached_property
    def _sql_types(self) -> dict[str, str]:
        """Return the type of the columns whose long fractions get the mark, and that of the others."""
        groups: dict[str, list[pa.Field]] = {}
        for column in self.schema:
            groups.setdefault(_MARK * self._row.fields[column.name].keeps_json_text(), []).append(column)
        return {mark: literal(json.dumps(str(_sql_type(pa.struct(some))))) for mark, some in groups.items()}

    def runs(self, texts: pa.Array) -> Iterator[pa.Array]:
        """Cut texts into runs to `read`. A key that few rows have takes room in all of them."""
        if self.schema:
            step = min(BATCH_ROWS, _MOST_VALUES_A_BATCH // len(leaf_types(pa.struct(self.schema))) + 1)
            yield from (texts[start : start + step] for start in range(0, len(texts), step))

    def read(self, texts: pa.Array) -> pa.RecordBatch:
        is_exact = not json_layout.may_have_long_numbers(offsets_and_bytes(texts)[1])
        expressions = [
            f"json_transform({'j' if is_exact else _with_long_fractions_quoted(mark)}, {kind})"
            for mark, kind in self._sql_types.items()
        ]
        columns: dict[str, pa.Array] = {}
        for mark, part in zip(self._sql_types, json_text.evaluate(texts, *expressions), strict=True):
            values = convert_leaves(part, _unmarked) if mark and not is_exact else part
            columns |= dict(zip(values.type.names, values.flatten(), strict=True))
        return pa.record_batch([columns[name] for name in self.schema.names], names=self.schema.names)


def _unmarked(texts: pa.Array, _: object) -> pa.Array:
    return pc.replace_substring_regex(texts, _MARKED, r"\1") if pc.match_substring(texts, _MARK).true_count else texts


def _with_conflicts(texts: pa.Array, is_valid: Mask, known: pa.DataType | None) -> list[int]:
    """Return the indexes of the valid texts that give a key two values. Parsers differ on which of them counts."""
    valid = np.flatnonzero(is_valid)
    suspects = valid[json_layout.repeat_a_key(texts if is_valid.all() else texts.take(valid))]

    def has_conflict(value: object, kind: pa.DataType | None) -> bool:
        if kind == pa.string() or not isinstance(value, list | tuple):
            return False
        if isinstance(value, list):
            return any(has_conflict(item, inner_type(kind)) for item in value)
        last = dict(value)
        return any(repr(item) != repr(last[key]) or has_conflict(item, inner_type(kind, key)) for key, item in value)

    def is_conflicting(index: int) -> bool:
        try:
            return has_conflict(json.loads(texts[index].as_py(), object_pairs_hook=tuple, parse_float=Decimal), known)
        except (ValueError, RecursionError):
            return True

    return list(filter(is_conflicting, suspects.tolist()))


@contextmanager
def open_json(path: Path, config: SourceConfig, known: Known, workspace: Workspace) -> Iterator[Rows]:
    likely, other = json_layout.likely_layouts(path)
    try:
        rows = _read_file(path, likely, known)
    except LayoutError as error:
        try:
            rows = _read_file(path, other, known)
        except LayoutError:
            raise error from None
    yield rows


def _read_file(path: Path, layout: Layout, known: Known) -> Rows:
    """A broken row spoils only itself, unless most are broken, or the file stops inside it."""
    reader, rejected, bad_rows, broken_lines, count = _RowReader(known), list[Rejected](), [], list[int](), 0
    is_last_broken = False
    workers = min(default_workers(), _MOST_WORKERS, path.stat().st_size // json_layout.BLOCK_BYTES + 1)
    examined = map_ahead(lambda chunk: (chunk, reader.examine(chunk.texts)), layout(path), workers)
    for (texts, lines), (structures, bad) in examined:
        reader.learn(structures)
        bad_rows.append(bad)
        count, is_last_broken = count + len(texts), False
        for index, line, text in zip(bad.tolist(), lines[bad].tolist(), texts.take(bad).to_pylist(), strict=True):
            reason, is_broken = _flaw(text)
            rejected.append(Rejected(f"line {line}", text.encode(), reason))
            broken_lines += [line] * is_broken
            is_last_broken = is_broken and index == len(texts) - 1
        if len(rejected) > MAX_REJECTED_ROWS:
            raise LayoutError(f"has over {MAX_REJECTED_ROWS:,} bad rows. {rejected[0].position}: {rejected[0].reason}.")
    if 2 * len(broken_lines) > count:
        raise LayoutError.at(broken_lines[0])
    if is_last_broken and layout is json_layout.lines and not _ends_a_line(path):
        raise LayoutError.at(broken_lines[-1])

    def good_texts() -> Iterator[pa.Array]:
        # A file that has changed since is refused when its last row has been read.
        for (texts, _), bad in zip(layout(path), bad_rows, strict=False):
            yield texts.filter(~np.isin(np.arange(len(texts)), bad)) if len(bad) else texts

    def batches() -> Iterator[pa.RecordBatch]:
        try:
            yield from map_ahead(reader.read, (run for texts in good_texts() for run in reader.runs(texts)), workers)
        except DecodeError:
            raise DataError("changed while it was read.") from None

    raw = RawRows(good_texts)
    return Rows(reader.schema, batches, is_text=True, raw=raw.at, unreadable=lambda: rejected, omits_nulls=True)


def _flaw(text: str) -> tuple[str, bool]:
    """Say why a text is no row, and whether it is not even a whole object."""
    try:
        if not isinstance(value := json.loads(text, parse_int=str), dict):
            raise ValueError("each row is one JSON object")
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeError:
        return r"it has half of a surrogate pair, such as a lone \ud83d, which is no character", False
    except (ValueError, RecursionError) as error:
        return f"not a valid row of JSON: {getattr(error, 'msg', error)}", True
    return _REPEATS_A_KEY, False


def _ends_a_line(path: Path) -> bool:
    with path.open("rb") as stream:
        stream.seek(-1, os.SEEK_END)
        return stream.read() == b"\n"


def _sql_type(text_type: pa.DataType) -> DuckDBPyType:
    if pa.types.is_struct(text_type):
        return duckdb.struct_type({inner.name: _sql_type(inner.type) for inner in text_type})
    if pa.types.is_map(text_type):
        return duckdb.map_type(VARCHAR, _sql_type(text_type.item_type))
    return duckdb.list_type(_sql_type(text_type.value_type)) if pa.types.is_list(text_type) else VARCHAR


def decode_json(messages: Messages) -> DecodedMessages:
    """Read messages as the lines of a file are read, so that both give the same rows."""
    indexes, texts, problems = messages.texts()
    [kinds] = json_text.evaluate(texts, "try(json_type(j))")
    refuse(indexes, as_mask(kinds.is_null()), json_text.NOT_JSON, problems)
    refuse(indexes, _too_deep(texts), f"it nests over {MAX_NESTING} deep", problems)
    refuse(indexes, as_mask(pc.not_equal(kinds, "OBJECT").fill_null(False)), "it is not a JSON object", problems)
    good = ~np.isin(indexes, list(problems))
    objects = pc.ascii_ltrim_whitespace(texts if good.all() else texts.filter(good))
    return DecodedMessages(partial(_message_rows, objects, indexes[good]), problems, is_text=True)


def _message_rows(values: pa.Array, indexes: Positions, known: Known, problems: Problems) -> list[Decoded]:
    tables = list(bisect(indexes, partial(_read_messages, values, known), problems))
    # Halving would otherwise make thousands of columns of what is meant as a map.
    if len(tables) > 1 and len({path for _, rows in tables for path in _paths(rows.schema)}) > MAX_FIELDS:
        raise DataError(f"its messages have over {MAX_FIELDS:,} different keys. Declare the column as a map.")
    return tables


def _read_messages(values: pa.Array, known: Known, run: slice) -> pa.Table:
    rows = _RowReader(known)
    try:
        structures, bad = rows.examine(texts := pa.concat_arrays([values[run]]).cast(pa.string()))
        rows.learn(structures)
        if len(bad):
            raise DecodeError(_REPEATS_A_KEY)
        table = pa.Table.from_batches([rows.read(some).cast(rows.schema) for some in rows.runs(texts)], rows.schema)
    except DataError as error:
        raise DecodeError(f"it {error}".rstrip(".")) from None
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
