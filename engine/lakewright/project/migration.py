"""A project's table is rebuilt in another folder, under what the project file now says of it."""

import os
from dataclasses import replace
from pathlib import Path

from lakewright import MigrationReport
from lakewright.commit.creation import is_unfinished_copy
from lakewright.config.column_types import type_name
from lakewright.config.location import absolute, checked_location, enclosing, identity, options_for
from lakewright.config.project import ProjectConfig, TableConfig
from lakewright.config.readers import why_not_version
from lakewright.errors import ConfigError, TableExistsError
from lakewright.format import layout
from lakewright.ingest.rules import contract_arguments
from lakewright.ingest.tables import open_unchecked
from lakewright.ingest.typing.evolution import clashes, with_declared
from lakewright.storage import open_storage


def destination(project: ProjectConfig, config: TableConfig, to: str | os.PathLike[str] | None) -> str:
    """Choose a folder that the project file can name afterwards. By default it lies beside the table's."""
    old = config.location
    if to is None and len(enclosing(old)) == 1:
        # The name with a suffix would be another bucket, and perhaps a stranger's.
        raise ConfigError(f"The table fills {old}, so nothing lies beside it. Name the new one's place with --to.")
    try:
        given = checked_location(f"{old}-migrated" if to is None else os.fspath(to))
    except ValueError as error:
        raise ConfigError(f"The new table's location: {error}. Name a folder.") from None
    folder = absolute(Path.cwd(), given)
    parents = enclosing(folder)
    for table in project.tables.values():
        if identity(table.location) in parents:
            raise ConfigError(f"{folder} is, or is inside, the folder of table {table.name!r}. Name another with --to.")
    storage = open_storage(folder, options_for(folder, config.storage_options))
    if storage.get_versioned(layout.PROPERTIES) and not is_unfinished_copy(storage):
        raise TableExistsError(
            f"{folder} already holds a table. If an earlier migration made it, set the table's `path` to it or "
            "remove it. Otherwise name another folder with --to."
        )
    return folder


def migrate(config: TableConfig, folder: str, *, forget_deletes: bool, dry_run: bool) -> MigrationReport:
    # Opened with no check of its contract, and without its own rule: its rows are merged already.
    old = open_unchecked(config)
    stored = old.schema
    wanted = {field.name: field.type for field in with_declared(config, stored)} | clashes(config, stored)
    columns = {field.name: wanted[field.name] for field in stored if wanted[field.name] != field.type}
    contract = contract_arguments(config)
    if not (config.has_explicit_version or why_not_version(config.readers, old.contract.version)):
        contract["version"] = old.contract.version
    options = options_for(folder, config.storage_options)
    report = old.migrate(
        folder, storage_options=options, columns=columns, forget_deletes=forget_deletes, dry_run=dry_run, **contract
    )
    retyped = (f"column {n!r} is {type_name(stored.field(n).type)}, not {type_name(t)}" for n, t in columns.items())
    return replace(report, changes=(*report.changes, *retyped))
