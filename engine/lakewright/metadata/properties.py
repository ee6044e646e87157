"""This reads and changes what a table's properties say of its metadata table, and makes the metadata table's own."""

from lakewright.format.merge_settings import names_in
from lakewright.format.properties import TableProperties, named

FILES = "files"

_ENABLED = "hoodie.metadata.enable"
_BUILT, _BEING_BUILT = "hoodie.table.metadata.partitions", "hoodie.table.metadata.partitions.inflight"
_DEFINITIONS = "hoodie.table.index.defs.path"

# Changes to a table's properties, in which None removes a key.
_ABSENT: dict[str, str | None] = dict.fromkeys([_BUILT, _BEING_BUILT, _DEFINITIONS])
FILES_ALONE: dict[str, str | None] = _ABSENT | {_BUILT: FILES}


def has_metadata_table(properties: TableProperties) -> bool:
    return FILES in names_in(properties.values, _BUILT)


def wants_metadata_table(properties: TableProperties) -> bool:
    return has_metadata_table(properties) or properties.values.get(_ENABLED, "").lower() == "true"


def enabling(properties: TableProperties) -> dict[str, str | None]:
    """Return the changes that enable it, unbuilt. On our tables they stop Spark building statistics that we drop."""
    kinds = () if properties.adopted else ("column", "partition")
    statistics = (f"hoodie.metadata.index.{kind}.stats.enable" for kind in kinds)
    return _ABSENT | {_ENABLED: "true", **{key: properties.values.get(key, "false") for key in statistics}}


def disabling(properties: TableProperties) -> dict[str, str | None]:
    """Return the changes that disable it. Spark refuses a differing option, so an adopted table's jobs choose."""
    return _ABSENT | {_ENABLED: None if properties.adopted else "false"}


def unmaintained_indexes(properties: TableProperties) -> list[str]:
    """Return the partitions of the metadata table that our next commit drops, as it would leave them stale."""
    return sorted({*names_in(properties.values, _BUILT), *names_in(properties.values, _BEING_BUILT)} - {FILES})


def own_properties(outer: TableProperties) -> bytes:
    values = {
        **named(f"{outer.name}_metadata"),
        "hoodie.table.type": "MERGE_ON_READ",
        "hoodie.table.version": str(outer.version),
        "hoodie.table.base.file.format": "HFILE",
        "hoodie.table.recordkey.fields": "key",
        "hoodie.populate.meta.fields": "false",
        "hoodie.compaction.payload.class": "org.apache.hudi.metadata.HoodieMetadataPayload",
        **outer.dialect.metadata_table_properties(),
    }
    if outer.zone:
        values["hoodie.table.timeline.timezone"] = "UTC"
    return TableProperties(outer.location, values).encode()
