"""A user names a partition by its values as they are typed, such as `zone=America/New_York`, or by its folder."""

import re
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import ConfigError, DataError
from lakewright.schema.partitions import NULL_PARTITION, escape, partition_paths
from lakewright.snapshot.snapshot import Snapshot


class NamedPartition(NamedTuple):
    """Null and empty text share a folder. `empty` and `null` have the text columns that the name gives as each."""

    path: str
    empty: tuple[str, ...] = ()
    null: tuple[str, ...] = ()

    @property
    def has_empty_texts(self) -> pc.Expression:
        """This holds for the rows that have empty text wherever the name has."""
        condition = pc.scalar(True)
        for name in self.empty:
            condition &= pc.field(name) == ""
        return condition


def named_partition(name: str, snapshot: Snapshot) -> NamedPartition:
    """Refuse a name that this table cannot have. A partition that merely does not exist has no rows."""
    partitioning, as_stored = snapshot.properties.partitioning, name.strip("/")
    columns = partitioning.columns
    if not columns:
        if as_stored:
            raise ConfigError(f"The table has no partitions, so none is called {name!r}. Leave `partitions` out.")
        return NamedPartition("")
    readings = []
    if as_stored and as_stored.startswith(f"{columns[0]}=") == partitioning.hive_style:
        readings = [_as_typed(text, snapshot) for text in (name.lstrip("/"), as_stored)]
        readings = list(dict.fromkeys([*readings, _as_typed(as_stored, snapshot, as_stored)]))
    safe = [each for each in readings if not {"", ".", ".."} & set(each.path.split("/"))]
    # Some texts have two readings, such as `a%2Fb`. The first that exists counts.
    if len(readings) > 1 and (found := next((each for each in safe if snapshot.storage.list(each.path)), None)):
        return found
    if not safe or ".." in as_stored.split("/"):
        example = "/".join(f"{column}=VALUE" if partitioning.hive_style else column.upper() for column in columns)
        raise ConfigError(f"{name!r} is not a partition path of this table. Write it as {example!r}.")
    return safe[0]


def _as_typed(name: str, snapshot: Snapshot, path: str | None = None) -> NamedPartition:
    """Read a name's values, and unless the `path` is given, build it from them."""
    partitioning = snapshot.properties.partitioning
    columns = partitioning.columns
    if partitioning.hive_style:
        texts, rest = [], name
        for column, following in zip(columns, [*columns[1:], None], strict=True):
            text, *more = re.split(f"/(?={re.escape(following)}=)", rest, maxsplit=1) if following else [rest]
            texts.append(text.removeprefix(f"{column}="))
            if not more:
                break
            rest = more[0]
    else:
        texts = name.split("/", len(columns) - 1)
    values = dict(zip(columns, texts, strict=False))
    shared = [column for column in values if column in columns_with_empty_text(snapshot)]
    empty, null = (tuple(column for column in shared if values[column] == text) for text in ("", NULL_PARTITION))
    return NamedPartition(path or "/".join(_folder(*pair, snapshot) for pair in values.items()), empty, null)


def columns_with_empty_text(snapshot: Snapshot) -> list[str]:
    """Return the partition columns in which empty text and null are two values that share one folder."""
    partitioning, schema = snapshot.properties.partitioning, snapshot.schema
    stored = () if partitioning.dropped else (name for name in partitioning.columns if name in schema.names)
    return [name for name in stored if name in partitioning.literal and schema.field(name).type == pa.string()]


def _folder(column: str, text: str, snapshot: Snapshot) -> str:
    partitioning, schema = snapshot.properties.partitioning, snapshot.schema
    is_literal = column in partitioning.literal and column in schema.names and snapshot.properties.is_ours
    if is_literal and (kind := schema.field(column).type) != pa.string():
        # A number or a time has several spellings, of which its folder has one. A time with no zone is in UTC.
        for parsed_as in (kind, pa.timestamp("us")) if pa.types.is_timestamp(kind) else (kind,):
            with suppress(pa.ArrowException, DataError):
                rows = pa.table({column: pa.array([text]).cast(parsed_as).cast(kind)})
                return partition_paths(rows, [column], snapshot.contract.conventions)[0][0]
    value = (escape(text) if partitioning.escaped else text) or NULL_PARTITION
    return f"{column}={value}" if partitioning.hive_style else value
