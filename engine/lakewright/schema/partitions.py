"""Partition paths: a row's partition columns as the folders `name=value/name=value`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import DataError
from lakewright.execution.batches import Positions, flat

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
MAX_FOLDER_BYTES = 255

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


def partition_paths(rows: pa.Table, columns: Sequence[str]) -> tuple[list[str], Positions]:
    """The distinct paths of these rows, and for each row the position of its path."""
    paths, labels = [""], np.zeros(rows.num_rows, np.int64)
    for depth, name in enumerate(columns):
        values = pc.dictionary_encode(flat(rows[name]), null_encoding="encode")
        folders = [_folder(name, text) for text in values.dictionary.cast(pa.string()).to_pylist()]
        if depth:
            pairs = pc.dictionary_encode(pa.array(labels * len(folders) + values.indices.to_numpy()))
            found = (divmod(pair, len(folders)) for pair in pairs.dictionary.to_pylist())
            paths = [f"{paths[parent]}/{folders[child]}" for parent, child in found]
            labels = pairs.indices.to_numpy().astype(np.int64)
        else:
            paths, labels = folders, values.indices.to_numpy().astype(np.int64)
    return paths, labels


def _folder(name: str, text: str | None) -> str:
    escaped = _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", text) if text else NULL_PARTITION
    folder = f"{name}={escaped}"
    if len(folder.encode()) > MAX_FOLDER_BYTES:
        raise DataError(
            f"Partition column {name!r} holds {folder[len(name) + 1 :][:40]!r}…, too long for a folder's name "
            f"({MAX_FOLDER_BYTES} bytes). Shorten it, or partition by another column."
        )
    return folder
