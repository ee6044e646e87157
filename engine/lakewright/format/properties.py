"""`hoodie.properties`, and the properties file that marks a partition."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import javaproperties
import pyarrow as pa

from lakewright.config.table import FileSizing, TableContract, validated
from lakewright.errors import ConfigError, CorruptTableError, UnsupportedTableError
from lakewright.schema.avro import avro_name, to_avro
from lakewright.schema.keys import is_composite

# The version of what we add to a table: our properties, commit metadata and side files.
_SIDE_FORMAT_KEY, _SIDE_FORMAT = "lakewright.format.version", "1"
_DELETE_MARKER = "lakewright.delete.marker"
_MAX_FILE_SIZE = "hoodie.parquet.max.file.size"
_SMALL_FILE_LIMIT = "hoodie.parquet.small.file.limit"

# Spark takes write options from this file. These keep a stock Spark writer from harming the table.
_SPARK_WRITE_OPTIONS = {
    "hoodie.metadata.enable": "false",
    "hoodie.index.type": "GLOBAL_SIMPLE",
    "hoodie.simple.index.update.partition.path": "true",
    "hoodie.write.concurrency.mode": "optimistic_concurrency_control",
    "hoodie.write.lock.provider": "org.apache.hudi.client.transaction.lock.InProcessLockProvider",
    "hoodie.cleaner.policy.failed.writes": "LAZY",
    "hoodie.write.auto.upgrade": "false",
}


def partition_metadata(partition: str, instant: str) -> bytes:
    depth = partition.count("/") + 1 if partition else 0
    return _encode({"commitTime": instant, "partitionDepth": str(depth)})


def _encode(values: Mapping[str, str]) -> bytes:
    return javaproperties.dumps(values, timestamp=False).encode("latin-1")


@dataclass(frozen=True)
class TableProperties:
    location: str
    values: Mapping[str, str]

    @classmethod
    def new(cls, location: str, schema: pa.Schema, contract: TableContract, sizing: FileSizing) -> Self:
        name = avro_name(location.rpartition("/")[2]) or "table"
        generator = "COMPLEX" if is_composite(contract) else "SIMPLE"
        values = {
            "hoodie.table.name": name,
            "hoodie.table.checksum": str(zlib.crc32(f".{name}".encode())),
            "hoodie.table.type": contract.type.upper(),
            "hoodie.table.version": str(contract.version),
            "hoodie.table.initial.version": str(contract.version),
            "hoodie.write.table.version": str(contract.version),
            "hoodie.timeline.layout.version": "2",
            "hoodie.table.timeline.timezone": "UTC",
            "hoodie.table.recordkey.fields": ",".join(contract.key),
            "hoodie.table.ordering.fields": ",".join(contract.ordering),
            "hoodie.table.partition.fields": ",".join(contract.partition_by),
            "hoodie.table.keygenerator.type": generator if contract.partition_by else "NON_PARTITION",
            "hoodie.record.merge.mode": f"{contract.merge.upper()}_ORDERING",
            "hoodie.datasource.write.hive_style_partitioning": "true",
            "hoodie.datasource.write.partitionpath.urlencode": "true",
            "hoodie.table.create.schema": to_avro(schema, name),
            _MAX_FILE_SIZE: str(int(sizing.max_file_size)),
            _SMALL_FILE_LIMIT: str(int(sizing.small_file_limit)),
            **_SPARK_WRITE_OPTIONS,
            _SIDE_FORMAT_KEY: _SIDE_FORMAT,
            _DELETE_MARKER: contract.delete_marker or "",
        }
        return cls(location, {key: value for key, value in values.items() if value})

    @classmethod
    def decode(cls, location: str, content: bytes) -> Self:
        try:
            return cls(location, javaproperties.loads(content.decode("latin-1")))
        except ValueError as error:
            raise CorruptTableError(f"{location}: hoodie.properties is damaged ({error}). Restore it.") from error

    def encode(self) -> bytes:
        return _encode(self.values)

    @property
    def name(self) -> str:
        return self._required("hoodie.table.name")

    @property
    def create_schema(self) -> str | None:
        return self.values.get("hoodie.table.create.schema")

    @cached_property
    def contract(self) -> TableContract:
        if (version := self._required("hoodie.table.version")) != "9":
            raise UnsupportedTableError(f"{self.location} is a Hudi table of version {version}; we read version 9.")
        try:
            return validated(
                TableContract,
                key=self._names("hoodie.table.recordkey.fields"),
                ordering=self._names("hoodie.table.ordering.fields"),
                partition_by=self._names("hoodie.table.partition.fields"),
                type=self._required("hoodie.table.type").lower(),
                merge=self._required("hoodie.record.merge.mode").lower().removesuffix("_ordering"),
                delete_marker=self.values.get(_DELETE_MARKER),
            )
        except ConfigError as error:
            raise UnsupportedTableError(f"{self.location} has settings that we cannot follow: {error}.") from error

    @property
    def sizing(self) -> FileSizing:
        return validated(
            FileSizing,
            max_file_size=self.values.get(_MAX_FILE_SIZE),
            small_file_limit=self.values.get(_SMALL_FILE_LIMIT),
        )

    def require_writable(self) -> None:
        """Refuse a table in which our commit would leave something stale or misplaced."""
        side_format = self.values.get(_SIDE_FORMAT_KEY)
        if side_format is None:
            raise UnsupportedTableError(
                f"{self.location} was created by another engine, so we do not change it. "
                "Create a table, and bulk_insert a scan of this one."
            )
        if side_format != _SIDE_FORMAT:
            raise UnsupportedTableError(f"{self.location} was written by a newer lakewright. Upgrade to change it.")
        if any(self.values.get(f"hoodie.table.metadata.partitions{state}") for state in ("", ".inflight")):
            raise UnsupportedTableError(
                f"{self.location} has a metadata table, which would not list our commits. "
                "Drop it by one Spark write with hoodie.metadata.enable=false, then write again."
            )

    def _names(self, key: str) -> list[str]:
        return [name.strip() for name in self.values.get(key, "").split(",") if name.strip()]

    def _required(self, key: str) -> str:
        if key not in self.values:
            raise CorruptTableError(f"{self.location}: hoodie.properties lacks {key}. Restore the file.")
        return self.values[key]
