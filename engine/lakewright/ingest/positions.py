"""This module tells where a table's sources stand, and moves one by hand.

A move is a commit of no rows. Beside the source's checkpoint it sets `SOURCE:moved`, by which the timeline tells it
from a batch: {"version": 1, "to": "latest", "at": "<time>"}.
"""

import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime

from lakewright.commit.checkpoints import DOUBTFUL_NULLS, CheckpointMove
from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, LakewrightError, TableNotFoundError
from lakewright.format.instants import Instant
from lakewright.ingest.gaps import CHECKED, Gaps
from lakewright.ingest.quarantine.store import Quarantine
from lakewright.ingest.quarantine.updates import quarantine_moves
from lakewright.ingest.sink import TableSink
from lakewright.ingest.subscriptions import (
    StoredCheckpoint,
    all_sources,
    current_subscription,
    error_context,
    source_configs,
    subscribe,
)
from lakewright.ingest.tables import open_if_created
from lakewright.snapshot.snapshot import Snapshot
from lakewright.sources.registry import open_source
from lakewright.sources.source import Checkpoint, no_side_file
from lakewright.table import Table

_MOVED = ":moved"


@dataclass(frozen=True, slots=True)
class SourcePosition:
    """This says where a source stands. `problem` says why `position` or `lag` could not be told."""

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
    """Return the source of that name, or with no name the table's only one."""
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
                subscription = current_subscription(config, source.config, table)
                found = replace(found, position=source.describe(subscription))
                found = replace(found, lag=source.lag(subscription))
            except LakewrightError as error:
                found = replace(found, problem=str(error))
            positions.append(found)
    return positions


def move_source(config: TableConfig, name: str | None, to: str, *, dry_run: bool = False) -> MoveReport:
    """Move a source's checkpoint. A table that does not exist yet is created, so that a stream can start anywhere."""
    sink, settings = TableSink(config), find_source(config, name)
    table = sink.open()
    checkpoints, read = (table.checkpoints(), table.read_side_file) if table else ({}, no_side_file)
    with closing(open_source(settings)) as source, error_context(config, settings.name):
        stored = StoredCheckpoint.read(table, config, settings)
        before = replace(subscribe(config, stored.text, read), neighbours=stored.neighbours)
        is_checked = to == CHECKED and stored.text is not None
        described = source.describe(before)
        target = Checkpoint(str(stored.text)) if is_checked else source.seek(before, to)
        after = subscribe(config, target.text, lambda name: target.side_files.get(name) or read(name))
        report = MoveReport(source.name, described, source.describe(after))
        if dry_run:
            return report
        if (table := table or sink.create(source)) is None:
            raise TableNotFoundError(f"Table {config.name!r} has no row to tell its columns by. Load it first.")
        note = json.dumps({"version": 1, "to": to[:200], "at": sink.clock.now().isoformat()})
        noted = CheckpointMove(source.name + _MOVED, checkpoints.get(source.name + _MOVED), note)
        moves = [*stored.moves_to(target), *quarantine_moves(table, stored), noted]
        if is_checked:
            moves += Gaps.read(snapshot := Snapshot.load(table.context.storage), source.name).checked().moves()
            if doubts := snapshot.timeline.extra_metadata.checkpoints.get(DOUBTFUL_NULLS):
                moves.append(CheckpointMove(DOUBTFUL_NULLS, doubts, ""))
        instant = table.upsert(table.schema.empty_table(), checkpoint=moves)
        source.acknowledge(after)
    return replace(report, instant=instant)


def last_moved_at(checkpoints: Mapping[str, str]) -> datetime | None:
    """Return when any of a table's sources was last moved by hand."""
    notes = (json.loads(note) for name, note in checkpoints.items() if name.endswith(_MOVED))
    return max((datetime.fromisoformat(note["at"]) for note in notes), default=None)


def recorded_moves(table: Table, *, archived: bool = False) -> dict[str, dict[str, str]]:
    """Return the `source` that a commit moved, and where `to`, by the commit's requested time."""
    return {
        requested: {"source": name.removesuffix(_MOVED), "to": json.loads(note)["to"]}
        for requested, changed in table.checkpoint_history(archived=archived).items()
        for name, note in changed.items()
        if name.endswith(_MOVED)
    }
