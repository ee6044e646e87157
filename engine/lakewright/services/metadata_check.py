"""The doctor compares the metadata table with storage."""

from collections.abc import Iterator
from typing import NamedTuple

from lakewright.errors import CorruptTableError, UnsupportedTableError
from lakewright.format.listings import PARTITIONS, key_of, partition_of
from lakewright.metadata.properties import has_metadata_table
from lakewright.metadata.table import FOLDER
from lakewright.snapshot.files import data_files
from lakewright.snapshot.listed import listed_files
from lakewright.snapshot.snapshot import Snapshot
from lakewright.storage import Entry


class Difference(NamedTuple):
    path: str
    problem: str
    misleads_readers: bool = True


def differences(snapshot: Snapshot) -> Iterator[Difference]:
    """Compare with a snapshot that lists storage, leaving out later commits' files and those being deleted."""
    if not has_metadata_table(snapshot.properties):
        return
    timeline, inventory = snapshot.timeline, snapshot.inventory
    current = [file for each in snapshot.latest_slices for file in each.files]
    stored = {file.path for group in inventory.groups for file in inventory.files(group) if not file.missing}
    is_deleting = timeline.pending("clean", "restore") or Snapshot.load(snapshot.storage).timeline.pending(
        "clean", "restore"
    )
    try:
        listed = listed_files(timeline, lambda _: True)
    except (CorruptTableError, UnsupportedTableError) as error:
        yield Difference(FOLDER, f"It cannot be read: {error.__cause__ or 'its files are gone'}.")
        return
    partitions = listed.pop(PARTITIONS, {})
    # Hudi 0.15 may leave a log that holds only a rollback unlisted, and no commit names that.
    for file in (file for file in current if not file.missing and (file.committed_size or not file.is_log)):
        size = listed.get(key := key_of(file.partition), {}).get(file.name)
        if size is None or key not in partitions:
            yield Difference(file.path, "The metadata table does not list it, so Spark misses its rows.")
        elif size < (file.committed_size or 0):
            yield Difference(file.path, f"The metadata table has {size} of its {file.committed_size} bytes.")
    reported = {file.path for file in current}
    for key, files in listed.items() if not is_deleting else ():
        for file in data_files(partition_of(key), (Entry(name, False, size, 0) for name, size in files.items())):
            if file.path not in stored and file.path not in reported and timeline.is_committed(file.instant):
                yield Difference(file.path, "The metadata table lists it, and it is gone.", False)
