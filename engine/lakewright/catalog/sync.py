"""Bring a catalog up to a snapshot. Every step may be repeated, so a sync that stops halfway is simply run again."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, partial
from typing import NamedTuple

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from lakewright.catalog.base import Catalog, Column, Deadline, Entry, Partition, RaceError, TypesRefusedError, Values
from lakewright.catalog.changes import PartitionChanges, SyncMark
from lakewright.catalog.entries import TableDefinition, canonical_location, merge_entry, require_location, same_columns
from lakewright.config.catalog import CatalogConfig
from lakewright.config.project import TableConfig
from lakewright.config.readers import null_partition_warning
from lakewright.errors import ConfigError
from lakewright.schema.partitions import NULL_PARTITION
from lakewright.snapshot.snapshot import Snapshot
from lakewright.text import get_logger

_log = get_logger(__name__)


@dataclass(frozen=True, slots=True)
class EntryReport:
    """A sync did this to one table of the catalog, or would. `updated` is about its columns and properties."""

    name: str
    created: bool
    updated: bool
    columns_added: tuple[str, ...]
    columns_retyped: tuple[str, ...]
    partitions_added: int
    partitions_updated: int
    partitions_dropped: int

    @property
    def changed(self) -> bool:
        partitions = self.partitions_added + self.partitions_updated + self.partitions_dropped
        return self.created or self.updated or partitions > 0


@dataclass(frozen=True, slots=True)
class SyncReport:
    """A sync's `entries` are empty if it had no cause to ask the catalog. `unmet` is what the catalog refused."""

    catalog: str
    database: str
    location: str
    dry_run: bool
    entries: tuple[EntryReport, ...]
    unmet: str | None


class _Plan(NamedTuple):
    stored: Entry | None
    wanted: Entry
    add: Sequence[Partition]
    update: Sequence[Partition]
    drop: Sequence[Partition]

    @property
    def report(self) -> EntryReport:
        before, columns = (self.stored or self.wanted).columns, self.wanted.columns
        known = {column.name.lower() for column in before}
        return EntryReport(
            self.wanted.name,
            created=self.stored is None,
            updated=self.stored is not None and _differs(self.stored, self.wanted),
            columns_added=tuple(each.name for each in columns if each.name not in known),
            columns_retyped=_retyped(before, columns),
            partitions_added=len(self.add),
            partitions_updated=len(self.update),
            partitions_dropped=len(self.drop),
        )


def catalog_of(table: TableConfig) -> CatalogConfig:
    if table.catalog is None:
        raise ConfigError(f"Table {table.name!r} has no catalog. Add `catalog` to the project file.")
    return table.catalog


def connect(table: TableConfig, deadline: Deadline) -> Catalog:
    config = catalog_of(table)
    if config.type == "glue":
        from lakewright.catalog.glue import GlueCatalog

        return GlueCatalog(config, table.storage_options.get_secret_value(), deadline)
    try:
        from lakewright.catalog.hive import HiveCatalog
    except ImportError:
        raise ConfigError("The client for a Hive metastore is missing. Install lakewright[hive].") from None
    return HiveCatalog(config, deadline)


def sync(
    table: TableConfig,
    snapshot: Snapshot,
    mark: SyncMark | None = None,
    limit: timedelta | None = None,
    *,
    dry_run: bool = False,
    on_rebuild: Callable[[], None] = lambda: None,
) -> tuple[SyncReport, SyncMark]:
    """Sync what came after the `mark` of the last sync, or with no mark compare everything.

    An earlier mark still holds after a failure, unless `on_rebuild` was called.
    """
    config = catalog_of(table)
    definition = TableDefinition(snapshot, table.location, config)
    entries_hash = hashlib.sha256(repr(definition.entries).encode()).hexdigest()
    changes = PartitionChanges.since(mark, snapshot, entries_hash)
    plans: list[_Plan] = []
    unmet = changes.mark.unmet
    if changes:
        # Listing a large table is not the catalog's time: it would leave none, at every try.
        with closing(connect(table, Deadline(limit))) as catalog:
            for attempt in Retrying(retry=retry_if_exception_type(RaceError), stop=stop_after_attempt(3), reraise=True):
                with attempt:
                    entries = _read_entries(catalog, definition)
                    if any(_touches_every_partition(stored, wanted) for stored, wanted in entries):
                        on_rebuild()
                        if not changes.is_complete:
                            changes = PartitionChanges.since(None, snapshot, entries_hash)
                    results = [_sync_entry(catalog, definition, changes, *each, dry_run) for each in entries]
        plans = [plan for plan, _ in results]
        unmet = next((refusal for _, refusal in results if refusal), None)
    harm = null_partition_warning(table.readers)
    if harm and any(NULL_PARTITION in added.values for plan in plans for added in plan.add):
        _log.warning("Table %r has rows with a null partition value: %s", table.name, harm)
    reports = tuple(plan.report for plan in plans)
    report = SyncReport(config.type, config.database, definition.location, dry_run, reports, unmet)
    return report, replace(changes.mark, unmet=unmet)


def _sync_entry(
    catalog: Catalog, table: TableDefinition, changes: PartitionChanges, stored: Entry | None, entry: Entry, dry: bool
) -> tuple[_Plan, str | None]:
    """Make the stored entry this one, unless the run is `dry`. Also return why the catalog refused any columns."""
    entry, refusal = (entry, None) if dry else _define_table(catalog, stored, entry)
    plan = _plan_partitions(catalog, table, changes, stored, entry)
    if not dry:
        _execute(catalog, plan, table)
    return plan, refusal or (table.outgrown_key(stored) if stored else None)


def check_access(table: TableConfig, snapshot: Snapshot | None) -> None:
    """Raise if the catalog cannot be read, or has another table under one of this one's names."""
    config = catalog_of(table)
    with closing(connect(table, Deadline(config.timeout))) as catalog:
        if snapshot:
            _read_entries(catalog, TableDefinition(snapshot, table.location, config))
            return
        for stored in filter(None, map(catalog.get_table, config.names(table.contract.type))):
            require_location(table.location, stored, config.database)


def _read_entries(catalog: Catalog, definition: TableDefinition) -> list[tuple[Entry | None, Entry]]:
    """Pair each entry as it is with what it should be. All are read first, so that a refusal changes none."""
    found = ((catalog.get_table(wanted.name), wanted) for wanted in definition.entries)
    return [(now, merge_entry(wanted, now, definition.config.database) if now else wanted) for now, wanted in found]


def _plan_partitions(
    catalog: Catalog, definition: TableDefinition, changes: PartitionChanges, stored: Entry | None, wanted: Entry
) -> _Plan:
    present, gone = (list(map(definition.partition, paths)) for paths in (changes.present, changes.gone))
    registered: Iterable[Partition] = ()
    if stored and stored.partition_keys:
        paths = changes.present + changes.gone
        by_values = not changes.is_complete and all(map(definition.has_unambiguous_values, paths))
        registered = catalog.partitions(stored, [each.values for each in (*present, *gone)] if by_values else None)

    root = canonical_location(wanted.location) + "/"
    by_location = {canonical_location(each.location): each for each in present}
    emptied = {canonical_location(each.location) for each in gone}
    is_outdated = cache(partial(_retyped, after=wanted.columns))
    update, drop, elsewhere = [], [], dict[Values, Partition]()
    for each in registered:
        # Its folder identifies a partition, so one that Hudi registered under other values is not doubled.
        if match := by_location.pop(where := canonical_location(each.location), None):
            # Athena refuses a partition whose types differ from the table's. One that lacks a column is fine.
            if is_outdated(each.columns) or each.location.partition(":")[0] != match.location.partition(":")[0]:
                update.append(replace(each, location=match.location))
        elif where in emptied or (changes.is_complete and where.startswith(root)):
            drop.append(each)
        else:
            elsewhere[each.values] = each
    add = [each for each in by_location.values() if each.values not in elsewhere]
    misplaced = [each for each in by_location.values() if each.values in elsewhere]
    update += [replace(elsewhere[each.values], location=each.location) for each in misplaced]
    return _Plan(stored, wanted, add, update, drop)


def _define_table(catalog: Catalog, stored: Entry | None, wanted: Entry) -> tuple[Entry, str | None]:
    """Create or update the entry. Columns that the catalog refuses must not hold up the others, or the partitions."""
    if stored is None:
        catalog.create_table(wanted)
        return wanted, None
    nested = {column.name: column for column in stored.columns if "<" in column.type}
    refusal = None
    with_old_nested_types = tuple(nested.get(column.name, column) for column in wanted.columns)
    for columns in dict.fromkeys([wanted.columns, with_old_nested_types, stored.columns]):
        entry = replace(wanted, columns=columns)
        try:
            if _differs(stored, entry):
                catalog.update_table(entry)
            break
        except TypesRefusedError as error:
            if columns == stored.columns:  # so the types were not the cause
                raise
            refusal = str(error)
    return entry, refusal


def _touches_every_partition(stored: Entry | None, wanted: Entry) -> bool:
    return stored is None or stored.location != wanted.location or bool(_retyped(stored.columns, wanted.columns))


def _retyped(before: Sequence[Column], after: Sequence[Column]) -> tuple[str, ...]:
    known = {column.name.lower(): column for column in before}
    return tuple(each.name for each in after if not same_columns((known.get(each.name, each),), (each,)))


def _differs(stored: Entry, wanted: Entry) -> bool:
    return not same_columns(stored.columns, wanted.columns) or replace(stored, columns=wanted.columns) != wanted


def _execute(catalog: Catalog, plan: _Plan, definition: TableDefinition) -> None:
    entry, progress = plan.wanted, definition.progress
    catalog.drop_partitions(entry, plan.drop)
    catalog.add_partitions(entry, plan.add)
    catalog.update_partitions(entry, plan.update)
    # The progress goes last, since Hudi's own sync takes it as proof that all earlier partitions are there.
    if plan.report.changed and progress and (stored := catalog.get_table(entry.name)):
        entry = merge_entry(entry, stored, definition.config.database)
        catalog.update_table(replace(entry, parameters={**entry.parameters, **progress}))
