"""`readers` names the engines that must be able to read a table. This module knows what each of them reads."""

from collections.abc import Container, Sequence
from typing import Literal

from lakewright.config.table import TableType
from lakewright.config.values import OneOrMany

VERSIONS = (6, 8, 9)

Reader = Literal[
    "athena", "trino", "starrocks", "daft", "hudi-rs", "glue", "glue-5.0", "glue-5.1", "emr", "emr-7.11",
    "hudi-0.14", "hudi-0.15", "hudi-1.0", "hudi-1.1", "hudi-1.2",
]  # fmt: skip
Readers = OneOrMany[Reader]

# Any other reader stops at version 6. A name with no release stands for every release that reads that version.
_NEWEST_VERSIONS = {"glue-5.1": 8, "emr-7.11": 8, "hudi-1.0": 8, "hudi-rs": 9, "hudi-1.1": 9, "hudi-1.2": 9}
_NO_MERGE_ON_READ = {"daft"}
_ONLY_READ_OPTIMIZED = {"trino"}
_NO_ZONELESS_TIMES = {"hudi-rs"}
_NO_NULL_PARTITIONS = {"trino"}


def newest_version(readers: Sequence[Reader]) -> int:
    return min((_NEWEST_VERSIONS.get(reader, 6) for reader in readers), default=VERSIONS[-1])


def why_not_version(readers: Sequence[Reader], version: int) -> str | None:
    if behind := _names(readers, [reader for reader in readers if newest_version([reader]) < version]):
        return f"{behind} cannot read version {version}, and all of `readers` read {newest_version(readers)}"
    return None


def why_not_type(readers: Sequence[Reader], table_type: TableType) -> str | None:
    unable = _names(readers, _NO_MERGE_ON_READ)
    return f"{unable} cannot read merge-on-read tables" if unable and table_type == "merge_on_read" else None


def why_not_zoneless(readers: Sequence[Reader]) -> str | None:
    unable = _names(readers, _NO_ZONELESS_TIMES)
    return f"{unable} cannot read a timestamp with no zone" if unable else None


def sees_only_base_files(readers: Sequence[Reader]) -> bool:
    return not _ONLY_READ_OPTIMIZED.isdisjoint(readers)


def read_optimized_warning(readers: Sequence[Reader], table_type: TableType) -> str | None:
    lagging = _names(readers, _ONLY_READ_OPTIMIZED)
    harm = "will see only the read-optimized view: updates and deletes show there once they are compacted"
    remedy = "Lower `compact_after`, or use type copy_on_write, to show them sooner."
    return f"{lagging} {harm}. {remedy}" if lagging and table_type == "merge_on_read" else None


def null_partition_warning(readers: Sequence[Reader]) -> str | None:
    unable = _names(readers, _NO_NULL_PARTITIONS)
    harm = "will give that value as the text \\N, or fail if the column is not text"
    return f"{unable} {harm}. Fill the column in with a `transform`." if unable else None


def _names(readers: Sequence[Reader], among: Container[str]) -> str:
    return " and ".join(reader for reader in dict.fromkeys(readers) if reader in among)
