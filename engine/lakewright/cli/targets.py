"""What the command line points at: a project, or a table by its name, path or URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lakewright.cli.options import DEFAULT_PROJECT_FILE
from lakewright.errors import TableNotFoundError

if TYPE_CHECKING:
    from lakewright.project import Project
    from lakewright.table import Table


@dataclass(frozen=True, slots=True)
class Target:
    """`project` is None for a table given by its path or URL."""

    table: "Table"
    project: "Project | None" = None


def open_project(file: Path | None) -> "Project":
    from lakewright.project import Project

    return Project.open(file or DEFAULT_PROJECT_FILE)


def name_in_project(table: str, project_file: Path | None) -> str:
    """The project's name for the table at this location, or else `table` as it was given."""
    from lakewright.config.project import load_project
    from lakewright.table import Table

    if not (project_file or DEFAULT_PROJECT_FILE.exists()):
        return table
    tables = load_project(project_file or DEFAULT_PROJECT_FILE).tables
    if table in tables or not (_is_location(table) or Path(table).is_dir()):
        return table
    folder = Path(Table.open(table).location).resolve()
    return next((name for name, config in tables.items() if Path(config.location).resolve() == folder), table)


@contextmanager
def open_target(table: str, project_file: Path | None) -> Iterator[Target]:
    """Text with a slash is a location. A bare word is a table of the project or, failing that, a folder."""
    from lakewright.table import Table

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
    yield Target(Table.open(table))


def _is_location(table: str) -> bool:
    return "/" in table or table in (".", "..")
