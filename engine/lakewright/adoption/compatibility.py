"""Some features keep us from changing another engine's table at all, and others only from writing its rows."""

from collections.abc import Iterator
from typing import Any

from lakewright.adoption import hudi
from lakewright.config.table import TableContract
from lakewright.errors import ConfigError, DataError, UnsupportedTableError
from lakewright.format import layout
from lakewright.schema.avro import plain_avro
from lakewright.schema.meta import OPERATION, RECORD_KEY
from lakewright.schema.types import MAX_DECIMAL_DIGITS, storable_schema
from lakewright.snapshot.snapshot import Snapshot
from lakewright.storage import Storage

_BUCKET_SETTINGS = f"{layout.META}/.bucket_index"
_KEY_GENERATORS = ("SIMPLE", "COMPLEX", "TIMESTAMP", "CUSTOM", "NONPARTITION", "SQL", "SPARKSQL")
_UNWRITTEN_TYPES = ("enum", "fixed", "null", "time-millis", "time-micros", "timestamp-nanos", "local-timestamp-nanos")


def require_supported(snapshot: Snapshot, options: hudi.Options) -> None:
    """Refuse a table on which not even services can run. `options` are the table's own, with its job's."""
    if reasons := "; ".join(_unsupported_features(snapshot, options)):
        raise UnsupportedTableError(
            f"{snapshot.storage.location} cannot be adopted: {reasons}. Nothing was changed. "
            "It can be read, and `lakewright migrate` builds a copy that we can write."
        )


def _unsupported_features(snapshot: Snapshot, options: hudi.Options) -> Iterator[str]:
    if not snapshot.properties.has_meta_columns:
        yield "it has no meta columns (hoodie.populate.meta.fields=false), in which our files keep each row's key"
    if hudi.is_on(options, "hoodie.table.cdc.enabled"):
        yield "it keeps change logs (hoodie.table.cdc.enabled), which we neither write nor clean"
    if any(entry.name.endswith(".schemacommit") for entry in snapshot.storage.list(layout.SCHEMAS)):
        yield "its columns have ids (hoodie.schema.on.read.enable), which our commits would not record"
    if hudi.is_on(options, "hoodie.table.multiple.base.file.formats.enable"):
        yield "its base files may be of several formats, and we write only Parquet"
    if options.get("hoodie.index.bucket.engine", "").upper() == "CONSISTENT_HASHING" or (
        "hoodie.bucket.index.partition.expressions" in options or _has_files(snapshot.storage, _BUCKET_SETTINGS)
    ):
        yield "its buckets split, or differ by partition, and we know only a fixed number of them"
    for field in plain_avro(snapshot.avro_schema)["fields"]:
        if field["name"] == OPERATION:
            yield f"it is a changelog of Flink's, whose {OPERATION} our files would lose"
        elif kind := next(_unwritten_types(field["type"]), None):
            yield f"its column {field['name']!r} holds the Avro type {kind}, which we do not write"


def write_blockers(snapshot: Snapshot, contract: TableContract, options: hudi.Options) -> Iterator[str]:
    """Describe each reason not to write the table's rows that shows without reading a row."""
    if contract.key == (RECORD_KEY,):
        yield "it has no key columns: Hudi makes up its keys"
        return
    generator = options.get(hudi.KEY_GENERATOR_TYPE) or options.get(hudi.KEY_GENERATOR, "SIMPLE")
    name = generator.removeprefix("org.apache.hudi.keygen.").removeprefix("org.apache.spark.sql.hudi.command.")
    if "." in name or not name.replace("_", "").upper().startswith(_KEY_GENERATORS):
        generator = options.get(hudi.KEY_GENERATOR, generator)
        yield f"its keys come from the generator {generator}, whose code we do not have"
    is_hbase = options.get(hudi.INDEX, "").upper() == "HBASE"
    if index := options.get("hoodie.index.class") or ("HBASE" if is_hbase else ""):
        yield f"its index, {index}, lies outside the table and would not learn of our new keys"
    roles = (*contract.key, *contract.ordering, *contract.partition_columns)
    if nested := [name for name in roles if "." in name]:
        yield f"it is keyed, ordered or partitioned by {nested[0]}, a field inside another column"
        return
    try:
        snapshot.dialect.check_roles(storable_schema(snapshot.schema), contract)
    except (ConfigError, DataError) as error:
        problem = str(error).partition(". ")[0]
        yield problem[0].lower() + problem[1:]


def _has_files(storage: Storage, folder: str) -> bool:
    entries = storage.list(folder)
    return any(not each.is_folder or _has_files(storage, layout.join(folder, each.name)) for each in entries)


def _unwritten_types(avro: Any) -> Iterator[str]:
    if isinstance(avro, list):
        avro = next(branch for branch in avro if branch != "null")
    kind = avro.get("logicalType", avro["type"])
    if kind in _UNWRITTEN_TYPES:
        yield kind
    elif kind == "decimal" and avro["precision"] > MAX_DECIMAL_DIGITS:
        yield f"decimal({avro['precision']})"
    for inner in [*(field["type"] for field in avro.get("fields", ())), avro.get("items"), avro.get("values")]:
        yield from _unwritten_types(inner) if inner else ()
