"""This module opens a project's table under its contract, or creates it with the columns that its sources hold."""

from collections.abc import Container, Sequence

import pyarrow as pa

from lakewright.clock import Clock
from lakewright.commit.properties_file import update_properties
from lakewright.config.column_types import type_name
from lakewright.config.location import options_for
from lakewright.config.merge_rules import CUSTOM_RULE
from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.config.readers import read_optimized_warning, why_not_version, why_not_zoneless
from lakewright.config.source import POSITION
from lakewright.config.table import TablePolicy, layered, validated
from lakewright.context import TableContext
from lakewright.errors import ContractError, DataError, LakewrightError, TableNotFoundError
from lakewright.execution.choice import executor_of
from lakewright.format.dialects import DIALECTS
from lakewright.format.properties import PROJECT_POLICY
from lakewright.ingest.delete_marker import can_change_marker
from lakewright.ingest.reader import infer_source
from lakewright.ingest.rules import contract_arguments, load_rule
from lakewright.ingest.typing.evolution import clashes, with_readable_zones
from lakewright.ingest.typing.inference import InferredSchema, common_type
from lakewright.ingest.typing.untyped import untyped_places, without_null_types
from lakewright.ingest.unknown_columns import check_declared_columns
from lakewright.interop.sharing import open_committer
from lakewright.merge.custom import MergeRule
from lakewright.schema.names import by_folded_name, fold
from lakewright.schema.retype import why_not_retype
from lakewright.schema.times import zoneless
from lakewright.schema.types import storable_schema
from lakewright.snapshot.snapshot import load_properties
from lakewright.sources.source import Source
from lakewright.storage import Storage, open_storage
from lakewright.table import Table
from lakewright.text import get_logger

_log = get_logger(__name__)


def open_table(config: TableConfig, clock: Clock | None = None, storage: Storage | None = None) -> Table:
    """Raise TableNotFoundError before its first load, and ContractError if the project file now says otherwise."""
    rule = load_rule(config)
    table = open_unchecked(config, None, clock, storage)
    # A table records its rule's name, so that the rule's code may move.
    wanted = config.contract.model_copy(update={"merge": CUSTOM_RULE + rule.name}) if rule else config.contract
    if not config.has_explicit_version:
        if cause := why_not_version(config.readers, table.contract.version):
            raise ContractError(
                f"The table at {config.location} keeps its version, but {cause}. Change `readers`, or build a table "
                f"that they read with `lakewright migrate {config.name}`."
            )
        wanted = wanted.model_copy(update={"version": table.contract.version})
    if can_change_marker(table, config):
        wanted = wanted.model_copy(update={"delete_marker": table.contract.delete_marker})
    if why_not_zoneless(config.readers):
        _require_readable(config, table.schema)
    differences = table.contract.differences(wanted)
    for name, kind in clashes(config, stored := table.schema).items() if config.columns else ():
        if cause := why_not_retype(stored, table.contract, name, kind):
            differences.append(
                f"column {name!r} is {type_name(stored.field(name).type)}, not {type_name(kind)} ({cause})"
            )
    roles = (*table.contract.key, *table.contract.ordering, *table.contract.partition_columns)
    if differences and (old := next((name for name in roles if name in config.fates.renamed), None)):
        raise ContractError(
            f"The table at {config.location} keeps the column name {old!r}: its {'; its '.join(differences)}. "
            f"Restore those settings, and say `renamed: {{{config.fates.renamed[old]}: {old}}}` instead."
        )
    if differences:
        raise ContractError(
            f"The project file disagrees with the table at {config.location}: its {'; its '.join(differences)}. "
            f"Restore those settings, or build a new table under them with `lakewright migrate {config.name}`."
        )
    return open_unchecked(config, rule, clock, storage) if rule else table


def open_unchecked(
    config: TableConfig, rule: MergeRule | None = None, clock: Clock | None = None, storage: Storage | None = None
) -> Table:
    """Open the table as it is, whatever contract the project file gives it."""
    storage = storage or storage_of(config)
    properties = load_properties(storage)
    policy = validated(TablePolicy, **layered(properties.initial_policy, config.policy.model_dump()))
    context = TableContext(storage, clock or Clock(), executor_of(config.executor), policy)
    return Table(context, properties.contract, rule)


def store_policy(table: Table) -> None:
    """Store the project's policy in a table that the project opened, so that it holds wherever the table is opened."""
    storage = table.context.storage
    properties = load_properties(storage)
    wanted = properties.project_policy(table.policy)
    if properties.is_ours and properties.values.get(PROJECT_POLICY) != wanted:
        properties.require_writable()
        with open_committer(table.context).locked():
            update_properties(storage, {PROJECT_POLICY: wanted})


def storage_of(config: TableConfig) -> Storage:
    return open_storage(config.location, options_for(config.location, config.storage_options))


def open_if_created(config: TableConfig, clock: Clock | None = None, storage: Storage | None = None) -> Table | None:
    try:
        return open_table(config, clock, storage)
    except TableNotFoundError:
        return None


def create_table(
    config: TableConfig, schema: pa.Schema, clock: Clock | None = None, storage: Storage | None = None
) -> Table:
    Table.create(storage or storage_of(config), schema, clock=clock, **contract_arguments(config))
    if lag := read_optimized_warning(config.readers, config.contract.type):
        _log.warning("Table %r is merge-on-read, so %s", config.name, lag)
    is_for_athena = config.catalog and config.catalog.type == "glue" and not config.readers
    if is_for_athena and not config.has_explicit_version and why_not_version(["athena"], config.contract.version):
        _log.warning("Table %r has settings that version 6 cannot hold, so Athena will not read it.", config.name)
    store_policy(table := open_table(config, clock, storage))
    return table


def new_schema(config: TableConfig, sources: Sequence[Source], needed: str | None = None) -> pa.Schema | None:
    """Infer a new table's schema from all its sources. Return None until there is a row to tell types by.

    Only the load and the `needed` source must be within reach: a load may run before its stream has been set up.
    """
    inferred = []
    for source in sources:
        try:
            inferred.append(infer_source(config, source))
        except LakewrightError:
            if source.name in (needed, INITIAL_LOAD):
                raise
    errors = [error for each in inferred for error in each.errors]
    if not errors and not any(each.has_rows for each in inferred):
        return None
    contract = config.contract
    marker = {contract.delete_marker: pa.bool_()} if contract.delete_marker else {}
    declared = by_folded_name(marker | config.columns)
    roles = (*contract.key, *contract.ordering, *contract.partition_columns)

    types = _combined_types(inferred, declared, set(map(fold, (*contract.key, *contract.partition_columns))))
    if errors and any(pa.types.is_null(types.get(fold(name), pa.null())) for name in set(roles) - {POSITION}):
        raise errors[0]
    if len(inferred) == len(sources) and all(each.is_complete for each in inferred):
        check_declared_columns(config, types.keys())
    types |= declared
    for name in (*contract.ordering, *contract.strategies):
        if types.get(fold(name)) == pa.null():
            role = "ordering column" if name in contract.ordering else "strategy's column"
            raise DataError(f"The {role} {name!r} is empty. Fill it in, or declare its type.")
    for name in types.keys() - declared.keys():
        for each in inferred:
            types[name] = each.with_text_fallback(name, types[name])
    # The contract's columns cannot wait for a value, as the others do.
    types |= {fold(name): pa.string() for name in roles if types.get(fold(name)) == pa.null()}
    types |= {name: with_readable_zones(types[name], config) for name in types.keys() - declared.keys()}

    spelling = {fold(name): name for each in reversed(inferred) for name in each.schema.names}
    spelling |= {fold(name): name for name in (*config.columns, *marker, *contract.strategies, *roles)}
    # The first write adds a column with an untyped place, because only a commit can record that.
    waiting = {name for name, kind in types.items() if kind == pa.null() or untyped_places([pa.field(name, kind)])}
    waiting -= set(map(fold, (*roles, *contract.strategies)))
    columns = [(spelling[name], without_null_types(kind)) for name, kind in types.items() if name not in waiting]
    schema = storable_schema(pa.schema(columns))
    DIALECTS[contract.version].check_roles(schema, contract)
    _require_readable(config, schema)
    return schema


def _combined_types(
    inferred: Sequence[InferredSchema], declared: Container[str], never_float: Container[str]
) -> dict[str, pa.DataType]:
    """Return each column's type by its folded name. The first source that has a value for a column decides."""
    types: dict[str, pa.DataType] = {}
    deciders: dict[str, InferredSchema] = {}
    for each in inferred:
        for field in each.schema:
            name = fold(field.name)
            if name not in types or pa.types.is_null(types[name]):
                types[name], deciders[name] = field.type, each
            elif deciders[name].from_text and name not in never_float:
                types[name] = _refined(types[name], field.type, each.from_text)
            elif pa.types.is_nested(types[name]):
                types[name] = _refined(types[name], field.type, from_text=True)
    for name, decider in deciders.items():
        if name in declared:
            continue
        decider.refuse_ambiguous(name, types[name])
        if decider.from_text and name in never_float and pa.types.is_floating(types[name]):
            types[name] = pa.int64()  # pandas writes 1.0 for 1, and as text those would be two keys
    return types


def _require_readable(config: TableConfig, schema: pa.Schema) -> None:
    columns = pa.struct({field.name: field.type for field in schema} | config.columns)
    if (cause := why_not_zoneless(config.readers)) and (column := next(zoneless(columns), None)):
        raise ContractError(
            f"Table {config.name!r} has the column {column!r}, but {cause}. Change `readers`, or declare the column "
            f"as `timestamp`; a table that exists then needs `lakewright migrate {config.name}`."
        )


def _refined(first: pa.DataType, other: pa.DataType, from_text: bool) -> pa.DataType:
    """Widen an inferred type to suit another source too, but never to text: one bad value must not do that."""
    is_number = pa.types.is_integer(first) or pa.types.is_floating(first)
    if is_number and not from_text and pa.types.is_decimal(other):
        return other
    return common_type(first, other, or_text=False)
