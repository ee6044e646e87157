"""Hudi's history timeline is Parquet files with a row for each instant, of which a numbered manifest names some."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import pyarrow as pa

from lakewright.format import layout, records

VERSION_FILE = layout.join(layout.HISTORY, "_version_")

REQUESTED, COMPLETED, ACTION, METADATA, PLAN = "instantTime", "completionTime", "action", "metadata", "plan"
SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in (REQUESTED, COMPLETED, ACTION)),
        *((name, pa.binary()) for name in (METADATA, PLAN)),
        pa.field("version", pa.int32(), nullable=False),
    ]
)


class HistoryFile(NamedTuple):
    """Ten files of one level merge into one of the next."""

    name: str
    size: int

    @classmethod
    def named(cls, first: str, last: str, level: int) -> Self:
        return cls(f"{first}_{last}_{level}.parquet", 0)

    @property
    def path(self) -> str:
        return layout.join(layout.HISTORY, self.name)

    @property
    def span(self) -> tuple[str, str]:
        """Return its first and last requested time. Hudi's upgrade fills files out of order, and misnames them."""
        match = re.match(r"(\d+)_(\d+)_", self.name)
        return (match[1], match[2]) if match and match[1] <= match[2] else ("", "~")

    @property
    def level(self) -> int:
        return int(self.name.removesuffix(".parquet").rpartition("_")[2])


def manifest_path(number: int) -> str:
    return layout.join(layout.HISTORY, f"manifest_{number}")


def manifest_number(name: str) -> int | None:
    match = re.fullmatch(r"manifest_(\d+)", name, re.ASCII)
    return int(match[1]) if match else None


def encode_manifest(files: Sequence[HistoryFile]) -> bytes:
    return json.dumps({"files": [{"fileName": file.name, "fileLen": file.size} for file in files]}).encode()


def decode_manifest(content: bytes) -> list[HistoryFile]:
    with records.damage_as_value_error():
        return [HistoryFile(file["fileName"], int(file["fileLen"])) for file in json.loads(content)["files"]]
