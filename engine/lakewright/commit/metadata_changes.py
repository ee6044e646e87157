"""This module works out what the metadata table must list: for the whole table, and for one instant."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from itertools import groupby

from lakewright.format import records
from lakewright.format.instants import SERVICE_OPERATIONS, WRITE_ACTIONS, Instant
from lakewright.format.listings import PARTITIONS, Listing, key_of, partition_of
from lakewright.format.properties import TableProperties
from lakewright.metadata.table import MetadataTable
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.log_writers import writers_of
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Moment, Timeline


def listings_from_storage(properties: TableProperties, timeline: Timeline) -> Iterator[tuple[str, Listing]]:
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
        if files := {
            file.name: file.size for group in groups for file in inventory.files(group) if is_committed_file(file)
        }:
            partitions[key_of(partition)] = 0
            yield key_of(partition), files
    yield PARTITIONS, partitions


def changes_of(
    completed: Instant, content: bytes, timeline: Timeline, table: MetadataTable
) -> tuple[dict[str, Listing], bool]:
    """Return the changes of an instant that completes with `content`, and whether it is a service that wrote files."""
    record = records.decode(content)
    if completed.action in WRITE_ACTIONS:
        changes: dict[str, Listing] = {
            key_of(partition): {stat["path"].rpartition("/")[2]: stat["fileSizeInBytes"] for stat in stats}
            for partition, stats in record["partitionToWriteStats"].items()
        }
        return changes | {PARTITIONS: dict.fromkeys(changes, 0)}, record["operationType"].lower() in SERVICE_OPERATIONS
    pending = {instant.requested for instant in timeline.pending()}
    if completed.action == "restore":
        to_delete = {key: set(files) for key, files in table.listings(pending, lambda key: key != PARTITIONS)}
        return deletions(table, pending, _absent_from_storage(timeline, to_delete)), False
    deleted = {
        key_of(partition): {path.rpartition("/")[2] for path in each["successDeleteFiles"]}
        for partition, each in record["partitionMetadata"].items()
    }
    # An attempt that died may have deleted more of the plan's files.
    planned = timeline.plan(replace(completed, state="requested")).get("filePathsToBeDeletedPerPartition") or {}
    rest = {
        key: {each["filePath"].rpartition("/")[2] for each in files} - deleted.get(key, set())
        for partition, files in planned.items()
        if (key := key_of(partition))
    }
    to_delete = defaultdict(set, deleted)
    for key, names in _absent_from_storage(timeline, rest).items():
        to_delete[key] |= names
    return deletions(table, pending, to_delete), False


def deletions(table: MetadataTable, pending: Set[str], to_delete: Mapping[str, Set[str]]) -> dict[str, Listing]:
    """Return deletes of listed files only. Hudi would keep any other for ever, and warn of it at each read."""
    keys = {key for key, names in to_delete.items() if names}
    listed = table.listings(pending, keys.__contains__) if keys else ()
    return {key: dict.fromkeys(sorted(names)) for key, files in listed if (names := files.keys() & to_delete[key])}


def _absent_from_storage(timeline: Timeline, files: Mapping[str, set[str]]) -> dict[str, set[str]]:
    return {
        key: names - {entry.name for entry in timeline.storage.list(partition_of(key))}
        for key, names in files.items()
        if names
    }
