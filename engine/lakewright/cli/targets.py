"""A command points at a project, or at a table by its name, path or URL."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import lakewright
from lakewright.cli.options import DEFAULT_PROJECT_FILE
from lakewright.errors import ConfigError, TableNotFoundError

if TYPE_CHECKING:
    from lakewright.config.project import ProjectConfig
    from lakewright.project import Project


class Target(NamedTuple):
    """A target is an open table. Its `project` is None if the table was given by its path or URL."""

    table: "lakewright.Table"
    project: "Project | None" = None


def open_project(file: Path | None) -> "Project":
    from lakewright.project import Project

    return Project.open(file or DEFAULT_PROJECT_FILE)


def name_in_project(table: str, project_file: Path | None) -> str:
    """Return the project's name for the table at this location, or else `table` as it was given."""
    project = _project_if_any(project_file)
    return name_in(project, table) if project else table


def name_in(project: "ProjectConfig", table: str) -> str:
    from lakewright.config.location import identity

    if table in project.tables or not (_is_location(table) or Path(table).is_dir()):
        return table
    wanted = identity(_location(table))
    return next((name for name, config in project.tables.items() if identity(config.location) == wanted), table)


def selected_tables(project: "Project", tables: Sequence[str] | None) -> list[str]:
    """Return the project's names for these tables, or for all of its tables. An unknown one is an error."""
    return [project.table_config(name_in(project.config, table)).name for table in tables or project.config.tables]


@contextmanager
def open_target(table: str, project_file: Path | None) -> Iterator[Target]:
    """Open a table. Text with a slash is a location, and a bare word is a table of the project or else a folder."""
    if not _is_location(table):
        is_folder = bool(table) and Path(table).is_dir()
        if project_file or DEFAULT_PROJECT_FILE.exists():
            with open_project(project_file) as project:
                if table in project.config.tables or not is_folder:
                    yield Target(project.table(table), project)
                    return
        elif not is_folder:
            raise TableNotFoundError(
                f"{table!r} is not a folder, and there is no {DEFAULT_PROJECT_FILE} here to look it up in. "
                "Give the table's path, or name the project file with --project."
            )
    location, options = _location_and_options(table, project_file)
    yield Target(lakewright.Table.open(location, storage_options=options))


def locate(table: str, project_file: Path | None) -> tuple[str, Mapping[str, object] | None]:
    """Return a table's location and storage options without opening it. The project file may be absent."""
    from lakewright.config.location import options_for

    project_file = project_file if project_file and project_file.exists() else None
    if not _is_location(table) and (project := _project_if_any(project_file)) and table in project.tables:
        config = project.tables[table]
        return config.location, options_for(config.location, config.storage_options)
    return _location_and_options(table, project_file)


def _location_and_options(table: str, project_file: Path | None) -> tuple[str, Mapping[str, object] | None]:
    """Give a URL the storage options of the project's table at that URL, or else the project's common ones."""
    from lakewright.config.location import is_url

    location = _location(table)
    if is_url(location) and (project := _project_if_any(project_file)):
        owner = project.tables.get(name_in(project, location)) or project
        return location, owner.storage_options.get_secret_value()
    return location, None


def _project_if_any(file: Path | None) -> "ProjectConfig | None":
    from lakewright.config.project import load_project

    return load_project(file or DEFAULT_PROJECT_FILE) if file or DEFAULT_PROJECT_FILE.exists() else None


def _location(table: str) -> str:
    from lakewright.config.location import checked_location, is_url

    try:
        location = checked_location(table)
    except ValueError as error:
        raise ConfigError(f"The table's location: {error}.") from None
    return location if is_url(location) else os.path.expanduser(location)  # noqa: PTH111 (pathlib raises for an unknown user)


def _is_location(table: str) -> bool:
    return "/" in table or table in (".", "..")
