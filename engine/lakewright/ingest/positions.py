"""Where a table's sources stand, and moving one by hand.

A move is a commit of no rows. Beside the source's checkpoint it sets `SOURCE:moved`, by which the timeline tells it
from a batch: {"version": 1, "to": "latest", "at": "<time>"}.
"""

import json
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, LakewrightError, TableNotFoundError
from lakewright.format.instants import Instant
from lakewright.ingest.batches import no_side_file
from lakewright.ingest.quarantine.store import Quarantine
from lakewright.ingest.tables import create_table, new_schema, open_if_created
from lakewright.sources.kafka.streamer import Standing
from lakewright.sources.registry import all_sources, error_context, open_source, source_configs
from lakewright.table import Table

_MOVED = ":moved"


@dataclass(frozen=True, slots=True)
class SourcePosition:
    """`problem` says why `position` or `lag` could not be told."""

    source: str
    position: dict[str, object]
    lag: int | None
    quarantined: int
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class MoveReport:
    source: str
    before: dict[str, object]
    after: dict[str, object]
    instant: Instant | None = None  # None for a dry run


def find_source(config: TableConfig, name: str | None) -> SourceConfig:
    """With no name, the table's only source."""
    sources = source_configs(config)
    candidates = config.sources or sources
    if name is None and len(candidates) == 1:
        return next(iter(candidates.values()))
    if name is None or name not in sources:
        fault = f"has no source {name!r}" if name else "does not have exactly one source"
        raise ConfigError(f"Table {config.name!r} {fault}. Name one of these: {', '.join(sources) or 'it has none'}.")
    return sources[name]


def source_positions(config: TableConfig) -> list[SourcePosition]:
    table = open_if_created(config)
    checkpoints, read = (table.checkpoints(), table.read_side_file) if table else ({}, no_side_file)
    positions = []
    with all_sources(config) as sources:
        for source in sources:
            found = SourcePosition(source.name, {}, None, len(Quarantine(source.name, checkpoints, read)))
            try:
                source.refresh()
                checkpoint = Standing.of(table, config, source.config).checkpoint
                found = replace(found, position=source.describe(checkpoint, read))
                found = replace(found, lag=source.lag(checkpoint, read))
            except LakewrightError as error:
                found = replace(found, problem=str(error))
            positions.append(found)
    return positions


def move_source(config: TableConfig, name: str | None, to: str, *, dry_run: bool = False) -> MoveReport:
    """A table that does not exist yet is created, so that a stream can start anywhere."""
    table, settings = open_if_created(config), find_source(config, name)
    checkpoints, read = (table.checkpoints(), table.read_side_file) if table else ({}, no_side_file)
    with closing(open_source(config, settings)) as source, error_context(config, settings.name):
        source.refresh()
        standing = Standing.of(table, config, settings)
        before = source.describe(standing.checkpoint, read)
        move = source.moved(standing.checkpoint, read, to)
        after = source.describe(move.end, lambda name: move.side_files.get(name) or read(name))
        if dry_run:
            return MoveReport(source.name, before, after)
        if table is None:
            with all_sources(config, source) as sources:
                if (schema := new_schema(config, sources, needed=source.name)) is None:
                    raise TableNotFoundError(f"Table {config.name!r} has no row to tell its columns by. Load it first.")
            table = create_table(config, schema)
        note = json.dumps({"version": 1, "to": to[:200], "at": datetime.now(UTC).isoformat()})
        noted = CheckpointMove(source.name + _MOVED, checkpoints.get(source.name + _MOVED), note)
        instant = table.upsert(table.schema.empty_table(), checkpoint=[*standing.moves(move), noted])
        source.committed(move.end)
    return MoveReport(source.name, before, after, instant)


def recorded_moves(table: Table, *, archived: bool = False) -> dict[str, dict[str, str]]:
    """The `source` that a commit moved, and where `to`, by the commit's requested time."""
    return {
        requested: {"source": name.removesuffix(_MOVED), "to": json.loads(note)["to"]}
        for requested, changed in table.checkpoint_history(archived=archived).items()
        for name, note in changed.items()
        if name.endswith(_MOVED)
    }
