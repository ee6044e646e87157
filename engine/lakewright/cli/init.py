"""`init` starts a project, and `schema` tells editors what its file may hold."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from lakewright.cli.terminal import say

_FIRST_COMMANDS = ("validate", "load", "ingest", "window nightly", "read example")


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where the project goes.")] = Path()) -> None:
    """Start a project, with one table to try."""
    from lakewright.project.starter import write_starter_project

    say(f"Wrote {write_starter_project(folder)}. Try its example table, then describe your own there:", "")
    if folder != Path():
        say(f"  cd {shlex.quote(str(folder))}")
    for command in _FIRST_COMMANDS:
        say(f"  lakewright {command}")


def schema() -> None:
    """Print the project file's JSON Schema, for editors."""
    from lakewright.config.json_schema import schema_text

    print(schema_text(), end="")
