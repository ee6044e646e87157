"""This module reads from a table's own properties how its rows merge, as Hudi 1.2.1 does.

Version 9 spells it out. Before that it is implied by a payload class, and we know Hudi's own.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from lakewright.errors import UnsupportedTableError
from lakewright.schema.meta import BINLOG_SEQUENCE, DEBEZIUM_OPERATION, LSN

# Before version 9, Hudi compares a declared field among logs even where the last commit should win.
UNCOMPARED_ORDERING = "lakewright.ordering.fields"

_MODE_OF_MERGER = {
    "eeb8d96f-b1e4-49fd-bbf8-28ac514178e5": "EVENT_TIME_ORDERING",
    "ce9acb64-bde0-424c-9b91-f6ebba25356d": "COMMIT_TIME_ORDERING",
    "00000000-0000-0000-0000-000000000000": "CUSTOM",
}
MERGER_OF_MODE = {mode: merger for merger, mode in _MODE_OF_MERGER.items()}


def names_in(values: Mapping[str, str], key: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in values.get(key, "").split(",") if name.strip())


@dataclass(frozen=True, slots=True)
class MergeSettings:
    """With no `ordering`, the later commit wins."""

    declared_ordering: tuple[str, ...]
    ordering: tuple[str, ...] = ()
    by_binlog: bool = False  # the ordering is MySQL's position as text
    # What a winner takes from the other version: its nulls, or those values that equal `placeholder`.
    fills: Literal["nothing", "nulls", "text", "text and bytes"] = "nothing"
    placeholder: str = "__debezium_unavailable_value"
    late_rows_fill: bool = True
    delete_marker: tuple[str, str] | None = None  # a log's row deletes if this column has this text
    deletes_are_ordered: bool = True  # most payload classes ignore a delete block's ordering value
    deletes_stop_late_rows: bool = True  # under a payload class, any row that follows a delete replaces it

    @classmethod
    def of(cls, location: str, version: int, values: Mapping[str, str]) -> Self:
        declared = names_in(values, "hoodie.table.ordering.fields") or names_in(values, "hoodie.table.precombine.field")
        merger = values.get("hoodie.record.merge.strategy.id") or values.get("hoodie.compaction.record.merger.strategy")
        payload = values.get("hoodie.compaction.payload.class") or values.get("hoodie.datasource.write.payload.class")
        if merger and merger not in _MODE_OF_MERGER:
            raise _unknown(location, "merger", merger)
        by_payload = cls(declared)._of_payload(location, payload) if payload else None

        mode = values.get("hoodie.record.merge.mode") if version >= 8 else None
        if by_payload and mode in (None, "CUSTOM"):
            settings = replace(by_payload, deletes_stop_late_rows=False) if mode else by_payload
        else:
            mode = mode or _MODE_OF_MERGER.get(merger or "", "EVENT_TIME_ORDERING")
            if mode not in ("EVENT_TIME_ORDERING", "COMMIT_TIME_ORDERING"):
                raise _unknown(location, "merge mode", mode)
            settings = cls(declared, declared if mode == "EVENT_TIME_ORDERING" else ())
        return settings._with_properties(location, values)

    def _of_payload(self, location: str, payload: str) -> Self:
        custom = replace(self, deletes_are_ordered=False, deletes_stop_late_rows=False)
        debezium = replace(custom, delete_marker=(DEBEZIUM_OPERATION, "d"))
        known = {
            "DefaultHoodieRecordPayload": replace(self, ordering=self.declared_ordering),
            "EventTimeAvroPayload": replace(self, ordering=self.declared_ordering),
            "OverwriteWithLatestAvroPayload": self,
            "OverwriteNonDefaultsWithLatestAvroPayload": replace(self, fills="nulls"),
            "AWSDmsAvroPayload": replace(self, delete_marker=("Op", "D")),
            "PartialUpdateAvroPayload": replace(custom, ordering=self.declared_ordering, fills="nulls"),
            "debezium.MySqlDebeziumAvroPayload": replace(debezium, ordering=(BINLOG_SEQUENCE,), by_binlog=True),
            "debezium.PostgresDebeziumAvroPayload": replace(
                debezium, ordering=(LSN,), fills="text and bytes", late_rows_fill=False
            ),
        }
        name = payload.replace("org.apache.hudi.payload.", "").removeprefix("org.apache.hudi.common.model.")
        if name == payload or name not in known:
            raise _unknown(location, "payload class", payload)
        return known[name]

    def _with_properties(self, location: str, values: Mapping[str, str]) -> Self:
        settings, prefix = self, "hoodie.record.merge.property.hoodie"
        if field := values.get(f"{prefix}.payload.delete.field"):
            settings = replace(settings, delete_marker=(field, values.get(f"{prefix}.payload.delete.marker", "")))
        mode = values.get("hoodie.table.partial.update.mode") or "NONE"
        if mode not in ("NONE", "KEEP_VALUES", "IGNORE_DEFAULTS", "FILL_UNAVAILABLE"):
            raise _unknown(location, "partial update mode", mode)
        if mode == "FILL_UNAVAILABLE" and (
            placeholder := values.get(f"{prefix}.write.partial.update.unavailable.value")
        ):
            return replace(settings, fills="text", placeholder=placeholder)
        return replace(settings, fills="nulls") if mode == "IGNORE_DEFAULTS" else settings


def _unknown(location: str, what: str, name: str) -> UnsupportedTableError:
    return UnsupportedTableError(
        f"{location} merges rows by the {what} {name}, which we do not know and would get wrong. "
        "Read it with the engine that wrote it."
    )
