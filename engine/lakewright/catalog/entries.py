"""This module says what a catalog should hold for a table, and merges that with what it holds now."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa
from pyarrow import types

from lakewright.catalog.base import Column, Entry, Partition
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

# Each type has Hive's name, then Spark's.
_PRIMITIVES = {
    pa.bool_(): ("boolean", "boolean"),
    pa.int32(): ("int", "integer"),
    pa.int64(): ("bigint", "long"),
    pa.float32(): ("float", "float"),
    pa.float64(): ("double", "double"),
    pa.string(): ("string", "string"),
    pa.binary(): ("binary", "binary"),
    pa.date32(): ("date", "date"),
}


class TableDefinition:
    """This defines one snapshot for one catalog. `location` is the table's, as the project file gives it."""

    def __init__(self, snapshot: Snapshot, location: str, config: CatalogConfig) -> None:
        self._snapshot, self.config = snapshot, config
        self._partitioning = snapshot.properties.partitioning
        # Spark opens `path`, by the scheme that its user has set up. Athena finds nothing at an s3a location.
        self._path = location if is_url(location) else f"file:{location}"
        self.location = re.sub("^s3a:", "s3:", self._path) if config.type == "glue" else self._path

    @property
    def entries(self) -> list[Entry]:
        table_type = self._snapshot.contract.type
        data, keys = self._fields()
        for_athena = {_LISTS_BY_METADATA: "FALSE"} if self.config.type == "glue" else {}
        common = Entry(
            name="",
            location=self.location,
            columns=tuple(Column(each.name.lower(), _hive_type(each.type)) for each in data),
            partition_keys=tuple(Column(each.name.lower(), _hive_type(each.type)) for each in keys),
            input_format=_REAL_TIME if table_type == "merge_on_read" else _BASE_FILES,
            parameters={"EXTERNAL": "TRUE", **for_athena, **_spark_parameters(data, keys)},
            serde_parameters={"serialization.format": "1", "path": self._path, _READ_OPTIMIZED: "false"},
        )
        named = (replace(common, name=name) for name in self.config.names(table_type))
        return [_read_optimized(each) if each.name == f"{self.config.table}_ro" else each for each in named]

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

    def outgrown_key(self, stored: Entry) -> str | None:
        """Say which partition key has become text in our table since the catalog, which keeps its type, got it."""
        properties, wanted = self._snapshot.properties, {key.name: key.type for key in self.entries[0].partition_keys}
        for key in stored.partition_keys if properties.is_ours and not properties.adopted else ():
            if wanted.get(key.name) == "string" != key.type.lower():
                return (
                    f"The partition key {key.name} is {key.type} in the catalog, and text in the table. Drop "
                    f"{self.config.database}.{stored.name} from the catalog, and sync again."
                )
        return None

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
        is_time = column in {*self._partitioning.from_time, *conventions.time_folders}
        if value and (is_time or conventions.slashed_dates):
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


def merge_entry(wanted: Entry, stored: Entry, database: str) -> Entry:
    """Bring the stored entry up to date, or refuse one that is not this table's."""
    require_location(wanted.location, stored, database)
    if "Hoodie" not in stored.input_format and stored.parameters.get(_PROVIDER, "").lower() != "hudi":
        raise _clash(database, stored, "is not registered as a Hudi table")
    theirs, ours = ([key.name for key in entry.partition_keys] for entry in (stored, wanted))
    if theirs != ours:
        raise _clash(database, stored, f"has the partition keys {theirs}, but the table has {ours}")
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


def require_location(location: str, stored: Entry, database: str) -> None:
    if canonical_location(stored.location) != canonical_location(location):
        raise _clash(database, stored, f"points to {stored.location or 'no location'}, not to {location}")


def _clash(database: str, stored: Entry, problem: str) -> CatalogError:
    return CatalogError(f"The catalog's table {database}.{stored.name} {problem}. {_CLASH_REMEDY}")


def canonical_location(location: str) -> str:
    """Return one form for every way of writing a location."""
    location = re.sub("^s3n:", "s3:", re.sub("^file:/+", "/", location)).rstrip("/")
    return identity(location) if is_url(location) or location.startswith("/") else location


def same_columns(first: tuple[Column, ...], second: tuple[Column, ...]) -> bool:
    """Compare columns loosely: catalogs change the case of types, and Hudi puts spaces and backticks in them."""
    return list(map(_normalized, first)) == list(map(_normalized, second))


def _normalized(column: Column) -> Column:
    return Column(column.name.lower(), re.sub(r"[\s`]", "", column.type).lower())


def _read_optimized(entry: Entry) -> Entry:
    serde_parameters = {**entry.serde_parameters, _READ_OPTIMIZED: "true"}
    return replace(entry, input_format=_BASE_FILES, serde_parameters=serde_parameters)


def _spark_parameters(data: list[pa.Field], keys: list[pa.Field]) -> dict[str, str]:
    """Return the parameters by which Spark reads the table through Hudi, with its columns' exact names and types."""
    schema = json.dumps(_spark_struct([*data, *keys]), separators=(",", ":"))
    parts = [schema[start : start + _MAX_PARAMETER_LENGTH] for start in range(0, len(schema), _MAX_PARAMETER_LENGTH)]
    return {
        _PROVIDER: "hudi",
        f"{_SCHEMA}.numParts": str(len(parts)),
        **{f"{_SCHEMA}.part.{number}": part for number, part in enumerate(parts)},
        **({f"{_SCHEMA}.numPartCols": str(len(keys))} if keys else {}),
        **{f"{_SCHEMA}.partCol.{number}": key.name for number, key in enumerate(keys)},
    }


def _hive_type(kind: pa.DataType) -> str:
    if types.is_struct(kind):
        return f"struct<{','.join(f'{field.name}:{_hive_type(field.type)}' for field in kind)}>"
    if types.is_map(kind):
        return f"map<string,{_hive_type(kind.item_type)}>"
    if types.is_list(kind):
        return f"array<{_hive_type(kind.value_type)}>"
    return _primitive_names(kind)[0]


def _spark_struct(fields: Iterable[pa.Field]) -> dict[str, object]:
    listed = [{"name": f.name, "type": _spark_type(f.type), "nullable": f.nullable, "metadata": {}} for f in fields]
    return {"type": "struct", "fields": listed}


def _spark_type(kind: pa.DataType) -> object:
    if types.is_struct(kind):
        return _spark_struct(kind)
    if types.is_map(kind):
        value, nullable = _spark_type(kind.item_type), kind.item_field.nullable
        return {"type": "map", "keyType": "string", "valueType": value, "valueContainsNull": nullable}
    if types.is_list(kind):
        return {"type": "array", "elementType": _spark_type(kind.value_type), "containsNull": kind.value_field.nullable}
    return _primitive_names(kind)[1]


def _primitive_names(kind: pa.DataType) -> tuple[str, str]:
    if types.is_decimal(kind):
        name = f"decimal({kind.precision},{kind.scale})"
        return name, name
    if types.is_timestamp(kind):
        return "timestamp", "timestamp" if kind.tz else "timestamp_ntz"
    if types.is_fixed_size_binary(kind):
        return _PRIMITIVES[pa.binary()]
    if kind not in _PRIMITIVES:
        raise UnsupportedTableError(f"A catalog has no type for a column of {kind}. Cast it in the table's writer.")
    return _PRIMITIVES[kind]
