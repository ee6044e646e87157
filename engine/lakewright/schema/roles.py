"""Checks that a schema has the columns which a contract names, in types that can play their roles."""

from collections.abc import Callable

import pyarrow as pa
from pyarrow import types

from lakewright.config.table import TableContract
from lakewright.errors import ConfigError
from lakewright.schema.meta import HUDI_DELETE_MARKER

_KINDS = {
    "text": types.is_string,
    "integer": types.is_integer,
    "float": types.is_floating,
    "decimal": types.is_decimal,
    "date": types.is_date,
    "timestamp": types.is_timestamp,
    "boolean": types.is_boolean,
}
_STRATEGIES: dict[str, tuple[str, Callable[[pa.DataType], bool]]] = {
    "increment": ("a number", lambda kind: any(_KINDS[name](kind) for name in ("integer", "float", "decimal"))),
    "append": ("a list or text", lambda kind: types.is_list(kind) or types.is_string(kind)),
    "union": ("a list of plain values", lambda kind: types.is_list(kind) and not types.is_nested(kind.value_type)),
    **dict.fromkeys(["max", "min"], ("a plain value", lambda kind: not types.is_nested(kind))),
}


def delete_markers(schema: pa.Schema, contract: TableContract) -> list[str]:
    """Return the columns in which true means that the row deletes its key."""
    own = [contract.delete_marker] if contract.delete_marker else []
    return [*own, HUDI_DELETE_MARKER] if HUDI_DELETE_MARKER in schema.names else own


def check_roles(schema: pa.Schema, contract: TableContract) -> None:
    markers = delete_markers(schema, contract)
    # Keys and partitions become text, so only types that Spark reads back from it can be either.
    for role, names, allowed in (
        ("key", contract.key, ("text", "integer", "decimal", "date", "timestamp", "boolean")),
        ("ordering", contract.ordering, ("integer", "float", "decimal", "date", "timestamp", "text")),
        ("partition_by", contract.partition_columns, tuple(_KINDS)),
        ("time partition", [field.column for field in contract.derived_columns.values()], ("timestamp", "date")),
        ("delete_marker", markers, ("boolean",)),
    ):
        for name in names:
            if name not in schema.names:
                raise ConfigError(f"The {role} column {name!r} is missing. Name one of: {', '.join(schema.names)}.")
            kind = schema.field(name).type
            if not any(_KINDS[each](kind) for each in allowed):
                raise ConfigError(
                    f"The {role} column {name!r} is {kind}, but must be {' or '.join(allowed)}. "
                    "Cast it, or derive a column that is."
                )
    for field in contract.partition_fields:
        if field.unit and field.name.lower() in map(str.lower, schema.names):
            raise ConfigError(
                f"Partitions by {field.unit}({field.column}) need the name {field.name!r}. Drop or rename that column."
            )
        if schema.field(field.column).type == pa.timestamp("us") and not field.unit:
            raise ConfigError(
                f"Spark cannot read partitions of {field.column!r}, a timestamp with no zone. "
                f"Give it a zone, or partition by hour({field.column}) or day({field.column})."
            )
    for name, strategy in contract.strategies.items():
        reserved = (*contract.key, *contract.ordering, *contract.partition_columns, *markers)
        if name not in schema.names or name in reserved:
            choices = ", ".join(other for other in schema.names if other not in reserved)
            raise ConfigError(f"The column {name!r} cannot have a strategy. These can: {choices}.")
        wanted, fits = _STRATEGIES.get(strategy, ("", lambda _: True))
        if not fits(kind := schema.field(name).type):
            raise ConfigError(f"The strategy {strategy!r} needs {wanted}, but {name!r} is {kind}. Choose another.")


def check_ordering_in_logs(schema: pa.Schema, contract: TableContract) -> None:
    """Before version 9, Hudi's readers misjudge these, each in the release that goes with the version."""
    if contract.type != "merge_on_read" or not contract.merge_spec.readers_compare_ordering:
        return
    for name in contract.ordering:
        kind = schema.field(name).type
        if types.is_decimal(kind) or (types.is_string(kind) and contract.concurrency == "non_blocking"):
            raise ConfigError(
                f"In a {contract.concurrency.replace('optimistic', 'merge_on_read')} table of version "
                f"{contract.version}, Spark cannot compare the ordering column {name!r}, which is {kind}. "
                "Order by an integer or a timestamp, or use version 9."
            )
