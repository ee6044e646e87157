"""Checks that a schema has the columns which a contract names, in types that can play their roles."""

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
# Keys and partitions become text, so only types that Hudi and Arrow spell alike can be either.
_ROLES = {
    "key": ("text", "integer", "decimal", "date", "timestamp", "boolean"),
    "ordering": ("integer", "float", "decimal", "date", "timestamp", "text"),
    "partition_by": ("text", "integer", "date", "boolean"),
    "delete_marker": ("boolean",),
}


def delete_markers(schema: pa.Schema, contract: TableContract) -> list[str]:
    """The columns in which true means that the row deletes its key."""
    own = [contract.delete_marker] if contract.delete_marker else []
    return [*own, HUDI_DELETE_MARKER] if HUDI_DELETE_MARKER in schema.names else own


def check_roles(schema: pa.Schema, contract: TableContract) -> None:
    named = {
        "key": contract.key,
        "ordering": contract.ordering,
        "partition_by": contract.partition_by,
        "delete_marker": tuple(delete_markers(schema, contract)),
    }
    for role, names in named.items():
        for name in names:
            if name not in schema.names:
                raise ConfigError(f"The {role} column {name!r} is missing. Name one of: {', '.join(schema.names)}.")
            kind = schema.field(name).type
            if not any(_KINDS[allowed](kind) for allowed in _ROLES[role]):
                raise ConfigError(
                    f"The {role} column {name!r} is {kind}, but must be {' or '.join(_ROLES[role])}. "
                    "Cast it, or derive a column that is."
                )
