"""`readers` names the engines that must be able to read a table. This module knows what each of them reads."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator

from lakewright.config.table import TableType
from lakewright.config.values import one_or_many

VERSIONS = (6, 8, 9)

Reader = Literal[
    "athena", "trino", "starrocks", "daft", "hudi-rs", "glue", "glue-5.0", "glue-5.1", "emr", "emr-7.11",
    "hudi-0.14", "hudi-0.15", "hudi-1.0", "hudi-1.1", "hudi-1.2",
]  # fmt: skip
Readers = Annotated[tuple[Reader, ...], BeforeValidator(one_or_many)]


class Capabilities(NamedTuple):
    newest_version: int
    merge_on_read: Literal["snapshot", "read_optimized"] | None  # the freshest view that it has
    zoneless_times: bool = True
    null_partitions: bool = True


# A name with no release stands for every release that reads version 6.
ABILITIES: dict[Reader, Capabilities] = {
    "athena": Capabilities(6, "snapshot"),
    "trino": Capabilities(6, "read_optimized", null_partitions=False),
    "starrocks": Capabilities(6, "snapshot"),
    "daft": Capabilities(6, None),
    "hudi-rs": Capabilities(9, "snapshot", zoneless_times=False),
    "glue": Capabilities(6, "snapshot"),
    "glue-5.0": Capabilities(6, "snapshot"),
    "glue-5.1": Capabilities(8, "snapshot"),
    "emr": Capabilities(6, "snapshot"),
    "emr-7.11": Capabilities(8, "snapshot"),
    "hudi-0.14": Capabilities(6, "snapshot"),
    "hudi-0.15": Capabilities(6, "snapshot"),
    "hudi-1.0": Capabilities(8, "snapshot"),
    "hudi-1.1": Capabilities(9, "snapshot"),
    "hudi-1.2": Capabilities(9, "snapshot"),
}


def newest_version(readers: Sequence[Reader]) -> int:
    return min((ABILITIES[reader].newest_version for reader in readers), default=VERSIONS[-1])


def why_not_version(readers: Sequence[Reader], version: int) -> str | None:
    behind = [reader for reader in readers if ABILITIES[reader].newest_version < version]
    if not behind:
        return None
    return f"{_names(behind)} cannot read version {version}, and all of `readers` read {newest_version(readers)}"


def why_not_type(readers: Sequence[Reader], table_type: TableType) -> str | None:
    unable = [reader for reader in readers if ABILITIES[reader].merge_on_read is None]
    return f"{_names(unable)} cannot read merge-on-read tables" if unable and table_type == "merge_on_read" else None


def why_not_zoneless(readers: Sequence[Reader]) -> str | None:
    unable = [reader for reader in readers if not ABILITIES[reader].zoneless_times]
    return f"{_names(unable)} cannot read a timestamp with no zone" if unable else None


def read_optimized_warning(readers: Sequence[Reader], table_type: TableType) -> str | None:
    """Warn of the readers that see only the read-optimized view of such a table, if there are any."""
    lagging = [reader for reader in readers if ABILITIES[reader].merge_on_read == "read_optimized"]
    if not lagging or table_type != "merge_on_read":
        return None
    return (
        f"{_names(lagging)} will see only the read-optimized view: updates and deletes show there once they are "
        "compacted. Lower `compact_after`, or use type copy_on_write, to show them sooner."
    )


def null_partition_warning(readers: Sequence[Reader]) -> str | None:
    """Warn of the readers that get a null partition value wrong, if there are any."""
    unable = [reader for reader in readers if not ABILITIES[reader].null_partitions]
    if not unable:
        return None
    return (
        f"{_names(unable)} will give that value as the text \\N, or fail if the column is not text. "
        "Fill the column in with a `transform`."
    )


def _names(readers: Sequence[Reader]) -> str:
    return " and ".join(dict.fromkeys(readers))
