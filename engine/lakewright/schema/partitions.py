"""This module builds a row's partition path, as the folders `name=value/name=value` or as its table has them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.conventions import Conventions
from lakewright.config.table import PartitionField, TableContract
from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions, as_mask, flat
from lakewright.schema.evolve import java_text
from lakewright.schema.joda import time_folders
from lakewright.schema.keys import as_text
from lakewright.schema.meta import PARTITION_PATH, RECORD_KEY

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
MAX_FOLDER_BYTES = 255


class TimeFolder(NamedTuple):
    strftime: str
    longest: timedelta


TIME_FOLDERS = {
    "year": TimeFolder("%Y", timedelta(days=366)),
    "month": TimeFolder("%Y-%m", timedelta(days=31)),
    "day": TimeFolder("%Y-%m-%d", timedelta(days=1)),
    "hour": TimeFolder("%Y-%m-%d-%H", timedelta(hours=1)),
}

_ESCAPED = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\[\\\]^{]""")
_UNSAFE = re.compile(r"^\.{0,2}\Z|^\.hoodie|[\x00-\x1f\x7f]")


@dataclass(frozen=True, slots=True)
class Partitioning:
    """This describes how a table, of any engine, builds its partition paths."""

    columns: tuple[str, ...]
    literal: frozenset[str]  # The folder of each of these columns is its value.
    from_time: frozenset[str]  # The folder of each of these is a formatted time.
    hive_style: bool
    escaped: bool
    dropped: bool  # If this is true, the columns are in the path alone, and not in the files.

    def values(self, path: str) -> dict[str, str | None]:
        """Return each column's text, with None for null. A path that can be read in several ways gives nothing."""
        if len(self.columns) == 1:
            folders = [path]
        elif self.hive_style:
            folders = re.split(f"/(?=(?:{'|'.join(map(re.escape, self.columns))})=)", path)
        else:
            folders = path.split("/")
        if not path or len(folders) != len(self.columns):
            return {}
        texts = {name: folder.removeprefix(f"{name}=") for name, folder in zip(self.columns, folders, strict=True)}
        unescape = unquote if self.escaped else str
        return {name: None if text == NULL_PARTITION else unescape(text) for name, text in texts.items()}


def escape(value: str) -> str:
    """Escape a value for a folder's name, as Hive does."""
    return _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", value)


def with_derived_columns(schema: pa.Schema, contract: TableContract) -> pa.Schema:
    return pa.schema([*schema, *((name, pa.string()) for name in contract.derived_columns)])


def stored_columns(schema: pa.Schema, contract: TableContract) -> pa.Schema:
    """Return the columns that a data file has."""
    dropped = contract.conventions.dropped_columns
    return pa.schema(field for field in with_derived_columns(schema, contract) if field.name not in dropped)


def partition_paths(
    rows: pa.Table, partition_by: Sequence[str], conventions: Conventions
) -> tuple[list[str], Positions]:
    """Return the rows' paths, and each row's position among them. Null and empty text give one path twice."""
    paths, path_numbers = [""], np.zeros(rows.num_rows, np.int64)
    for depth, field in enumerate(map(PartitionField.parse, partition_by)):
        values = _folder_values(rows, field, conventions)
        texts = values.dictionary.to_pylist()
        folders = [_folder(field.name, text, conventions, len(partition_by) == 1) for text in texts]
        if depth:
            values = pc.dictionary_encode(pa.array(path_numbers * len(folders) + values.indices.to_numpy()))
            pairs = (divmod(pair, len(folders)) for pair in values.dictionary.to_pylist())
            folders = [f"{paths[parent]}/{folders[child]}" for parent, child in pairs]
        paths, path_numbers = folders, values.indices.to_numpy().astype(np.int64)
    return paths, path_numbers


def path_column(rows: pa.Table, partition_by: Sequence[str], conventions: Conventions) -> pa.Array:
    paths, path_numbers = partition_paths(rows, partition_by, conventions)
    return pa.array(paths, pa.string()).take(path_numbers)


def lacks_partition_value(rows: pa.Table, contract: TableContract) -> Mask:
    lacking = np.zeros(rows.num_rows, np.bool_)
    for name in contract.partition_columns:
        if rows[name].null_count:
            lacking |= as_mask(rows[name].is_null())
    return lacking


def _folder_values(rows: pa.Table, field: PartitionField, conventions: Conventions) -> pa.DictionaryArray:
    column = flat(rows[field.column])
    if rule := conventions.time_folders.get(field.column):
        refusal = f"Partition column {field.column!r} gives no folder: {{}}. Nothing was written: correct it."
        if not rule.pattern:
            raise DataError(refusal.format("the key generator's output.dateformat is not known"))
        try:
            return time_folders(column, rule)
        except pa.ArrowInvalid as error:
            raise DataError(refusal.format("a value is not a valid time"), values=error) from None
        except ValueError as error:
            raise DataError(refusal.format(error)) from None
    if field.unit:
        try:
            column = pc.floor_temporal(column.cast(pa.timestamp("us")), unit=field.unit)
        except pa.ArrowInvalid:
            raise DataError(
                f"Partition column {field.column!r} holds a date too far from today to have a folder, as `infinity` "
                "is. Nothing was written: correct it, or make it null."
            ) from None
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    values = encoded.dictionary
    if field.unit:
        texts = pc.strftime(values, TIME_FOLDERS[field.unit].strftime)
    else:
        texts = java_text(values) if pa.types.is_floating(values.type) else as_text(values, conventions.folder_times)
    return pa.DictionaryArray.from_arrays(encoded.indices, texts)


def _folder(name: str, text: str | None, conventions: Conventions, is_alone: bool) -> str:
    value = text or NULL_PARTITION
    if conventions.escaped:
        value = escape(value)
    if text == NULL_PARTITION and conventions.escapes_null_name:
        value = f"%5F{text[1:]}"  # This text must not be read back as null.
    if conventions.slashed_dates and is_alone:
        value = value.replace("-", "/")
    folder = f"{name}={value}" if conventions.hive_style else value
    parts = folder.split("/")
    if max(len(part.encode()) for part in parts) > MAX_FOLDER_BYTES:
        raise DataError(
            f"Partition column {name!r} holds a value too long for a folder's name "
            f"({MAX_FOLDER_BYTES} bytes). Shorten it, or partition by another column.",
            values=f"{value[:40]!r}…",
        )
    # Where the path alone holds the values, a slash would also shift them to other columns.
    is_ambiguous = len(parts) > 1 and len(conventions.dropped_columns) > 1
    if is_ambiguous or any(map(_UNSAFE.search, parts)):
        raise DataError(
            f"Partition column {name!r} holds a value which this table would use as a path, and no safe one. "
            "Nothing was written: correct it, or migrate the table, whose copy escapes such values.",
            values=repr(text),
        )
    return folder


def unplaced_delete_error(stored: pa.Table, contract: TableContract) -> DataError:
    """The first of the `stored` rows has the key of a delete that came with no partition value."""
    return DataError(
        "A delete has a null partition value, but its key is in another partition, and keys are unique only within "
        f"a partition here. Nothing was written: give deletes their {', '.join(contract.partition_columns)} (in "
        "Postgres, with REPLICA IDENTITY FULL), or migrate the table to key_scope 'table'.",
        values=f"key {stored[RECORD_KEY][0].as_py()!r} in {stored[PARTITION_PATH][0].as_py()!r}",
    )
