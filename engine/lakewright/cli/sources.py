"""`checkpoint` and `quarantine` show where sources stand, and what they set aside."""

import json
from base64 import b64encode
from collections.abc import Mapping
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from lakewright.cli.options import AsJson, DryRun, Limit, ProjectFile, ProjectTable
from lakewright.cli.targets import name_in, open_project
from lakewright.cli.terminal import aligned, note, print_json, progress, say
from lakewright.errors import ConfigError
from lakewright.text import counted

if TYPE_CHECKING:
    from lakewright.config.table import TableContract
    from lakewright.ingest.quarantine.replay import QuarantineReport
    from lakewright.ingest.quarantine.store import QuarantinedRow

SourceName = Annotated[str | None, typer.Option("--source", metavar="NAME", help="One source, or initial_load.")]

_MAX_RAW_BYTES = 200


def checkpoint(
    table: ProjectTable,
    source: SourceName = None,
    to: Annotated[
        str | None, typer.Option(metavar="PLACE", help="Move it: earliest, latest, a file, a chunk or offsets.")
    ] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """Show where each source stands, or move one."""
    from lakewright.ingest.positions import find_source

    with open_project(project_file) as project:
        name = name_in(project.config, table)
        if to is not None:
            with progress(f"Moving a source of {name}") as show:
                move = project.sources(name, show).move(to, source, dry_run=dry_run)
            done = f"Moved {move.source} in commit {move.instant.requested}" if move.instant else None
            if as_json:
                print_json(move)
            else:
                say(done or f"Would move {move.source}")
                say(f"  from {_format_position(move.before)}", f"  to   {_format_position(move.after)}")
            if to not in ("latest", "truncated"):
                note(_effects_of_reading_again(project.table_config(name).contract))
            if to.startswith("after:"):
                note("Earlier files that were not ingested are skipped too.")
            return
        wanted = source and find_source(project.table_config(name), source).name
        positions = [each for each in project.sources(name).positions() if wanted in (None, each.source)]
    if as_json:
        print_json({"table": name, "sources": positions})
    else:
        rows = [
            (p.source, "?" if p.lag is None else p.lag, p.quarantined, _format_position(p.position)) for p in positions
        ]
        say(*aligned(("source", "lag", "quarantined", "position"), rows))
    for each in positions:
        if each.problem:
            note(f"Warning in {each.source}: {each.problem}")


def quarantine(
    table: ProjectTable,
    source: SourceName = None,
    replay: Annotated[bool, typer.Option("--replay", help="Try the rows again, under today's settings.")] = False,
    drop: Annotated[bool, typer.Option("--drop", help="Give the rows up.")] = False,
    limit: Limit = 100,
    as_json: AsJson = False,
    project_file: ProjectFile = None,
) -> None:
    """List the rows that were set aside, or replay them."""
    if replay and drop:
        raise ConfigError("Give --replay or --drop, not both.")
    with open_project(project_file) as project:
        name = name_in(project.config, table)
        if replay or drop:
            with progress(f"{'Replaying' if replay else 'Dropping'} the quarantine of {name}") as show:
                sources = project.sources(name, show)
                reports = sources.replay(source) if replay else sources.drop(source)
            _print_released(name, reports, replay, as_json)
            return
        rows = project.sources(name).quarantined(source)
        shown = list(islice(rows, limit))
        total = len(shown) + sum(1 for _ in rows)
    if as_json:
        print_json({"table": name, "count": total, "rows": list(map(_row_as_json, shown))})
        return
    for row in shown:
        say(f"{row.source}: {row.rejected.position}", f"  reason: {row.rejected.reason}")
        cut = "..." if len(row.rejected.raw) > _MAX_RAW_BYTES else ""
        say(f"  raw: {row.rejected.raw[:_MAX_RAW_BYTES].decode(errors='backslashreplace')}{cut}")
    hint = f"; --limit shows more than {limit}" if total > limit else ""
    say(f"{name}: {counted(total, 'row')} in quarantine{hint}")


def _effects_of_reading_again(contract: "TableContract") -> str:
    from lakewright.merge.registry import record_merger

    if record_merger(contract).counts_repeats:
        return "Warning: this table's merge rule counts twice any row that is read again."
    if not contract.compared:
        return "Any row that is read again overwrites newer ones, until the source has caught up."
    return "Any row that is read again replaces only rows that are not newer."


def _format_position(position: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {json.dumps(value, ensure_ascii=False)}" for name, value in position.items())


def _row_as_json(row: "QuarantinedRow") -> dict[str, object]:
    return {
        "source": row.source,
        "position": row.rejected.position,
        "reason": row.rejected.reason,
        "set_aside_at": row.set_aside_at.isoformat(),
        "raw": row.rejected.raw.decode(errors="backslashreplace"),
        "raw_base64": b64encode(row.rejected.raw).decode(),
    }


def _print_released(table: str, reports: "list[QuarantineReport]", replayed: bool, as_json: bool) -> None:
    if as_json:
        print_json({"table": table, "sources": reports})
        return
    for each in reports:
        replay_summary = f"replayed, of which {each.ignored:,} lost to newer rows; {each.remaining:,} still bad"
        say(f"{table}, {each.source}: {counted(each.released, 'row')} {replay_summary if replayed else 'dropped'}")
    if replayed and any(each.released for each in reports):
        note("The replayed lines stay in the table's history until it is cleaned. --drop erases them at once.")
    if not reports:
        say(f"{table}: nothing in quarantine")
