"""A project's table: opened under its contract, or created with the columns that its sources hold."""

from collections.abc import Sequence

import pyarrow as pa

from lakewright.config.column_types import type_name
from lakewright.config.project import TableConfig
from lakewright.errors import ContractError, DataError, TableNotFoundError
from lakewright.ingest.inference import text_for_unknown, widen
from lakewright.ingest.names import by_folded_name, fold, tidy
from lakewright.ingest.source import Source, Survey
from lakewright.schema.roles import check_roles
from lakewright.schema.types import storable_schema, storable_type
from lakewright.table import Table


def open_table(config: TableConfig) -> Table:
    """Raise TableNotFoundError before its first load, and ContractError if the project file now says otherwise."""
    table = Table.open(config.location, **config.policy.model_dump())
    table.check_contract(config.contract)
    stored = {fold(field.name): field.type for field in table.schema}
    for name, declared in config.columns.items():
        found = type_name(stored[fold(name)]) if fold(name) in stored else "absent"
        if found != type_name(storable_type(declared, name)):
            raise ContractError(
                f"Table {config.name!r}: column {name!r} is declared as {type_name(declared)}, but is {found} in "
                f"{config.location}. Columns are fixed when a table is created: correct `columns`, or load a new table."
            )
    return table


def open_if_created(config: TableConfig) -> Table | None:
    try:
        return open_table(config)
    except TableNotFoundError:
        return None


def create_table(config: TableConfig, schema: pa.Schema) -> Table:
    # The policy is not stored with the table, where it would outlive a change to the project file.
    Table.create(config.location, schema, **config.contract.model_dump())
    return open_table(config)


def new_schema(config: TableConfig, sources: Sequence[Source]) -> pa.Schema | None:
    """The first source decides, and the others add their columns. None until there is a row to tell types by."""
    surveys = [source.survey() for source in sources]
    errors = [error for survey in surveys for error in survey.errors]
    if not errors and not any(survey.has_rows for survey in surveys):
        return None
    contract = config.contract
    marker = {contract.delete_marker: pa.bool_()} if contract.delete_marker else {}
    roles = (*contract.key, *contract.ordering, *contract.partition_columns)
    spelling = {fold(name): name for name in (*config.columns, *marker, *roles)}
    declared = by_folded_name(marker | config.columns)
    may_not_be_float = set(map(fold, (*contract.key, *contract.partition_columns)))

    types: dict[str, pa.DataType] = {}
    deciders: dict[str, Survey] = {}
    for survey in surveys:
        for field in survey.schema:
            name = fold(field.name)
            spelling.setdefault(name, tidy(field.name))
            if name not in types or pa.types.is_null(types[name]):
                types[name], deciders[name] = field.type, survey
            elif deciders[name].guessed and name not in may_not_be_float:
                types[name] = _refined(types[name], field.type, survey.guessed)
            elif pa.types.is_nested(types[name]):
                types[name] = _refined(types[name], field.type, guessed=True)
    for name, survey in deciders.items():
        if name in declared:
            continue
        if types[name] == pa.string() and name in survey.doubts:
            raise DataError(f"{survey.doubts[name]}. To keep it as text, declare it as a string under `columns`.")
        if survey.guessed and name in may_not_be_float and pa.types.is_floating(types[name]):
            types[name] = pa.int64()  # pandas writes 1.0 for 1, and as text those would be two keys

    if errors and any(pa.types.is_null(types.get(fold(name), pa.null())) for name in roles):
        raise errors[0]
    types |= declared
    for name in contract.ordering:
        if types.get(fold(name)) == pa.null():
            raise DataError(f"The ordering column {name!r} is empty. Fill it in, or declare its type.")
    schema = pa.schema([(spelling[name], text_for_unknown(kind)) for name, kind in types.items()])
    schema = storable_schema(schema)
    check_roles(schema, contract)
    return schema


def _refined(first: pa.DataType, other: pa.DataType, guessed: bool) -> pa.DataType:
    """A guessed type, made to suit another source too. Never text: one bad value must not turn numbers into text."""
    is_number = pa.types.is_integer(first) or pa.types.is_floating(first)
    if is_number and not guessed and pa.types.is_decimal(other):
        return other
    return widen(first, other, or_text=False)
