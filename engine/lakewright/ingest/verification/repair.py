"""A repair writes the database's version of each key that differs, while the table's sources go on.

Its rows count as having arrived before the database was read, and take the position of the version that they replace.
So they beat all that the table had then, and lose to every change that came or comes later. Such a change may be older
than they are, but then the changes after it will follow.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import pyarrow as pa

from lakewright.cdc.unchanged import UNAVAILABLE
from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.project import TableConfig
from lakewright.config.source import POSITION
from lakewright.errors import BusyError, CheckpointConflictError, ConfigError
from lakewright.execution.batches import resized
from lakewright.execution.memory import release_free_memory
from lakewright.format.instants import Instant
from lakewright.ingest.alterations import retype_for
from lakewright.ingest.gaps import Gaps
from lakewright.ingest.late_load import awaits_load
from lakewright.ingest.subscriptions import source_configs
from lakewright.ingest.typing.spellings import Spellings
from lakewright.ingest.verification.readings import Reading, last_commit
from lakewright.ingest.verification.reports import Verification
from lakewright.schema.hints import NAMES
from lakewright.schema.meta import DELETED
from lakewright.schema.roles import delete_markers
from lakewright.snapshot.snapshot import Snapshot
from lakewright.table import Table

# As for a later snapshot's row, a negative position stands for that of the stored version.
_STORED_POSITION = -(2**63 - 1)


def check_repairable(config: TableConfig, table: Table) -> None:
    if not config.contract.merge_spec.is_native:
        cause = f"its merge rule is {config.contract.merge}, under which a new row does not replace the stored one"
        remedy = "Load a new table."
    elif len(config.sources) > 1 and not config.has_explicit_verify:
        cause = "it has several sources, and the database of its load may lack the rows of the others"
        remedy = "Name under `verify` a table or a view that has all its rows."
    elif not _has_matching_transform(config):
        cause = "its sources and its database have different transforms, so a repair could undo a mask or a filter"
        remedy = "Give it a `verify` section with the `transform` that makes the table's rows of the database's."
    elif awaits_load(config, table):
        cause, remedy = "its initial load has not finished", f"Run `lakewright load {config.name}`."
    else:
        return
    raise ConfigError(f"Table {config.name!r} cannot be repaired: {cause}. {remedy}")


def refuse_to_delete_most(found: Verification) -> None:
    if 2 * found.extra > found.table_rows:
        raise ConfigError(
            f"A repair would delete {found.extra:,} of the {found.table_rows:,} rows of table {found.table!r}, so "
            "nothing was changed. Check that it names the right database. If it does, run "
            f"`lakewright resync {found.table}`."
        )


def commit_corrections(
    table: Table, reading: Reading, corrections: Iterable[tuple[pa.RecordBatch, bool]]
) -> Iterator[Instant]:
    """Make one commit for each `next`. Each is small enough to leave the table's sources their turn."""
    changes = (_as_changes(batch, is_delete, reading) for batch, is_delete in corrections if batch.num_rows)
    read_for, storage = reading.began.schema, table.context.storage
    for number, rows in enumerate(resized(changes, table.policy.memory_budget // 8)):
        if number == 0 and retype_for(table, read_for, reading.schema):
            read_for = table.schema
        with table.open_write("upsert", rows.schema, arrived_after=last_commit(reading.began)) as write:
            write.append([rows])
            instant = write.commit(_spelling_moves(reading, Snapshot.load(storage)), read_for=read_for)
        del rows
        release_free_memory()
        yield instant


def forget_gaps(config: TableConfig, table: Table, before: Snapshot) -> Instant | None:
    """Record that the rows were checked. A record that has changed since `before` may tell of a new gap, and stays."""
    moves = [move for source in config.sources for move in Gaps.read(before, source).checked().moves()]
    with suppress(CheckpointConflictError):
        return table.upsert(table.schema.empty_table(), checkpoint=moves) if moves else None
    return None


def _has_matching_transform(config: TableConfig) -> bool:
    assert config.verify
    is_chosen = config.has_explicit_verify and config.verify.transform is not None
    return is_chosen or all(each.transform == config.verify.transform for each in source_configs(config).values())


def _as_changes(batch: pa.RecordBatch, is_delete: bool, reading: Reading) -> pa.Table:
    schema, rows = reading.schema, pa.Table.from_batches([batch])
    added = dict.fromkeys([*delete_markers(schema, reading.began.contract), DELETED], pa.scalar(is_delete))
    ours = {POSITION: pa.scalar(_STORED_POSITION, pa.int64()), UNAVAILABLE: pa.scalar(None, NAMES)}
    for name, value in (added | {name: value for name, value in ours.items() if name in schema.names}).items():
        rows = rows.append_column(name, pa.repeat(value, rows.num_rows))
    return rows


def _spelling_moves(reading: Reading, now: Snapshot) -> list[CheckpointMove]:
    """Store what the database's rows have told of new columns, over what the sources have told meanwhile."""
    spellings, before, after = Spellings.of(now), Spellings.of(reading.began).untyped, reading.spellings.untyped
    if not spellings.add_names(reading.spellings):
        raise BusyError(f"{now.storage.location} gained a column during the repair. Run it again.")
    spellings.untyped = (spellings.untyped - (before - after)) | (after - before)
    return spellings.moves(now)
