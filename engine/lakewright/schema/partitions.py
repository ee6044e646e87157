"""Partition paths: a row's partition columns as the folders `name=value/name=value`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.table import PartitionField, TableContract
from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions, as_mask, flat
from lakewright.schema.evolve import java_text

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


@dataclass(frozen=True, slots=True)
class Partitioning:
    """How any engine's table spells its paths."""

    columns: tuple[str, ...]
    literal: frozenset[str]  # the columns whose folder is their value
    from_time: frozenset[str]  # those whose folder is a formatted time
    hive_style: bool
    escaped: bool
    dropped: bool  # the columns are in the path alone, not in the files

    def values(self, path: str) -> dict[str, str | None]:
        """Each column's folder as text, None for the null partition. Empty if the path can be read in several ways."""
        if len(self.columns) == 1:
            folders = [path]
        elif self.hive_style:
            folders = re.split(f"/(?=(?:{'|'.join(map(re.escape, self.columns))})=)", path)
        else:
            folders = path.split("/")
        if not path or len(folders) != len(self.columns):
            return {}
        texts = (folder.removeprefix(f"{name}=") for name, folder in zip(self.columns, folders, strict=True))
        return {
            name: None if text == NULL_PARTITION else unquote(text) if self.escaped else text
            for name, text in zip(self.columns, texts, strict=True)
        }


def with_derived_columns(schema: pa.Schema, contract: TableContract) -> pa.Schema:
    return pa.schema([*schema, *((name, pa.string()) for name in contract.derived_columns)])


def partition_paths(rows: pa.Table, partition_by: Sequence[str]) -> tuple[list[str], Positions]:
    """Paths, and for each row the position of its path. Null and empty text give the same path twice."""
    paths, labels = [""], np.zeros(rows.num_rows, np.int64)
    for depth, field in enumerate(map(PartitionField.parse, partition_by)):
        column, unit = flat(rows[field.column]), field.unit
        if unit:
            column = pc.floor_temporal(_as_times(column, field.column), unit=unit)
        values = pc.dictionary_encode(column, null_encoding="encode")
        folders = [_folder(field.name, text) for text in _spelt(values.dictionary, unit).to_pylist()]
        if depth:
            pairs = pc.dictionary_encode(pa.array(labels * len(folders) + values.indices.to_numpy()))
            found = (divmod(pair, len(folders)) for pair in pairs.dictionary.to_pylist())
            paths = [f"{paths[parent]}/{folders[child]}" for parent, child in found]
            labels = pairs.indices.to_numpy().astype(np.int64)
        else:
            paths, labels = folders, values.indices.to_numpy().astype(np.int64)
    return paths, labels


def path_column(rows: pa.Table, partition_by: Sequence[str]) -> pa.Array:
    paths, labels = partition_paths(rows, partition_by)
    return pa.array(paths, pa.string()).take(labels)


def lacks_partition_value(rows: pa.Table, contract: TableContract) -> Mask:
    lacking = np.zeros(rows.num_rows, np.bool_)
    for name in contract.partition_columns:
        if rows[name].null_count:
            lacking |= as_mask(rows[name].is_null())
    return lacking


def _as_times(values: pa.Array, name: str) -> pa.Array:
    try:
        return values.cast(pa.timestamp("us"))
    except pa.ArrowInvalid as error:
        raise DataError(
            f"Partition column {name!r} holds a date too far from today to have a folder, as `infinity` is. "
            "Nothing was written: correct it, or make it null."
        ) from error


def _spelt(values: pa.Array, unit: str | None) -> pa.Array:
    if unit:
        return pc.strftime(values, TIME_FOLDERS[unit].strftime)
    if pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp("us"))  # Spark reads no zone in a folder's name
    return java_text(values) if pa.types.is_floating(values.type) else values.cast(pa.string())


def _folder(name: str, text: str | None) -> str:
    escaped = _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", text) if text else NULL_PARTITION
    if text == NULL_PARTITION:
        escaped = f"%5F{text[1:]}"  # the text itself is no null
    folder = f"{name}={escaped}"
    if len(folder.encode()) > MAX_FOLDER_BYTES:
        raise DataError(
            f"Partition column {name!r} holds {folder[len(name) + 1 :][:40]!r}…, too long for a folder's name "
            f"({MAX_FOLDER_BYTES} bytes). Shorten it, or partition by another column."
        )
    return folder
