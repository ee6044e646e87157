"""A project's table, rebuilt in another folder under what the project file now says of it."""

import os
from dataclasses import replace
from pathlib import Path

from lakewright import MigrationReport, Table
from lakewright.config.column_types import type_name
from lakewright.config.project import ProjectConfig, TableConfig
from lakewright.config.source import local_path
from lakewright.errors import ConfigError, TableExistsError
from lakewright.format import layout
from lakewright.ingest.evolution import clashes, with_declared
from lakewright.ingest.rules import contract_arguments


def destination(project: ProjectConfig, config: TableConfig, to: str | os.PathLike[str] | None) -> Path:
    """A folder that the project file can name afterwards. By default it lies beside the table's."""
    try:
        given = f"{config.location}-migrated" if to is None else local_path(os.fspath(to))
    except ValueError as error:
        raise ConfigError(f"The new table's location: {error}. Name a folder.") from None
    folder = Path(os.path.normpath(Path(given).absolute()))
    for table in project.tables.values():
        if folder.resolve().is_relative_to(Path(table.location).resolve()):
            raise ConfigError(f"{folder} is, or is inside, the folder of table {table.name!r}. Name another with --to.")
    if (folder / layout.PROPERTIES).exists():
        raise TableExistsError(
            f"{folder} already holds a table. If an earlier migration made it, set the table's `path` to it or "
            "remove it. Otherwise name another folder with --to."
        )
    return folder


def migrate(config: TableConfig, folder: Path, *, forget_deletes: bool, dry_run: bool) -> MigrationReport:
    # Opened with no check of its contract, and without its own rule: its rows are merged already.
    old = Table.open(config.location, **config.policy.model_dump())
    stored = old.schema
    wanted = {field.name: field.type for field in with_declared(config, stored)} | clashes(config, stored)
    columns = {field.name: wanted[field.name] for field in stored if wanted[field.name] != field.type}
    contract = contract_arguments(config)
    report = old.migrate(folder, columns=columns, forget_deletes=forget_deletes, dry_run=dry_run, **contract)
    retyped = (
        f"column {name!r} is {type_name(stored.field(name).type)}, not {type_name(kind)}"
        for name, kind in columns.items()
    )
    return replace(report, changes=(*report.changes, *retyped))
