"""A table's settings may spell a column as its source does. This puts the stored names in their place."""

from typing import Any

from lakewright.config.column_names import clean_name, distinct_name, spelling
from lakewright.config.table import PartitionField

_LISTS = ("key", "ordering", "partition_by", "delete_marker", "sort_by")
_MAPPINGS = ("columns", "strategies")


def with_stored_names(entry: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a table's entry with stored names, and the stored name of each that changed. Bad values are left as is."""
    changed: dict[str, str] = {}
    by_spelling: dict[str, str] = {}

    def stored(name: object, setting: str) -> object:
        if not isinstance(name, str) or not name.strip():
            return name
        if setting == "partition_by" and (field := PartitionField.parse(name)).unit:
            return f"{field.unit}({stored(field.column, '')})"
        if clean_name(name) == name:
            return name
        if spelling(name) not in by_spelling:
            rivals = {column.lower() for column in by_spelling.values()} | (plain - {spelling(name)})
            by_spelling[spelling(name)] = distinct_name(name, rivals)
        return changed.setdefault(name, by_spelling[spelling(name)])

    declared = entry["columns"] if isinstance(entry.get("columns"), dict) else {}
    plain = {name.lower() for name in declared if isinstance(name, str) and clean_name(name) == name}
    result = dict(entry)
    for setting, value in ((setting, entry[setting]) for setting in (*_LISTS, *_MAPPINGS) if setting in entry):
        if isinstance(value, dict):
            result[setting] = {stored(name, setting): inner for name, inner in value.items()}
        elif isinstance(value, list):
            result[setting] = [stored(name, setting) for name in value]
        elif setting in _LISTS:
            result[setting] = stored(value, setting)
    return result, changed
