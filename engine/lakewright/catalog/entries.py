"""This module says what a catalog should hold for a table, and merges that with what it holds now."""

import re
from dataclasses import replace

import pyarrow as pa

from lakewright.catalog.base import Column, Entry, Partition
from lakewright.catalog.types import hive_type, spark_schema
from lakewright.config.catalog import CatalogConfig
from lakewright.config.location import identity, is_url
from lakewright.errors import CatalogError, UnsupportedTableError
from lakewright.schema.meta import META_COLUMNS
from lakewright.schema.partitions import NULL_PARTITION, with_derived_columns
from lakewright.snapshot.snapshot import Snapshot

SERDE = "org.apache.hadoop.hive.ql.io.parquet.serde.ParquetHiveSerDe"
OUTPUT_FORMAT = "org.apache.hadoop.hive.ql.io.parquet.MapredParquetOutputFormat"

_BASE_FILES = "org.apache.hudi.hadoop.HoodieParquetInputFormat"
_REAL_TIME = "org.apache.hudi.hadoop.realtime.HoodieParquetRealtimeInputFormat"
_READ_OPTIMIZED = "hoodie.query.as.ro.table"
_LISTS_BY_METADATA = "hudi.metadata-listing-enabled"
_PROVIDER = "spark.sql.sources.provider"
_SCHEMA = "spark.sql.sources.schema"
_MAX_PARAMETER_LENGTH = 4000  # in a Hive metastore's own database
_CLASH_REMEDY = "It was left alone. Drop it from the catalog, or give this table another name with `catalog.table`."


class TableDefinition:
    """This defines one snapshot for one catalog. `location` is the table's, as the project file gives it."""

    def __init__(self, snapshot: Snapshot, location: str, config: CatalogConfig) -> None:
        self._snapshot, self._config = snapshot, config
        self._partitioning = snapshot.properties.partitioning
        # Spark opens `path`, by the scheme that its user has set up. Athena finds nothing at an s3a location.
        self._path = location if is_url(location) else f"file:{location}"
        self.location = re.sub("^s3a:", "s3:", self._path) if config.type == "glue" else self._path

    @property
    def entries(self) -> list[Entry]:
        table_type = self._snapshot.contract.type
        data, keys = self._fields()
        for_athena = {_LISTS_BY_METADATA: "FALSE"} if self._config.type == "glue" else {}
        common = Entry(
            name="",
            location=self.location,
            columns=tuple(map(_column, data)),
            partition_keys=tuple(map(_column, keys)),
            input_format=_REAL_TIME if table_type == "merge_on_read" else _BASE_FILES,
            parameters={"EXTERNAL": "TRUE", **for_athena, **_spark_parameters(data, keys)},
            serde_parameters={"serialization.format": "1", "path": self._path, _READ_OPTIMIZED: "false"},
        )
        named = (replace(common, name=name) for name in self._config.names(table_type))
        return [_read_optimized(each) if each.name == f"{self._config.table}_ro" else each for each in named]

    @property
    def progress(self) -> dict[str, str]:
        """Return the parameters from which a sync by Hudi itself would go on."""
        commits = self._snapshot.timeline.commits.values()
        if not commits:
            return {}
        return {
            "last_commit_time_sync": max(commit.requested for commit in commits),
            "last_commit_completion_time_sync": max(commit.last_time for commit in commits),
        }

    def partition(self, path: str) -> Partition:
        partitioning = self._partitioning
        values = partitioning.values(path)
        if not values:
            raise UnsupportedTableError(
                f"The folder {path!r} does not give one value for each of {', '.join(partitioning.columns)}, so no "
                "catalog can name it. Rebuild the table with `lakewright migrate`."
            )
        return Partition(tuple(self._catalog_value(*each) for each in values.items()), f"{self.location}/{path}")

    def has_unambiguous_values(self, path: str) -> bool:
        """Tell whether Hudi's own sync is sure to have registered this folder under the same values as ours."""
        return "%" not in path and path.count("/") < len(self._partitioning.columns)

    def _catalog_value(self, column: str, value: str | None) -> str:
        if value == NULL_PARTITION:
            return f"%5F{value[1:]}"  # the text itself, which must not take the null partition's place
        conventions = self._snapshot.contract.conventions
        if value and (
            conventions.slashed_dates or column in {*self._partitioning.from_time, *conventions.time_folders}
        ):
            return value.replace("/", "-")  # as Hudi names a day's folders
        return value or NULL_PARTITION

    def _fields(self) -> tuple[list[pa.Field], list[pa.Field]]:
        """Return the data columns and the partition keys."""
        snapshot, partitioning = self._snapshot, self._partitioning
        meta = [pa.field(name, pa.string()) for name in META_COLUMNS] if snapshot.properties.has_meta_columns else []
        fields = {field.name: field for field in (*meta, *with_derived_columns(snapshot.schema, snapshot.contract))}
        keys = []
        for name in partitioning.columns:
            field = fields.pop(name, None)
            keys.append(field if field is not None and name in partitioning.literal else pa.field(name, pa.string()))
        return list(fields.values()), keys


def merge_entry(wanted: Entry, stored: Entry, title: str) -> Entry:
    """Bring the stored entry up to date, or refuse one that is not this table's. `title` names it in errors."""
    require_location(wanted.location, stored, title)
    if "Hoodie" not in stored.input_format and stored.parameters.get(_PROVIDER, "").lower() != "hudi":
        raise CatalogError(f"{title} is not registered as a Hudi table. {_CLASH_REMEDY}")
    theirs, ours = ([key.name for key in entry.partition_keys] for entry in (stored, wanted))
    if theirs != ours:
        raise CatalogError(f"{title} has the partition keys {theirs}, but the table has {ours}. {_CLASH_REMEDY}")
    # Hudi can give the plain name to the read-optimized view, and its readers count on that.
    if stored.serde_parameters.get(_READ_OPTIMIZED) == "true" and not wanted.name.endswith("_rt"):
        wanted = _read_optimized(wanted)
    kept = {name: value for name, value in stored.parameters.items() if not name.startswith(_SCHEMA)}
    users_choice = {name: value for name, value in kept.items() if name == _LISTS_BY_METADATA}  # the user's to turn on
    return replace(
        wanted,
        partition_keys=stored.partition_keys,  # a Hive metastore lets nobody change them
        parameters={**kept, **wanted.parameters, **users_choice},
        serde_parameters={**stored.serde_parameters, **wanted.serde_parameters},
        stored=stored.stored,
    )


def require_location(location: str, stored: Entry, title: str) -> None:
    if canonical_location(stored.location) != canonical_location(location):
        raise CatalogError(f"{title} points to {stored.location or 'no location'}, not to {location}. {_CLASH_REMEDY}")


def canonical_location(location: str) -> str:
    """Return one form for every way of writing a location."""
    location = re.sub("^s3n:", "s3:", re.sub("^file:/+", "/", location)).rstrip("/")
    return identity(location) if is_url(location) or location.startswith("/") else location


def same_columns(first: tuple[Column, ...], second: tuple[Column, ...]) -> bool:
    """Compare columns loosely: catalogs change the case of types, and Hudi puts spaces and backticks in them."""
    return list(map(_normalized, first)) == list(map(_normalized, second))


def _normalized(column: Column) -> Column:
    return Column(column.name.lower(), re.sub(r"[\s`]", "", column.type).lower())


def _column(field: pa.Field) -> Column:
    return Column(field.name.lower(), hive_type(field.type))


def _read_optimized(entry: Entry) -> Entry:
    return replace(
        entry, input_format=_BASE_FILES, serde_parameters={**entry.serde_parameters, _READ_OPTIMIZED: "true"}
    )


def _spark_parameters(data: list[pa.Field], keys: list[pa.Field]) -> dict[str, str]:
    """Return the parameters by which Spark reads the table through Hudi, with its columns' exact names and types."""
    schema = spark_schema([*data, *keys])
    parts = [schema[start : start + _MAX_PARAMETER_LENGTH] for start in range(0, len(schema), _MAX_PARAMETER_LENGTH)]
    return {
        _PROVIDER: "hudi",
        f"{_SCHEMA}.numParts": str(len(parts)),
        **{f"{_SCHEMA}.part.{number}": part for number, part in enumerate(parts)},
        **({f"{_SCHEMA}.numPartCols": str(len(keys))} if keys else {}),
        **{f"{_SCHEMA}.partCol.{number}": key.name for number, key in enumerate(keys)},
    }
