"""This module lists a table's quarantine, replays it under today's settings, or gives it up."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.project import TableConfig
from lakewright.errors import BusyError, ConfigError
from lakewright.format.instants import Instant
from lakewright.ingest.alterations import follow_settings
from lakewright.ingest.quarantine.bad_rows import replayed_parts
from lakewright.ingest.quarantine.order import later_replays, replay_note
from lakewright.ingest.quarantine.rejects import Rejects
from lakewright.ingest.quarantine.store import SUFFIX, Quarantine, QuarantinedRow, erase, erase_history
from lakewright.ingest.reader import BatchReader
from lakewright.ingest.sink import ReadResult, TableSink
from lakewright.ingest.subscriptions import error_context, source_configs, subscribe
from lakewright.ingest.tables import open_table
from lakewright.ingest.typing.evolution import with_declared
from lakewright.ingest.typing.spellings import Spellings
from lakewright.interop.sharing import open_committer
from lakewright.sources.registry import open_source
from lakewright.sources.rows import Known, Rejected
from lakewright.sources.source import Split, SplitContents
from lakewright.table import Table


@dataclass(frozen=True, slots=True)
class QuarantineReport:
    """`released` rows have left the quarantine. Of a replay's, the `ignored` ones lost to a newer row or delete."""

    source: str
    released: int
    ignored: int
    remaining: int
    instants: tuple[Instant, ...]


def quarantined_rows(config: TableConfig, source: str | None = None) -> Iterator[QuarantinedRow]:
    for quarantine in _quarantines(config, open_table(config), source).values():
        yield from quarantine


def drop_quarantine(config: TableConfig, source: str | None = None) -> list[QuarantineReport]:
    """Give the rows up. Their bytes are gone from the table's folder when this returns."""
    table, reports = open_table(config), []
    if dropped := _quarantines(config, table, source):
        kept = [each for name, each in _quarantines(config, table, None).items() if name not in dropped]
        # Erasing comes first, so that after a crash the rows still count, and are dropped again.
        erase(table.context.storage, list(dropped.values()), kept)
    for name, quarantine in dropped.items():
        instant = table.upsert(table.schema.empty_table(), checkpoint=quarantine.holding([]))
        reports.append(QuarantineReport(name, quarantine.recorded_rows, 0, 0, (instant,)))
    if source is None:
        _erase_replayed_rows(table)
    return reports


def _erase_replayed_rows(table: Table) -> None:
    """Earlier side files keep replayed rows for a restore. From now on only a savepoint is a reason to."""
    with (committer := open_committer(table.context)).locked():
        timeline = committer.snapshot().timeline
        saved = (timeline.metadata(timeline.commits[time]) for time in timeline.savepoints if time in timeline.commits)
        states = [timeline.extra_metadata, *(commit.extra_metadata for commit in saved)]
        kept = [
            Quarantine(name.removesuffix(SUFFIX), state.checkpoints, table.read_side_file)
            for state in filter(None, states)
            for name in state.checkpoints
            if name.endswith(SUFFIX)
        ]
        erase_history(table.context.storage, kept)


def replay_quarantine(config: TableConfig, source: str | None = None) -> list[QuarantineReport]:
    """A row counts as having arrived when it was set aside, so it never beats one that came after it."""
    table, settings = open_table(config), source_configs(config)
    follow_settings(config, table)
    names = [name for name in _quarantines(config, table, source) if name in settings]
    if source and source not in settings:
        raise ConfigError(f"The project file no longer has source {source!r}. Restore it, or drop its rows.")
    arrivals: dict[tuple[str, str], list[Rejected]] = {}
    for name in names:
        for row in _quarantine(table, name):
            arrivals.setdefault((row.after, name), []).append(row.rejected)
    instants: dict[str, list[Instant]] = {name: [] for name in names}
    released, reports = dict.fromkeys(names, 0), []
    with ExitStack() as stack:
        sources = {name: stack.enter_context(closing(open_source(settings[name]))) for name in names}
        for (after, name), rejected in sorted(arrivals.items()):
            with error_context(config, name):
                batch = sources[name].replay(subscribe(config), rejected)
                batch = batch if batch.splits else replace(batch, splits=[_StoredRows(rejected)])
                reader = BatchReader(config, settings[name], batch, Spellings.load(table))
                schema = with_declared(config, table.schema)
                if (still_bad := reader.with_fitting_schema(schema, partial(_count_bad, reader))) < len(rejected):
                    moves = partial(_move_without_replayed, table, name, after, rejected)
                    sink, later = TableSink(config), later_replays(table, after)
                    instants[name].append(
                        sink.write(table, settings[name], batch, moves, after, later_replays=later)[0]
                    )
                    released[name] += len(rejected) - still_bad
    for name, commits in instants.items():
        ignored = sum(instant.summary.rows_ignored for instant in commits if instant.summary)
        reports.append(QuarantineReport(name, released[name], ignored, len(_quarantine(table, name)), tuple(commits)))
    return reports


def _quarantine(table: Table, source: str) -> Quarantine:
    return Quarantine(source, table.checkpoints(), table.read_side_file)


def _quarantines(config: TableConfig, table: Table, wanted: str | None) -> dict[str, Quarantine]:
    """Return the quarantines that hold any rows, by source, even if the project file has lost it."""
    names = [name.removesuffix(SUFFIX) for name in table.checkpoints() if name.endswith(SUFFIX)]
    if wanted and wanted not in (*names, *source_configs(config)):
        known = ", ".join(source_configs(config))
        raise ConfigError(f"Table {config.name!r} has no source {wanted!r}. Name one of these: {known}.")
    return {name: rows for name in names if wanted in (None, name) and (rows := _quarantine(table, name)).recorded_rows}


@dataclass(frozen=True)
class _StoredRows(Split):
    """Quarantined rows that were kept with their values."""

    rejected: Sequence[Rejected]

    def read(self, known: Known) -> SplitContents:
        return SplitContents(replayed_parts(self.rejected), [each for each in self.rejected if not each.context])


def _count_bad(reader: BatchReader, schema: pa.Schema) -> int:
    """Read the rows in a dry run, so that rows which are as bad as ever cost no commit."""
    for _ in reader.rows(schema, rejects := Rejects()):
        pass
    return len(rejects.rows)


def _move_without_replayed(
    table: Table, source: str, after: str, replayed: Sequence[Rejected], read: ReadResult
) -> list[CheckpointMove]:
    """Return the move to the quarantine as it is now, which may have grown, less the rows that went in."""
    quarantine, tried = _quarantine(table, source), {each.position for each in replayed}
    rows = list(quarantine)
    if not tried <= {row.rejected.position for row in rows if row.after == after}:
        raise BusyError(f"Another process is replaying or dropping the quarantine of {source!r}. Run this again.")
    still_bad = {each.position: each for each in read.rejected}
    kept = []
    for row in rows:
        if row.after != after or row.rejected.position not in tried:
            kept.append(row)
        elif again := still_bad.get(row.rejected.position):
            kept.append(replace(row, rejected=replace(row.rejected, reason=again.reason, values=again.values)))
    return [quarantine.holding(kept), replay_note(table, after, [each.position for each in replayed], still_bad)]
