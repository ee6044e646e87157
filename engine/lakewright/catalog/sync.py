"""Bring a catalog up to a snapshot. Every step may be repeated, so a sync that stops halfway is simply run again."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, partial

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from lakewright.catalog.base import Catalog, ChangedMeanwhileError, Column, Entry, Partition, TypesRefusedError, Values
from lakewright.catalog.changes import Changes, Mark
from lakewright.catalog.deadline import Deadline
from lakewright.catalog.entries import Description, laid_over, place, require_at, same_columns
from lakewright.config.catalog import CatalogConfig
from lakewright.config.project import TableConfig
from lakewright.config.readers import what_nulls_do
from lakewright.errors import ConfigError
from lakewright.schema.partitions import NULL_PARTITION
from lakewright.snapshot.snapshot import Snapshot
from lakewright.text import get_logger

_log = get_logger(__name__)


@dataclass(frozen=True, slots=True)
class EntryReport:
    """What was done to one table of the catalog, or would be. `updated` is about its columns and properties."""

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
    """`entries` is empty if there was no cause to ask the catalog. `unmet` is what it refused, if it took the rest."""

    catalog: str
    database: str
    location: str
    dry_run: bool
    entries: tuple[EntryReport, ...]
    unmet: str | None


@dataclass(frozen=True, slots=True)
class _Plan:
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
    mark: Mark | None = None,
    limit: timedelta | None = None,
    *,
    dry_run: bool = False,
    on_rebuild: Callable[[], None] = lambda: None,
) -> tuple[SyncReport, Mark]:
    """With the `mark` of the last sync, only what came since. Without, compare everything.

    An earlier mark still holds after a failure, unless `on_rebuild` was called.
    """
    config = catalog_of(table)
    description = Description(snapshot, table.location, config)
    told = hashlib.sha256(repr(description.entries).encode()).hexdigest()
    changes = Changes.since(mark, snapshot, told)
    plans: list[_Plan] = []
    unmet = changes.mark.unmet
    if changes:
        # Listing a large table is not the catalog's time: it would leave none, at every try.
        with closing(connect(table, Deadline(limit))) as catalog:
            races = retry_if_exception_type(ChangedMeanwhileError)
            for attempt in Retrying(retry=races, stop=stop_after_attempt(3), reraise=True):
                with attempt:
                    stored = _stored(catalog, description, config)
                    if any(_touches_every_partition(now, wanted) for now, wanted in stored):
                        on_rebuild()
                        changes = changes if changes.is_whole else Changes.since(None, snapshot, told)
                    plans, unmet = [], None
                    for before, wanted in stored:
                        if not dry_run:
                            wanted, refusal = _define(catalog, before, wanted)
                            unmet = unmet or refusal
                        plans.append(_plan(catalog, description, changes, before, wanted))
                        if not dry_run:
                            _execute(catalog, plans[-1], description.progress, config)
    if (harm := what_nulls_do(table.readers)) and any(NULL_PARTITION in e.values for plan in plans for e in plan.add):
        _log.warning("Table %r has rows with a null partition value: %s", table.name, harm)
    entries = tuple(plan.report for plan in plans)
    report = SyncReport(config.type, config.database, description.location, dry_run, entries, unmet)
    return report, replace(changes.mark, unmet=unmet)


def check_access(table: TableConfig, snapshot: Snapshot | None) -> None:
    """Raise if the catalog cannot be read, or has another table under one of this one's names."""
    config = catalog_of(table)
    with closing(connect(table, Deadline(config.timeout))) as catalog:
        if snapshot:
            _stored(catalog, Description(snapshot, table.location, config), config)
            return
        for stored in filter(None, map(catalog.get_table, config.names(table.contract.type))):
            require_at(table.location, stored, _title(config, stored))


def _stored(catalog: Catalog, description: Description, config: CatalogConfig) -> list[tuple[Entry | None, Entry]]:
    """Each entry as it is and as it should be. All are looked at first, so that a refusal changes none."""
    found = ((catalog.get_table(wanted.name), wanted) for wanted in description.entries)
    return [(now, laid_over(wanted, now, _title(config, now)) if now else wanted) for now, wanted in found]


def _title(config: CatalogConfig, entry: Entry) -> str:
    return f"The catalog's table {config.database}.{entry.name}"


def _plan(catalog: Catalog, description: Description, changes: Changes, stored: Entry | None, wanted: Entry) -> _Plan:
    present, gone = (list(map(description.partition, paths)) for paths in (changes.present, changes.gone))
    registered: Iterable[Partition] = ()
    if stored and stored.partition_keys:
        by_values = not changes.is_whole and all(map(description.has_one_spelling, changes.present + changes.gone))
        registered = catalog.partitions(stored, [each.values for each in (*present, *gone)] if by_values else None)

    root = place(wanted.location) + "/"
    by_place, emptied = {place(each.location): each for each in present}, {place(each.location) for each in gone}
    is_outdated = cache(partial(_retyped, after=wanted.columns))
    update, drop, strays = [], [], dict[Values, Partition]()
    for each in registered:
        # Its folder identifies a partition, so one that Hudi registered under other values is not doubled.
        if match := by_place.pop(where := place(each.location), None):
            # Athena refuses a partition whose types differ from the table's. One that lacks a column is fine.
            if is_outdated(each.columns) or each.location.partition(":")[0] != match.location.partition(":")[0]:
                update.append(replace(each, location=match.location))
        elif where in emptied or (changes.is_whole and where.startswith(root)):
            drop.append(each)
        else:
            strays[each.values] = each
    add = [each for each in by_place.values() if each.values not in strays]
    update += [replace(strays[e.values], location=e.location) for e in by_place.values() if e.values in strays]
    return _Plan(stored, wanted, add, update, drop)


def _define(catalog: Catalog, stored: Entry | None, wanted: Entry) -> tuple[Entry, str | None]:
    """Create or update the entry. Columns that the catalog refuses must not hold up the others, or the partitions."""
    if stored is None:
        catalog.create_table(wanted)
        return wanted, None
    nested = {column.name: column for column in stored.columns if "<" in column.type}
    refusal = None
    for columns in dict.fromkeys(
        [wanted.columns, tuple(nested.get(c.name, c) for c in wanted.columns), stored.columns]
    ):
        entry = replace(wanted, columns=columns)
        try:
            if _differs(stored, entry):
                catalog.update_table(entry)
            break
        except TypesRefusedError as error:
            refusal = str(error)
    return entry, refusal


def _touches_every_partition(stored: Entry | None, wanted: Entry) -> bool:
    return stored is None or stored.location != wanted.location or bool(_retyped(stored.columns, wanted.columns))


def _retyped(before: Sequence[Column], after: Sequence[Column]) -> tuple[str, ...]:
    known = {column.name.lower(): column for column in before}
    return tuple(each.name for each in after if not same_columns((known.get(each.name, each),), (each,)))


def _differs(stored: Entry, wanted: Entry) -> bool:
    return not same_columns(stored.columns, wanted.columns) or replace(stored, columns=wanted.columns) != wanted


def _execute(catalog: Catalog, plan: _Plan, progress: dict[str, str], config: CatalogConfig) -> None:
    entry = plan.wanted
    catalog.drop_partitions(entry, plan.drop)
    catalog.add_partitions(entry, plan.add)
    catalog.update_partitions(entry, plan.update)
    # Last, since Hudi's own sync takes it as proof that all earlier partitions are there.
    if plan.report.changed and progress and (stored := catalog.get_table(entry.name)):
        entry = laid_over(entry, stored, _title(config, stored))
        catalog.update_table(replace(entry, parameters={**entry.parameters, **progress}))
