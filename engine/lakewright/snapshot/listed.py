"""This module takes a table's files from its metadata table, which saves listing each folder."""

from collections.abc import Callable
from contextlib import suppress

from lakewright.errors import CorruptTableError, UnsupportedTableError
from lakewright.format.listings import PARTITIONS, partition_of
from lakewright.format.properties import TableProperties
from lakewright.metadata.properties import has_metadata_table
from lakewright.metadata.table import MetadataTable
from lakewright.snapshot.files import DataFile, data_files
from lakewright.snapshot.inventory import Inventory
from lakewright.snapshot.timeline import Moment, Timeline
from lakewright.storage import Entry


def listed_files(timeline: Timeline, wanted: Callable[[str], bool]) -> dict[str, dict[str, int]]:
    """Return each key's files and sizes. They are read after the timeline, so they include all its commits."""
    pending = {instant.requested for instant in timeline.pending()}
    table = MetadataTable.load(timeline.storage, timeline.dialect)
    return dict(table.listings(pending, lambda key: wanted(partition_of(key))))


def inventory_without_listing(
    properties: TableProperties, timeline: Timeline, wanted: Callable[[str], bool]
) -> Inventory | None:
    """Return None where storage must be listed after all."""
    # These two delete files before the metadata table hears of it.
    if not has_metadata_table(properties) or timeline.pending("clean", "restore"):
        return None
    with suppress(CorruptTableError, UnsupportedTableError):
        files: list[DataFile] = []
        for key, sizes in listed_files(timeline, lambda folder: folder != PARTITIONS and wanted(folder)).items():
            files += data_files(partition_of(key), (Entry(name, False, size, 0) for name, size in sizes.items()))
        inventory = Inventory(files, timeline, wanted)
        return None if _lacks_a_current_file(inventory, Moment(timeline)) else inventory
    return None


def _lacks_a_current_file(inventory: Inventory, moment: Moment) -> bool:
    """If the metadata table lacks a current file, a writer has committed without it."""

    def lacks(file: DataFile) -> bool:
        return file.missing or file.size < (file.committed_size or 0)

    groups = (group for group in inventory.groups if any(map(lacks, inventory.files(group))))
    return any(lacks(file) for group in groups for last in inventory.slices(group, moment)[-1:] for file in last.files)
