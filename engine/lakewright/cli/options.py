"""Several commands share these arguments and options."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

DEFAULT_PROJECT_FILE = Path("lakewright.yaml")


def _or_global(context: typer.Context, file: Path | None) -> Path | None:
    """Fall back on a `--project` that was given before the command."""
    return file or context.find_root().params.get("project_file")


_PROJECT_HELP = f"The project file.  [default: {DEFAULT_PROJECT_FILE}]"
ProjectFile = Annotated[Path | None, typer.Option("--project", metavar="FILE", callback=_or_global, help=_PROJECT_HELP)]
TableArgument = Annotated[str, typer.Argument(metavar="TABLE", help="A name from the project file, a path or a URL.")]
ProjectTable = Annotated[str, typer.Argument(metavar="TABLE", help="A table of the project file.")]
ProjectTables = Annotated[
    list[str] | None, typer.Argument(metavar="[TABLE]...", help="Tables of the project file.  [default: all]")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Report what would be done, and change nothing.")]
Limit = Annotated[int, typer.Option(min=0, metavar="N", help="List at most this many.")]
Port = Annotated[int, typer.Option(min=1, max=65535, metavar="N", help="The UI's port on 127.0.0.1.")]


def comma_separated(options: list[str] | None) -> list[str] | None:
    return [name.strip() for names in options for name in names.split(",")] if options else None


def duration(option: str, text: str | None) -> timedelta | None:
    from lakewright.config.values import parse_duration

    return parse_duration(option, text)
