"""This module keeps a table's metadata table in step with its timeline, and small."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from itertools import groupby
from posixpath import basename
from typing import Self

from lakewright.commit.committer import CommitListener, Committer
from lakewright.commit.properties_file import update_properties
from lakewright.errors import BusyError, CorruptTableError, UnsupportedTableError
from lakewright.format import layout, records
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import (
    AFTER_EVERY_TIME,
    SERVICE_OPERATIONS,
    WRITE_ACTIONS,
    Instant,
    format_time,
    metadata_time_after,
    parse_time,
)
from lakewright.format.listings import PARTITIONS, Listing, key_of, partition_of
from lakewright.format.properties import TableProperties
from lakewright.metadata import properties as settings
from lakewright.metadata.table import FOLDER, MetadataTable
from lakewright.metadata.writer import Listings, MetadataWriter, clean_and_archive, discard, orphaned_logs
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.log_writers import writers_of
from lakewright.snapshot.snapshot import Snapshot, load_properties
from lakewright.snapshot.timeline import Moment, Timeline
from lakewright.storage import Storage

_INDEX_DEFINITIONS = f"{layout.META}/.index_defs"
# A compaction rewrites the whole listing under the lock, so a large one waits for more logs than Hudi's ten.
_FEWEST_LOGS, _MOST_LOGS, _BASE_BYTES_PER_LOG = 10, 100, 2**16


class MetadataUpdater:
    """This changes the metadata table during one hold of the lock, in which `timeline` was loaded."""

    def __init__(self, committer: Committer, timeline: Timeline, properties: TableProperties) -> None:
        self._committer, self._storage = committer, committer.storage
        self._timeline, self._properties = timeline, properties
        self._pending = {instant.requested for instant in timeline.pending()}
        self._table = MetadataTable.load(self._storage, timeline.dialect)

    @classmethod
    def of(cls, committer: Committer, timeline: Timeline) -> Self | None:
        """Return None if the table has no metadata table, and is to have none."""
        unchanged = committer.unchanged_snapshot
        properties = unchanged.properties if unchanged else _properties_now(committer.storage)
        is_wanted = committer.context.policy.metadata_table or settings.wants_metadata_table(properties)
        return cls(committer, timeline, properties) if is_wanted else None

    def record(self, completed: Instant, content: bytes) -> None:
        """List what an instant is about to commit."""
        self._change(partial(self._record, completed, content))

    def forget(self, paths: Iterable[str] = (), partitions: Iterable[str] = ()) -> None:
        """Unlist files and partitions that are about to be deleted outside any instant."""
        to_delete = defaultdict(set, {PARTITIONS: set(partitions)})
        for folder, _, name in (path.rpartition("/") for path in paths):
            to_delete[key_of(folder)].add(name)
        self._change(partial(self._forget, to_delete))

    def compacted_to(self, wanted: str) -> str:
        """Compact past `wanted` if possible. Return the time before which instants need no timeline to count."""
        if not self._table.committed_bases or self._table.base.time <= wanted:
            self._change(self._compact)
        return self._table.base.time if self._table.newest_logs else AFTER_EVERY_TIME

    def rebuild(self) -> None:
        """Build it from storage. It is enabled first, so that any commit finishes this if we do not."""
        self._require_no_indexing()
        self._properties = update_properties(self._storage, settings.enabling(self._properties))
        self._delete_indexes()
        self._reload()
        listings = _listings_from_storage(self._properties, self._timeline)
        self._writer().create(settings.own_properties(self._properties), listings)
        self._properties = update_properties(self._storage, settings.FILES_ALONE)
        self._reload()

    def _change(self, work: Callable[[], None]) -> None:
        """Run `work`, after building or repairing the metadata table if it needs that."""
        if not settings.has_metadata_table(self._properties):
            self.rebuild()
        elif settings.unmaintained_indexes(self._properties):
            self._require_no_indexing()
            self._properties = update_properties(self._storage, settings.FILES_ALONE)
            self._delete_indexes()
        try:
            self._recover()
            work()
        except (CorruptTableError, UnsupportedTableError):  # storage has all that it knew
            self.rebuild()
            work()

    def _forget(self, to_delete: Mapping[str, Set[str]]) -> None:
        if changes := self._deletions(to_delete):
            self._compact()  # Hudi merges logs among themselves first, where a delete would be spent on a repeated add
            if time := metadata_time_after(max(self._table.latest, self._timeline.latest)):
                self._writer().append(time, changes)

    def _record(self, completed: Instant, content: bytes) -> None:
        table, restores = self._table, (each for each in self._timeline.instants if each.action == "restore")
        most_logs = min(max(_FEWEST_LOGS, table.base.size // _BASE_BYTES_PER_LOG), _MOST_LOGS)
        # After a restore, names may come again, and Hudi's merging would confuse them with the old.
        if len(table.newest_logs) >= most_logs or any(i.completed and i.requested > table.base.time for i in restores):
            self._compact()
        record, is_write = records.decode(content), completed.action in WRITE_ACTIONS
        changes = _additions(record) if is_write else self._deletions(self._deleted_by(completed, record))
        if changes or completed.requested in self._table.writes:
            is_service = is_write and record["operationType"].lower() in SERVICE_OPERATIONS
            just_before = format_time(parse_time(completed.last_time) - timedelta(milliseconds=1))
            self._writer().append(completed.requested, changes, just_before, may_run_again=is_service)

    def _deleted_by(self, completed: Instant, record: records.Record) -> dict[str, set[str]]:
        """Return the names of the files that a cleaning, a rollback or a restore has deleted, by key."""
        if completed.action == "restore":
            listings = self._table.listings(self._pending, lambda key: key != PARTITIONS)
            return {key: self._absent_from_storage(key, set(files)) for key, files in list(listings)}
        deleted = defaultdict[str, set[str]](set)
        for partition, each in record["partitionMetadata"].items():
            deleted[key_of(partition)].update(map(basename, each["successDeleteFiles"]))
        # An attempt that died may have deleted more of the plan's files.
        plan = self._timeline.plan(replace(completed, state="requested"))
        for partition, files in (plan.get("filePathsToBeDeletedPerPartition") or {}).items():
            key, planned = key_of(partition), {basename(each["filePath"]) for each in files}
            deleted[key] |= self._absent_from_storage(key, planned - deleted[key])
        return deleted

    def _absent_from_storage(self, key: str, names: set[str]) -> set[str]:
        return names and names - {entry.name for entry in self._storage.list(partition_of(key))}

    def _deletions(self, to_delete: Mapping[str, Set[str]]) -> dict[str, Listing]:
        """Return deletes of listed files only. Hudi would keep any other for ever, and warn of it at each read."""
        keys = {key for key, names in to_delete.items() if names}
        listed = self._table.listings(self._pending, keys.__contains__) if keys else ()
        return {key: dict.fromkeys(sorted(names)) for key, files in listed if (names := files.keys() & to_delete[key])}

    def _recover(self) -> None:
        """Hudi too runs the metadata table's services under the lock, so the process of a pending one has died."""
        if logs := orphaned_logs(self._table):
            self._committer.confirm()  # else they may be the present holder's
            for log in logs:
                self._table.storage.delete(log.path)
            self._reload()
        for instant in [each for each in self._table.writes.values() if not each.completed]:
            if instant.action == "compaction" and instant.requested > self._table.base.time:
                self._execute_compaction(instant.requested)
            elif not self._timeline.get(instant.requested):
                self._committer.confirm()
                discard(self._table, instant.requested)
                self._reload()

    def _compact(self) -> None:
        table = self._table
        if any(table.writes[time].completed for time in self._pending & table.writes.keys()):
            return  # that one's process died between its two commits, and its changes may yet come to count
        time = table.dialect.metadata_compaction_time(self._timeline.instants, table.writes.values(), table.base.time)
        if time and time > table.base.time and time not in table.writes:
            self._writer().plan_compaction(time)
            self._execute_compaction(time)
            if clean_and_archive(self._table):
                self._delete_indexes()
                self._reload()

    def _execute_compaction(self, time: str) -> None:
        self._writer().compact(time, self._without_failed_writes(self._table.listings(self._pending, before=time)))
        self._reload()

    def _without_failed_writes(self, listings: Iterable[tuple[str, dict[str, int]]]) -> Listings:
        """Drop the files of failed writes, which Spark lists if they are there when it builds the table."""
        timeline, partitions = self._timeline, dict[str, int]()
        has_failed = cache(lambda t: t >= timeline.start and not timeline.get(t) and not timeline.is_committed(t))

        def is_kept(name: str) -> bool:
            parsed = DataFileName.parse(name)
            return not (parsed and timeline.dialect.names_its_writer(parsed) and has_failed(parsed.instant))

        for key, files in listings:
            if key == PARTITIONS:
                partitions |= files
            elif files := {name: size for name, size in files.items() if is_kept(name)}:
                partitions[key] = 0
                yield key, files
        yield PARTITIONS, partitions

    def _delete_indexes(self) -> None:
        for entry in self._table.storage.list(""):
            if entry.is_folder and entry.name not in (layout.META, settings.FILES):
                self._table.storage.delete_folder(entry.name)
        self._storage.delete_folder(_INDEX_DEFINITIONS)

    def _require_no_indexing(self) -> None:
        for indexing in self._timeline.pending("indexing"):
            raise BusyError(
                f"Hudi's indexer is building an index of {self._storage.location} in {indexing.requested}, which "
                "would lack this commit. Let it finish, or drop that index with Spark, then run this again."
            )

    def _writer(self) -> MetadataWriter:
        return MetadataWriter(self._table, self._committer.publish, self._committer.next_time(self._timeline))

    def _reload(self) -> None:
        self._table = MetadataTable.load(self._storage, self._timeline.dialect)


class MetadataListener(CommitListener):
    """This commits each instant to the metadata table first, as Hudi does."""

    def before_commit(self, committer: Committer, now: Timeline, completed: Instant, content: bytes) -> None:
        if updater := MetadataUpdater.of(committer, now):
            updater.record(completed, content)

    def before_undo(self, committer: Committer, requested: str) -> None:
        """Once the instant is no longer pending, Hudi would count the files that were listed for it."""
        if settings.has_metadata_table(properties := _properties_now(committer.storage)):
            with suppress(CorruptTableError):  # the next commit builds it again
                discard(MetadataTable.load(committer.storage, properties.dialect), requested)


def rebuild(committer: Committer) -> None:
    with committer.locked():
        snapshot = committer.snapshot()
        committer.other_engines.refuse_if_unlocked(snapshot.timeline)
        MetadataUpdater(committer, snapshot.timeline, snapshot.properties).rebuild()


def drop(committer: Committer) -> None:
    with committer.locked():
        snapshot = committer.snapshot()
        committer.other_engines.refuse_if_unlocked(snapshot.timeline)
        update_properties(committer.storage, settings.disabling(snapshot.properties))
        for folder in (FOLDER, _INDEX_DEFINITIONS):
            committer.storage.delete_folder(folder)


def _properties_now(storage: Storage) -> TableProperties:
    """Read them again, in one call: another writer may have built the metadata table since the caller began."""
    with suppress(FileNotFoundError):
        return TableProperties.decode(storage.location, storage.get(layout.PROPERTIES))
    return load_properties(storage)


def _additions(commit: records.Record) -> dict[str, Listing]:
    changes: dict[str, Listing] = {
        key_of(partition): {basename(stat["path"]): stat["fileSizeInBytes"] for stat in stats}
        for partition, stats in commit["partitionToWriteStats"].items()
    }
    return changes | {PARTITIONS: dict.fromkeys(changes, 0)}


def _listings_from_storage(properties: TableProperties, timeline: Timeline) -> Listings:
    """Yield the committed files that storage has. Work under way lists its own when it completes."""
    inventory, partitions = Snapshot(properties, Moment(timeline)).inventory, {}

    def is_committed_file(file: DataFile) -> bool:
        if file.missing or not timeline.is_committed(file.instant):
            return False
        if file.committed_size is not None:
            return True
        if not timeline.dialect.names_its_writer(file.parsed):
            return any(map(timeline.is_committed, writers_of(timeline.storage, file)))
        if file.is_log:
            return True
        duplicates = (each for each in inventory.files(file.group) if each.instant == file.instant and not each.is_log)
        return all(each.committed_size is None for each in duplicates)

    for partition, groups in groupby(inventory.groups, lambda group: group.partition):
        stored = (file for group in groups for file in inventory.files(group))
        if files := {file.name: file.size for file in stored if is_committed_file(file)}:
            partitions[key_of(partition)] = 0
            yield key_of(partition), files
    yield PARTITIONS, partitions
