"""Grows a table's columns, by what the project file declares, and by what later files bring."""

from collections.abc import Callable
from contextlib import suppress

import pyarrow as pa

from lakewright.config.location import options_for
from lakewright.config.project import TableConfig
from lakewright.config.readers import why_not_zoneless
from lakewright.errors import TableNotFoundError
from lakewright.format.dialects import DIALECTS
from lakewright.ingest.typing.inference import InferredSchema, fill_null_types
from lakewright.ingest.typing.untyped import leaves, untyped_places, with_untyped, without_null_types
from lakewright.schema.evolve import widen_schema
from lakewright.schema.names import fold
from lakewright.schema.times import in_utc
from lakewright.schema.types import is_any_list, storable_type
from lakewright.snapshot.snapshot import load_properties
from lakewright.storage import open_storage


def with_declared(config: TableConfig, schema: pa.Schema) -> pa.Schema:
    """Return the table's columns, and the declared ones that are new or wider."""
    if (marker := config.contract.delete_marker) and marker not in schema.names:
        schema = widen_schema(schema, [pa.field(marker, pa.bool_())])
    return widen_schema(schema, pa.schema(_declared(config, schema))) if config.columns else schema


def clashes(config: TableConfig, schema: pa.Schema) -> dict[str, pa.DataType]:
    """Return the declared types that the table cannot grow into, by its name for the column."""
    stored = [(name, kind) for name, kind in _declared(config, schema) if name in schema.names]
    return {name: kind for name, kind in stored if not _agree(schema.field(name).type, kind)}


def _declared(config: TableConfig, schema: pa.Schema) -> list[tuple[str, pa.DataType]]:
    names = {fold(name): name for name in schema.names}
    return [(names.get(fold(name), name), storable_type(kind, name)) for name, kind in config.columns.items()]


def with_readable_zones(kind: pa.DataType, config: TableConfig) -> pa.DataType:
    """A source's times with no zone get UTC, unless the table's version and all its readers can do without."""
    if in_utc(kind) == kind:
        return kind
    version = config.contract.version
    with suppress(TableNotFoundError):
        storage = open_storage(config.location, options_for(config.location, config.storage_options))
        version = load_properties(storage).version
    return in_utc(kind) if why_not_zoneless(config.readers) else DIALECTS[version].storable_type(kind)


def with_inferred(
    schema: pa.Schema, untyped: set[str], inferred: InferredSchema, config: TableConfig
) -> tuple[pa.Schema, set[str]]:
    """Return the table's columns with those at any depth that only `inferred` has, and the places that are untyped.

    A stored type changes only at the places that were `untyped`.
    """
    given = [each.with_type(inferred.with_text_fallback(fold(each.name), each.type)) for each in inferred.schema]
    storable = [each.with_type(with_readable_zones(without_null_types(each.type), config)) for each in given]
    filled = fill_null_types(pa.struct(with_untyped(schema, untyped)), pa.struct(storable))
    typed = pa.schema(fill_null_types(filled, pa.struct(schema)))
    stored, fields = {fold(field.name): field for field in typed}, []
    for field in storable:
        if (name := fold(field.name)) in stored:
            fields.append(stored[name].with_type(with_new_fields(stored[name].type, field.type)))
        else:
            inferred.refuse_ambiguous(name, field.type)
            fields.append(pa.field(field.name, field.type))
    with_values = {path for path, kind in leaves(given) if not pa.types.is_null(kind)}
    new_places = untyped_places(given) - dict(leaves(schema)).keys()
    return widen_schema(typed, fields), (untyped - with_values) | new_places


def with_new_fields(
    stored: pa.DataType, given: pa.DataType, as_added: Callable[[pa.DataType], pa.DataType] = lambda kind: kind
) -> pa.DataType:
    """Return `stored`, with the nested fields that only `given` has."""
    if pa.types.is_struct(stored) and pa.types.is_struct(given):
        fields = {fold(field.name): field for field in stored}
        for field in given:
            if known := fields.get(fold(field.name)):
                fields[fold(field.name)] = known.with_type(with_new_fields(known.type, field.type, as_added))
            else:
                fields[fold(field.name)] = pa.field(field.name, as_added(field.type))
        return pa.struct(fields.values())
    if pa.types.is_map(stored) and pa.types.is_map(given):
        item = with_new_fields(stored.item_type, given.item_type, as_added)
        return pa.map_(stored.key_type, stored.item_field.with_type(item))
    if pa.types.is_list(stored) and is_any_list(given):
        return pa.list_(stored.value_field.with_type(with_new_fields(stored.value_type, given.value_type, as_added)))
    return stored


def has_new_fields(values: pa.Array, stored: pa.DataType | None, is_informative: Callable[[pa.Array], bool]) -> bool:
    """Tell whether any field that the table lacks has a type, or a value to infer one from."""
    if stored is None or pa.types.is_null(stored):
        return is_informative(values)
    if pa.types.is_struct(stored) and pa.types.is_struct(values.type):
        known = {fold(field.name): field.type for field in stored}
        children = zip(values.type, values.flatten(), strict=True)
        return any(has_new_fields(child, known.get(fold(field.name)), is_informative) for field, child in children)
    if pa.types.is_map(stored) and pa.types.is_map(values.type):
        return has_new_fields(values.items, stored.item_type, is_informative)
    if pa.types.is_list(stored) and is_any_list(values.type):
        return has_new_fields(values.flatten(), stored.value_type, is_informative)
    return False


def _agree(stored: pa.DataType, declared: pa.DataType, nested: bool = False) -> bool:
    """Either may be the wider, and either may have more fields: files make a table outgrow its declaration."""
    if pa.types.is_struct(stored) and pa.types.is_struct(declared):
        known = {fold(field.name): field.type for field in stored}
        return all(_agree(known.get(fold(field.name), field.type), field.type, nested=True) for field in declared)
    if pa.types.is_map(stored) and pa.types.is_map(declared):
        return _agree(stored.item_type, declared.item_type, nested=True)
    if pa.types.is_list(stored) and pa.types.is_list(declared):
        return _agree(stored.value_type, declared.value_type, nested=True)
    first, second = pa.schema({"column": stored}), pa.schema({"column": declared})
    return bool(first == second if nested else widen_schema(first, second) == widen_schema(second, first))
