"""`metadata` builds a table's metadata table anew, or drops it."""

from typing import Annotated

import typer

from lakewright.cli.options import ProjectFile, TableArgument
from lakewright.cli.targets import open_target
from lakewright.cli.terminal import say
from lakewright.errors import ConfigError


def metadata(
    table: TableArgument,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Build it from the files in storage.")] = False,
    drop: Annotated[bool, typer.Option("--drop", help="Delete it. Readers then list storage.")] = False,
    project_file: ProjectFile = None,
) -> None:
    """Build or drop Hudi's metadata table, which lists a table's files.

    Commits keep it right unaided. `doctor` compares it with storage.
    """
    if rebuild == drop:
        raise ConfigError("Give either --rebuild or --drop.")
    with open_target(table, project_file) as target:
        if rebuild:
            target.table.maintenance.rebuild_metadata_table()
        elif target.project and target.project.config.tables[table].policy.metadata_table:
            raise ConfigError(f"The next commit would build it again. First take `metadata_table` off {table}.")
        else:
            target.table.maintenance.drop_metadata_table()
    say(f"{table}: {'built' if rebuild else 'dropped'} the metadata table")
