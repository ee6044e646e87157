"""This module builds record keys, which are a row's key columns as the text that Hudi's key generators give."""

import re
from collections.abc import Sequence
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.config.conventions import TimeSpelling
from lakewright.config.table import TableContract
from lakewright.errors import DataError
from lakewright.schema.meta import PARTITION_PATH, RECORD_KEY

MAX_KEY_BYTES = 16_384

_LONGEST_BOUND = 128
_EMPTY, _NULL = "__empty__", "__null__"


class KeyBounds:
    """This tracks the lowest and highest value of each key column in the rows seen so far."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._bounds: dict[str, list[pa.Scalar]] = {name: [] for name in columns}

    def including(self, rows: pa.Table) -> Self:
        for name, bounds in self._bounds.items():
            bounds += pc.min_max(rows[name]).values()
        return self

    def as_text(self) -> dict[str, list[str]]:
        """Return each column's bounds, except where they are long, to keep commits small."""
        texts = {name: _extremes(bounds) for name, bounds in self._bounds.items() if bounds}
        return {name: pair for name, pair in texts.items() if pair and max(map(len, pair)) <= _LONGEST_BOUND}


def _extremes(bounds: list[pa.Scalar]) -> list[str]:
    """Return the lowest and highest bound. Python's text sorts as Arrow's does, and is quicker for so few."""
    if bounds[0].type == pa.string() or types.is_integer(bounds[0].type):
        values = [bound.as_py() for bound in bounds if bound.is_valid]
        return [str(min(values)), str(max(values))] if values else []
    return list(as_text(pa.array(list(pc.min_max(pa.array(bounds)).values()))).to_pylist())


def bounds_hold_for_text(bounds: Sequence[str]) -> bool:
    """Another engine may have made a column of integers text since its bounds were taken, and text sorts otherwise."""
    lowest, highest = bounds
    are_integers = lowest.removeprefix("-").isdecimal() and highest.removeprefix("-").isdecimal()
    return not are_integers or (len(lowest) == len(highest) and not lowest.startswith("-"))


def is_composite(contract: TableContract) -> bool:
    """Return whether keys read `a:1,b:2`, with their columns' names."""
    return len(contract.key) > 1 or contract.names_single_key


def identities(rows: pa.Table, contract: TableContract) -> pa.ChunkedArray:
    """Return what no two live rows share: the record key, and the partition if keys are unique only in one."""
    if contract.key_scope == "table":
        return rows[RECORD_KEY]
    return pc.binary_join_element_wise(rows[PARTITION_PATH], rows[RECORD_KEY], "\n")


def format_keys(
    rows: pa.Table, columns: Sequence[str], composite: bool, times: TimeSpelling = "number"
) -> pa.ChunkedArray:
    """Build record keys from key columns, as `1` or, if `composite`, as `a:1,b:2`."""
    if not composite:
        return as_text(rows[columns[0]], times)
    parts = []
    for position, name in enumerate(columns):
        text = as_text(rows[name], times)
        if types.is_string(rows[name].type):
            text = pc.if_else(pc.equal(text, ""), _EMPTY, text)
        parts += [f"{',' if position else ''}{name}:", text.fill_null(_NULL)]
    return pc.binary_join_element_wise(*parts, "")


def key_parts(keys: pa.ChunkedArray, columns: Sequence[str]) -> dict[str, pa.ChunkedArray]:
    """Split record keys into each key column's text. A single column's may or may not begin with its name."""
    if len(columns) == 1:
        return {columns[0]: pc.replace_substring_regex(keys, f"^{re.escape(columns[0])}:", "")}
    pattern = ",".join(f"{re.escape(name)}:(?P<part{number}>.*?)" for number, name in enumerate(columns))
    parts = pc.extract_regex(keys, f"(?s)^{pattern}$").flatten()
    texts = (pc.if_else(pc.equal(text, _NULL), None, pc.if_else(pc.equal(text, _EMPTY), "", text)) for text in parts)
    return dict(zip(columns, texts, strict=True))


def record_keys(rows: pa.Table, contract: TableContract) -> pa.ChunkedArray:
    """Build and check the keys of rows that are to be written. The key columns must hold no nulls."""
    keys = format_keys(rows, contract.key, is_composite(contract), contract.conventions.key_times)
    for position, name in enumerate(contract.key):
        if is_composite(contract) and types.is_string(rows[name].type):
            _refuse_ambiguous(keys, rows[name], name, contract.key[position + 1 : position + 2])
    lengths = pc.min_max(pc.binary_length(keys)).as_py()
    if lengths["min"] == 0:
        raise DataError(f"Key column {contract.key[0]!r} holds empty text, which Hudi takes for no key. Fill it in.")
    if (lengths["max"] or 0) > MAX_KEY_BYTES:
        raise DataError(f"A key is {lengths['max']} bytes long; the limit is {MAX_KEY_BYTES}. Key on a hash of it.")
    return keys


def as_text(values: pa.ChunkedArray, times: TimeSpelling = "number") -> pa.ChunkedArray:
    """Return values as Hudi writes them in a key or a folder's name."""
    if not types.is_timestamp(values.type):
        return values.cast(pa.string())
    if times == "number":
        return values.cast(pa.int64()).cast(pa.string())
    if times == "padded":
        return values.cast(pa.timestamp("us")).cast(pa.string())  # Spark reads no zone in a folder's name.
    millis = values.cast(pa.timestamp("ms"), safe=False).cast(pa.string())
    return pc.replace_substring_regex(millis, r"(\.\d+?)0*$", r"\1")


def from_text(texts: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """Undo `as_text`. Raise ArrowInvalid for text that is no value of `kind`."""
    return (texts.cast(pa.int64()) if types.is_timestamp(kind) else texts).cast(kind)


def _refuse_ambiguous(keys: pa.ChunkedArray, text: pa.ChunkedArray, name: str, next_columns: tuple[str, ...]) -> None:
    """Hudi escapes nothing in a composite key, so these values could spell another row's key."""
    ambiguous = pc.is_in(text, pa.array([_EMPTY, _NULL]))
    for next_name in next_columns:
        ambiguous = pc.or_(ambiguous, pc.match_substring(text, f",{next_name}:"))
    if len(found := text.filter(ambiguous)):
        raise DataError(
            f"Key column {name!r} holds a value with which two different keys would be stored alike. "
            "Change that value, or key the table on other columns.",
            values=f"{found[0].as_py()!r}, stored as {keys.filter(ambiguous)[0].as_py()!r}",
        )
