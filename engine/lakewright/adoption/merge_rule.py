"""A table's payload class or merge mode is translated into our merge rule."""

from typing import NamedTuple

import pyarrow as pa

from lakewright.adoption import hudi
from lakewright.format.merge_settings import MergeSettings
from lakewright.format.properties import TableProperties
from lakewright.schema.meta import BINLOG_COLUMNS, DEBEZIUM_OPERATION, LSN

_DEBEZIUM = "org.apache.hudi.common.model.debezium.{}DebeziumAvroPayload"
_LATEST_WINS = "org.apache.hudi.common.model.OverwriteWithLatestAvroPayload"


class InferredMerge(NamedTuple):
    rule: str
    ordering: tuple[str, ...]
    conventions: dict[str, object]


def unrecorded_merge_options(properties: TableProperties, schema: pa.Schema, given: hudi.Options) -> dict[str, str]:
    """Return the job's merge options that the table may lack, under the names that it would have for them."""
    found: dict[str, str] = {}
    if not properties.dialect.records_merge_rule(properties.contract):
        found = {name: given[name] for name in (hudi.PAYLOAD, hudi.ORDERING, hudi.MERGER) if name in given}
        if given.get(hudi.MERGE_MODE, "").upper() == "COMMIT_TIME_ORDERING":
            found.setdefault(hudi.PAYLOAD, _LATEST_WINS)
        if DEBEZIUM_OPERATION in schema.names and {LSN, *BINLOG_COLUMNS}.intersection(schema.names):
            found.setdefault(hudi.PAYLOAD, _DEBEZIUM.format("Postgres" if LSN in schema.names else "MySql"))
    payload = (found | hudi.by_present_name(properties.values)).get(hudi.PAYLOAD, "")
    if payload.rpartition(".")[2] in ("", "DefaultHoodieRecordPayload"):  # the others ignore a marker
        names = {f"hoodie.record.merge.property.{name}": name for name in hudi.DELETE_MARKER}
        marker = {stored: given.get(name) or given.get(stored, "") for stored, name in names.items()}
        found |= marker if all(marker.values()) else {}
    return found


def infer_merge(settings: MergeSettings, schema: pa.Schema | None = None) -> InferredMerge:
    def existing(names: tuple[str, ...]) -> tuple[str, ...]:
        # Older writers record their default, `ts`, even when the table has no such column.
        return tuple(name for name in names if schema is None or name.partition(".")[0] in schema.names)

    ordering = existing(settings.ordering)
    declared = existing(settings.declared_ordering)
    conventions: dict[str, object] = {"by_binlog": settings.by_binlog}
    if settings.delete_marker and existing(settings.delete_marker[:1]):
        conventions["delete_when"] = settings.delete_marker
    if not ordering:
        conventions["batch_order"] = declared
    if settings.fills == "nulls":
        return InferredMerge("partial", ordering, conventions)
    return InferredMerge("event_time" if ordering else "commit_time", ordering or declared, conventions)
