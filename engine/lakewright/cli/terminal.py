"""Commands print only through here, so users' text never acts as markup, an escape sequence or a line break."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.cells import cell_len

from lakewright.text import printable


def say(*lines: str) -> None:
    """Print each argument as exactly one line."""
    print(*map(printable, lines), sep="\n", flush=True)


def note(*lines: str) -> None:
    """Print lines on standard error, where a program that reads the command's output does not see them."""
    print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)


def print_json(value: object, indent: int | None = 2) -> None:
    """Print a value, which may hold reports, instants and durations."""
    print(json.dumps(value, indent=indent, default=as_json_value), flush=True)


def as_json_value(report: object) -> Any:
    from lakewright.project import reports

    return reports.as_json(report)


def aligned(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Lay rows out in columns, a line each whatever the terminal's width, so that names can be copied whole."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return [
        "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)).rstrip()
        for line in lines
    ]


@contextmanager
def progress(title: str, *, hidden: bool = False) -> Iterator[Callable[[str], None]]:
    """Show a spinner if standard error is a terminal, and yield a function that sets the step beside the title."""
    if hidden or not sys.stderr.isatty():
        yield lambda step: None
        return

    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task(printable(title), total=None)
        yield lambda step: display.update(task, description=printable(f"{title}: {step}"))
