"""Grows a table's columns, by what the project file declares, and by what later files bring."""

from collections.abc import Callable
from contextlib import suppress

import pyarrow as pa

from lakewright.config.location import options_for
from lakewright.config.project import TableConfig
from lakewright.config.readers import why_not_zoneless
from lakewright.errors import TableNotFoundError
from lakewright.format.dialects import DIALECTS
from lakewright.ingest.typing.inference import InferredSchema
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


def with_inferred(schema: pa.Schema, inferred: InferredSchema, config: TableConfig) -> pa.Schema:
    """Return the table's columns, and those at any depth that only `inferred` has. No stored type changes."""
    stored = {fold(field.name): field for field in schema}
    fields = []
    for field in inferred.schema:
        name = fold(field.name)
        kind = with_readable_zones(without_null_types(inferred.with_text_fallback(name, field.type)), config)
        if name in stored:
            fields.append(stored[name].with_type(with_new_fields(stored[name].type, kind)))
        else:
            inferred.refuse_ambiguous(name, kind)
            fields.append(pa.field(field.name, kind))
    return widen_schema(schema, fields)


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


def without_null_types(kind: pa.DataType) -> pa.DataType:
    """A struct's field that has had no value waits for one. A place that cannot be left out is text."""

    def or_text(inner: pa.DataType) -> pa.DataType:
        return pa.string() if pa.types.is_null(inner) else without_null_types(inner)

    if pa.types.is_struct(kind):
        fields = [field for field in kind if not pa.types.is_null(field.type)] or kind
        return pa.struct([(field.name, or_text(field.type)) for field in fields])
    if pa.types.is_map(kind):
        return pa.map_(kind.key_type, or_text(kind.item_type))
    return pa.list_(or_text(kind.value_type)) if is_any_list(kind) else kind


def has_new_fields(values: pa.Array, stored: pa.DataType | None, is_informative: Callable[[pa.Array], bool]) -> bool:
    """Tell whether any field that the table lacks has a type, or a value to infer one from."""
    if stored is None:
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
