"""This module reads and makes `hoodie.properties`, and the properties file that marks a partition."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, timedelta, tzinfo
from functools import cached_property, lru_cache
from typing import Any, Self

import javaproperties
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lakewright.config.conventions import Conventions
from lakewright.config.table import PolicyOptions, ServicePolicy, TableContract, TablePolicy, layered, validated
from lakewright.errors import ConfigError, CorruptTableError, UnsupportedTableError
from lakewright.format.dialects import DIALECTS, Dialect
from lakewright.format.merge_settings import UNCOMPARED_ORDERING, MergeSettings, names_in
from lakewright.schema.avro import avro_name, to_avro
from lakewright.schema.partitions import Partitioning, with_derived_columns

ADOPTED = "lakewright.adopted"
# The version of what we add to a table: our properties, commit metadata and side files.
_SIDE_FORMAT_KEY, _SIDE_FORMAT = "lakewright.format.version", "1"
DELETE_MARKER = "lakewright.delete.marker"
_MERGE = "lakewright.merge"
_STRATEGIES = "lakewright.merge.strategies"
_PARTITION_BY = "lakewright.partition.by"
_KEEP_LATE_UPDATES = "lakewright.keep.late.updates"
_LOCK_EXPIRY = "lakewright.lock.expiry.seconds"
_TTLS = {"tombstone_ttl": "lakewright.tombstone.ttl.seconds", "first_wins_ttl": "lakewright.first.wins.ttl.seconds"}
_SERVICES = "lakewright.services"
PROJECT_POLICY = "lakewright.project.policy"
UNFINISHED = "lakewright.unfinished.migration"
_INDEX = "hoodie.index.type"
_BUCKETS = "hoodie.bucket.index.num.buckets"
_MAX_FILE_SIZE = "hoodie.parquet.max.file.size"
_SMALL_FILE_LIMIT = "hoodie.parquet.small.file.limit"
_SIZES = {_MAX_FILE_SIZE: "max_file_size", _SMALL_FILE_LIMIT: "small_file_limit"}
_CONCURRENCY, _NON_BLOCKING = "hoodie.write.concurrency.mode", "NON_BLOCKING_CONCURRENCY_CONTROL"
# Spark SQL's CREATE TABLE writes an existing table's file anew, with a database's name and without these keys.
_LOST_TO_SPARK_SQL = (
    *("lakewright.", "hoodie.write.", "hoodie.cleaner.", "hoodie.payload.", "hoodie.metadata.", "hoodie.parquet."),
    *("hoodie.index.", "hoodie.simple.index.", "hoodie.bucket.", "hoodie.table.timeline.timezone"),
    "hoodie.rollback.",
)
_ROLLBACK_BY_MARKERS, _STORAGE_LOCK = "hoodie.rollback.using.markers", "StorageBasedLockProvider"


class Adopted(BaseModel):
    """This holds what `adopt` learnt of another engine's table, as one property.

    Hudi's own keys stay as they were: Spark takes write options from them, and its job must not change.
    """

    model_config = ConfigDict(frozen=True)

    version: int = 0  # the table's, since an upgrade changes how Hudi spells keys and merges rows
    key: tuple[str, ...] = ()
    ordering: tuple[str, ...] = ()
    # Over what Hudi's keys imply: `merge`, `key_scope`, `buckets`, `concurrency`.
    settings: dict[str, Any] = Field(default_factory=dict)
    conventions: Conventions = Conventions()
    options: dict[str, str] = Field(default_factory=dict)  # of the former writer, where the table recorded none
    write_refusal: str = ""  # why only services may run


def named(name: str) -> dict[str, str]:
    """Return the properties for a table's name, with the checksum by which Hudi trusts the file."""
    return {"hoodie.table.name": name, "hoodie.table.checksum": str(zlib.crc32(f".{name}".encode()))}


def partition_metadata(partition: str, instant: str) -> bytes:
    depth = partition.count("/") + 1 if partition else 0
    return _encode({"commitTime": instant, "partitionDepth": str(depth)})


def _spark_write_options(location: str, contract: TableContract) -> dict[str, str]:
    """Spark takes write options from this file. These keep a stock Spark writer from harming the table."""
    lock = DIALECTS[contract.version].spark_lock_provider(location)
    return {
        "hoodie.metadata.enable": "false",
        _CONCURRENCY: _NON_BLOCKING if contract.concurrency == "non_blocking" else "optimistic_concurrency_control",
        "hoodie.write.lock.provider": f"org.apache.hudi.client.transaction.lock.{lock}",
        "hoodie.cleaner.policy.failed.writes": "LAZY",
        "hoodie.write.auto.upgrade": "false",
        **({_ROLLBACK_BY_MARKERS: "false"} if lock == _STORAGE_LOCK else {}),
    }


def _index(contract: TableContract) -> dict[str, str]:
    if contract.buckets:
        hashed = ",".join(contract.key)
        return {_INDEX: "BUCKET", _BUCKETS: str(contract.buckets), "hoodie.bucket.index.hash.field": hashed}
    if contract.key_scope == "partition":
        return {_INDEX: "SIMPLE"}
    return {_INDEX: "GLOBAL_SIMPLE", "hoodie.simple.index.update.partition.path": "true"}


def _seconds(text: str) -> timedelta:
    return timedelta(seconds=float(text))


def _encode(values: Mapping[str, str]) -> bytes:
    return javaproperties.dumps(values, timestamp=False).encode("latin-1")


@dataclass(frozen=True)
class TableProperties:
    location: str
    values: Mapping[str, str]
    is_repaired: bool = False  # the stored file lacks some of the values

    @classmethod
    def new(cls, location: str, schema: pa.Schema, contract: TableContract, policy: TablePolicy) -> Self:
        name = avro_name(location.rpartition("/")[2]) or "table"
        services = policy.model_dump(include=set(ServicePolicy.model_fields), exclude_defaults=True)
        # Spark refuses a job whose options differ from this file's, so Hudi's own defaults are left unsaid.
        sizes = policy.model_dump(include=set(_SIZES.values()), exclude_defaults=True)
        values = {
            **named(name),
            "hoodie.table.type": contract.type.upper(),
            "hoodie.table.version": str(contract.version),
            "hoodie.table.initial.version": str(contract.version),
            "hoodie.write.table.version": str(contract.version),
            "hoodie.table.timeline.timezone": "UTC",
            "hoodie.table.recordkey.fields": ",".join(contract.key),
            "hoodie.table.partition.fields": ",".join(field.name for field in contract.partition_fields),
            **DIALECTS[contract.version].table_properties(contract),
            **_index(contract),
            "hoodie.datasource.write.hive_style_partitioning": "true",
            "hoodie.datasource.write.partitionpath.urlencode": "true",
            "hoodie.table.create.schema": to_avro(with_derived_columns(schema, contract), name),
            **{key: str(int(sizes[name])) for key, name in _SIZES.items() if name in sizes},
            **_spark_write_options(location, contract),
            "hoodie.metadata.enable": str(policy.metadata_table).lower(),
            _SIDE_FORMAT_KEY: _SIDE_FORMAT,
            DELETE_MARKER: contract.delete_marker or "",
            _MERGE: contract.merge,
            _STRATEGIES: json.dumps(contract.strategies) if contract.strategies else "",
            _PARTITION_BY: ",".join(contract.partition_by),
            _KEEP_LATE_UPDATES: "" if policy.keep_late_updates else "false",
            _LOCK_EXPIRY: str(policy.lock_expiry.total_seconds()),
            _SERVICES: json.dumps(services, default=timedelta.total_seconds) if services else "",
            **{key: str(span.total_seconds()) for name, key in _TTLS.items() if (span := getattr(policy, name))},
        }
        return cls(location, {key: value for key, value in values.items() if value})

    @classmethod
    @lru_cache(maxsize=64)  # a write reads the file several times, and parsing it is a fifth of a small one
    def decode(cls, location: str, content: bytes) -> Self:
        try:
            return cls(location, javaproperties.loads(content.decode("latin-1")))
        except ValueError as error:
            raise CorruptTableError(f"{location}: hoodie.properties is damaged ({error}). Restore it.") from error

    def encode(self) -> bytes:
        return _encode(self.values)

    @property
    def spare(self) -> bytes:
        """Return the values that Spark SQL's CREATE TABLE drops, from which `repaired` puts them back."""
        return _encode({key: value for key, value in self.values.items() if key.startswith(_LOST_TO_SPARK_SQL)})

    @property
    def may_be_stripped(self) -> bool:
        return not self.is_ours and "hoodie.database.name" in self.values

    def repaired(self, spare: bytes) -> "TableProperties":
        values = {**self.values, **self.decode(self.location, spare).values}
        return TableProperties(self.location, values | {"hoodie.write.table.version": str(self.version)}, True)

    @property
    def name(self) -> str:
        return self._required("hoodie.table.name")

    @property
    def create_schema(self) -> str | None:
        return self.values.get("hoodie.table.create.schema")

    @property
    def is_ours(self) -> bool:
        """Return whether we created it, or have adopted it."""
        return _SIDE_FORMAT_KEY in self.values

    @cached_property
    def adopted(self) -> Adopted | None:
        try:
            return Adopted.model_validate_json(self.values[ADOPTED]) if ADOPTED in self.values else None
        except ValidationError:
            raise CorruptTableError(
                f"{self.location}: {ADOPTED} in hoodie.properties is damaged. Restore the file, or delete its lines "
                "that begin with `lakewright.` and adopt the table again."
            ) from None

    def adopting(self, adopted: Adopted) -> "TableProperties":
        learnt = adopted.model_dump_json(exclude_defaults=True)
        return TableProperties(self.location, {_SIDE_FORMAT_KEY: _SIDE_FORMAT, **self.values, ADOPTED: learnt})

    @property
    def index_type(self) -> str:
        """Return Hudi's name for the index that other writers use, or an empty string if it is unknown."""
        return (self.adopted.options if self.adopted else self.values).get(_INDEX, "")

    @property
    def rolls_back_by_listing(self) -> bool:
        """Return whether Spark finds a dead write's files without its markers."""
        return self.values.get(_ROLLBACK_BY_MARKERS) == "false"

    @property
    def sharing_options(self) -> dict[str, str]:
        return _spark_write_options(self.location, self.contract) | {"hoodie.write.table.version": str(self.version)}

    @property
    def version(self) -> int:
        return int(self._required("hoodie.table.version"))

    @property
    def dialect(self) -> Dialect:
        return DIALECTS[self.version]

    @property
    def has_meta_columns(self) -> bool:
        return self.values.get("hoodie.populate.meta.fields", "true").lower() != "false"

    @property
    def zone(self) -> tzinfo | None:
        """Return the zone of instant times. None is Hudi's default: whichever the machine is in."""
        return UTC if self.values.get("hoodie.table.timeline.timezone", "").upper() == "UTC" else None

    @cached_property
    def merging(self) -> MergeSettings:
        options = self.adopted.options if self.adopted else {}
        return MergeSettings.of(self.location, self.version, {**options, **self.values})

    @cached_property
    def partitioning(self) -> Partitioning:
        by_type, by_class = (self.values.get(f"hoodie.table.keygenerator.{way}", "") for way in ("type", "class"))
        kind = (by_type or by_class).rpartition(".")[2].upper()
        # Under the custom key generator, each field may name its own: `day:TIMESTAMP`.
        fields = [entry.partition(":") for entry in names_in(self.values, "hoodie.table.partition.fields")]
        kinds = {name: (own or kind).upper() for name, _, own in fields}
        if self._is_on("hoodie.datasource.write.slash.separated.date.partitioning"):
            kinds = dict.fromkeys(kinds, "SLASHED")
        learnt = self.adopted.conventions if self.adopted and not self.adopted.write_refusal else None
        return Partitioning(
            tuple(kinds),
            literal=frozenset(name for name, own in kinds.items() if not own or own.startswith(("SIMPLE", "COMPLEX"))),
            from_time=frozenset(name for name, own in kinds.items() if own.startswith("TIMESTAMP")),
            hive_style=learnt.hive_style if learnt else self._is_on("hoodie.datasource.write.hive_style_partitioning"),
            escaped=learnt.escaped if learnt else self._is_on("hoodie.datasource.write.partitionpath.urlencode"),
            dropped=self._is_on("hoodie.datasource.write.drop.partition.columns"),
        )

    @cached_property
    def contract(self) -> TableContract:
        """It is not validated, since another engine's table may be one that we would not create."""
        on_read = self.values.get("hoodie.table.type") == "MERGE_ON_READ"
        contract = TableContract.model_construct(
            key=names_in(self.values, "hoodie.table.recordkey.fields"),
            ordering=self.merging.declared_ordering or names_in(self.values, UNCOMPARED_ORDERING),
            partition_by=names_in(self.values, _PARTITION_BY) or self.partitioning.columns,
            type="merge_on_read" if on_read else "copy_on_write",
            merge=self.values.get(_MERGE) or ("event_time" if self.merging.ordering else "commit_time"),
            strategies=json.loads(self.values.get(_STRATEGIES, "{}")),
            key_scope="table" if self.values.get(_INDEX, "").startswith("GLOBAL") else "partition",
            buckets=int(self.values[_BUCKETS]) if _BUCKETS in self.values else None,
            delete_marker=self.values.get(DELETE_MARKER),
            concurrency="non_blocking" if self.values.get(_CONCURRENCY, "").upper() == _NON_BLOCKING else "optimistic",
            version=self.version,
        )
        if adopted := self.adopted:
            learnt = {"key": adopted.key, "ordering": adopted.ordering, **adopted.settings}
            return contract.model_copy(update=learnt).under(**dict(adopted.conventions))
        if self.is_ours and int(self.values.get("hoodie.table.initial.version", 9)) < 9 <= self.version:
            return contract.under(names_single_key=False)  # an upgrade rewrites no key
        return contract

    def require_readable(self) -> None:
        """Refuse, by name, whatever would make us give wrong rows."""
        layouts = (key for key in self.values if key.startswith("hoodie.table.") and key.endswith("layout"))
        for what, found, known in [
            ("table version", self._required("hoodie.table.version"), tuple(map(str, DIALECTS))),
            ("table type", self.values.get("hoodie.table.type"), ("copy_on_write", "merge_on_read")),
            ("base file format", self.values.get("hoodie.table.base.file.format"), ("parquet",)),
            ("table format", self.values.get("hoodie.table.format"), ("native",)),
            *(("storage layout", self.values[key], ("default",)) for key in layouts),
        ]:
            if found and found.lower() not in known:
                raise UnsupportedTableError(
                    f"{self.location} has the {what} {found}, and we read only {', '.join(known)}. "
                    "Read it with the engine that wrote it, or have that engine rewrite it."
                )
        if self.values.get("hoodie.bootstrap.base.path"):
            raise UnsupportedTableError(
                f"{self.location} is a bootstrapped table, whose rows lie outside it. Have Spark rewrite it whole."
            )
        self.merging  # noqa: B018 (refuses an unknown payload class or merger)

    @property
    def policy(self) -> dict[str, Any]:
        """Return the policy that the table was created with, under what its project file last said."""
        return layered(self.initial_policy, json.loads(self.values.get(PROJECT_POLICY, "{}"), parse_float=_seconds))

    def project_policy(self, policy: TablePolicy) -> str | None:
        """Return the value of `PROJECT_POLICY` that gives the table this policy, or None if it needs none.

        It is kept apart from the initial policy, so that a setting ends when it leaves the project file.
        """
        initial = validated(TablePolicy, **self.initial_policy)
        changed = {name: value for name, value in policy if value != getattr(initial, name) and value is not None}
        changed.pop("metadata_table", None)  # A table that has one keeps it.
        return json.dumps(changed, default=timedelta.total_seconds) if changed else None

    @property
    def initial_policy(self) -> PolicyOptions:
        """Return the policy that the table was created with."""

        def span(key: str) -> timedelta | None:
            return _seconds(text) if (text := self.values.get(key)) else None

        services: PolicyOptions = json.loads(self.values.get(_SERVICES, "{}"), parse_float=_seconds)
        return services | {
            "max_file_size": self.values.get(_MAX_FILE_SIZE),
            "small_file_limit": self.values.get(_SMALL_FILE_LIMIT),
            "keep_late_updates": self.values.get(_KEEP_LATE_UPDATES) != "false",
            "tombstone_ttl": span(_TTLS["tombstone_ttl"]),
            "first_wins_ttl": span(_TTLS["first_wins_ttl"]),
            "lock_expiry": span(_LOCK_EXPIRY),
        }

    def require_finished(self) -> None:
        if UNFINISHED in self.values:
            raise ConfigError(
                f"{self.location} is the copy of a migration that has not finished, so it may lack rows. "
                "Go on using the old table. If the migration has stopped, run it again: it starts this copy afresh."
            )

    def require_writable(self) -> None:
        """Refuse a table in which our commit would leave something stale or misplaced."""
        side_format = self.values.get(_SIDE_FORMAT_KEY)
        if side_format is None:
            raise UnsupportedTableError(
                f"{self.location} was created by another engine, so we do not change it. "
                "Take it over with `lakewright adopt`, or build a copy with `lakewright migrate`."
            )
        if side_format != _SIDE_FORMAT:
            raise UnsupportedTableError(f"{self.location} was written by a newer lakewright. Upgrade to change it.")

    def require_rows_writable(self) -> None:
        if self.adopted and self.adopted.version != self.version:
            raise UnsupportedTableError(
                f"{self.location} has been moved to version {self.version} since we adopted it, so Hudi may now spell "
                "its keys or merge its rows otherwise. Run `lakewright adopt` again."
            )
        if self.adopted and self.adopted.write_refusal:
            raise UnsupportedTableError(
                f"We only run the services of {self.location}, and write no rows: {self.adopted.write_refusal}. "
                "Write with its own engine, or see what `lakewright adopt` says."
            )

    def _is_on(self, key: str) -> bool:
        return self.values.get(key, "").lower() == "true"

    def _required(self, key: str) -> str:
        if key not in self.values:
            raise CorruptTableError(f"{self.location}: hoodie.properties lacks {key}. Restore the file.")
        return self.values[key]
