"""This module makes an empty table. Its properties file appears whole, and only one creator's does.

The table that a migration fills is unfinished at first: nobody can open it, and the next migration replaces it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa

from lakewright.commit.committer import Committer
from lakewright.commit.ownership import claim_if_abandoned, remove_heartbeat
from lakewright.commit.properties_file import store_spare, update_properties
from lakewright.config.table import TableContract, TablePolicy
from lakewright.errors import BusyError, LakewrightError, TableExistsError
from lakewright.format import layout
from lakewright.format.dialects import DIALECTS
from lakewright.format.file_names import DataFileName
from lakewright.format.properties import UNFINISHED, TableProperties, partition_metadata
from lakewright.snapshot.snapshot import load_properties
from lakewright.snapshot.timeline import Timeline
from lakewright.storage import Entry, Storage
from lakewright.storage.base import LEASE_FILE, LOCK_FILES

_CLAIM = "migration"
_KEPT_WHILE_CLEARING = (layout.PROPERTIES, layout.HEARTBEATS, LEASE_FILE, LOCK_FILES)


def create_table(
    storage: Storage, schema: pa.Schema, contract: TableContract, policy: TablePolicy, *, unfinished: bool = False
) -> None:
    """Create a table in a folder that is new or empty. An `unfinished` one cannot be opened until it is finished."""
    versions = {dialect.timeline_folder: version for version, dialect in DIALECTS.items()}.values()  # one a folder
    has_visible_files = any(not entry.name.startswith(".") for entry in storage.list(""))
    in_use = has_visible_files or any(Timeline.load(storage, version).instants for version in versions)
    if not any(layout.join(layout.META, entry.name) == layout.PROPERTIES for entry in storage.list(layout.META)):
        if in_use:
            raise TableExistsError(
                f"{storage.location} is not a Hudi table, but holds files. Choose a folder that is new or empty."
            )
        storage.make_folder(DIALECTS[contract.version].timeline_folder)
        properties = TableProperties.new(storage.location, schema, contract, policy)
        values = {**properties.values, UNFINISHED: "true"} if unfinished else properties.values
        if storage.put_if_absent(layout.PROPERTIES, TableProperties(storage.location, values).encode()):
            store_spare(storage, properties)
            return
    differences = "; ".join(load_properties(storage).contract.differences(contract))
    remark = f", and its contract cannot change: {differences}" if differences else ""
    raise TableExistsError(f"{storage.location} is a table already{remark}. Use Table.open, or choose another folder.")


def discard_if_unwritten(committer: Committer) -> None:
    """Undo `create_table` after a first write that failed. The result is always an empty folder or a table."""
    storage = committer.storage
    with committer.locked():
        snapshot = committer.snapshot()
        # A marker that remains stands for an upload that may yet land.
        if snapshot.timeline.instants or storage.list(layout.MARKERS):
            return
        paths = list(_visible_paths(storage))
        partitions = [folder for folder, entry in paths if entry.name == layout.PARTITION_METADATA]
        folders = [layout.join(folder, entry.name) for folder, entry in paths if entry.is_folder]
        if len(partitions) + len(folders) < len(paths):
            return
        storage.delete_all(layout.join(partition, layout.PARTITION_METADATA) for partition in partitions)
        for folder in folders:
            storage.remove_folder(folder)
        storage.delete(layout.PROPERTIES)
        # No lock fences a delete: a write may have begun while this process stood still.
        if latest := Timeline.load(storage, snapshot.timeline.version).latest:
            storage.put_if_absent(layout.PROPERTIES, snapshot.properties.encode())
            for partition in partitions:
                path = layout.join(partition, layout.PARTITION_METADATA)
                storage.put_if_absent(path, partition_metadata(partition, latest))
        else:
            storage.delete(layout.SPARE_PROPERTIES)


def _visible_paths(storage: Storage, folder: str = "") -> Iterator[tuple[str, Entry]]:
    """Yield each entry with its folder, children first. Of the root's hidden entries, only Hudi's marker counts."""
    for entry in storage.list(folder):
        if folder or not entry.name.startswith(".") or entry.name == layout.PARTITION_METADATA:
            if entry.is_folder:
                yield from _visible_paths(storage, layout.join(folder, entry.name))
            yield folder, entry


def is_unfinished_copy(storage: Storage) -> bool:
    found = storage.get_versioned(layout.PROPERTIES)
    return found is not None and UNFINISHED in TableProperties.decode(storage.location, found.content).values


@contextmanager
def unfinished_copy(
    committer: Committer, schema: pa.Schema, contract: TableContract, policy: TablePolicy
) -> Iterator[None]:
    """Create a table for the block to fill. It is finished if the block ends well, and otherwise removed."""
    storage = committer.storage
    if not (is_leftover := is_unfinished_copy(storage)):
        create_table(storage, schema, contract, policy, unfinished=True)
    with committer.locked():
        claim = claim_if_abandoned(storage, committer.clock, _CLAIM, committer.context.policy.lock_expiry)
    if claim is None:
        raise BusyError(f"Another migration is filling {storage.location}. Let it finish, or choose another folder.")
    try:
        if is_leftover:
            _remove(committer)
            create_table(storage, schema, contract, policy, unfinished=True)
        try:
            yield
        except BaseException:
            with suppress(LakewrightError):  # What is left is still marked, so the next migration removes it.
                _remove(committer)
            raise
        with committer.locked():
            update_properties(storage, {UNFINISHED: None})
    finally:
        claim.release()
        with suppress(LakewrightError):
            remove_heartbeat(storage, _CLAIM)


def _remove(committer: Committer) -> None:
    # Taking the lock first publishes any file that a dead holder left in it, which would else land in the next copy.
    with committer.locked():
        if is_unfinished_copy(committer.storage):
            _clear(committer.storage, "")
            committer.storage.delete(layout.PROPERTIES)


def _clear(storage: Storage, folder: str) -> None:
    for entry in storage.list(folder):
        path = layout.join(folder, entry.name)
        # A table may be created beside hidden files, such as `.gitkeep`. Its own log files are hidden too.
        is_users = path.startswith(".") and not path.startswith(layout.META) and DataFileName.parse(path) is None
        if any(kept.startswith(f"{path}/") for kept in _KEPT_WHILE_CLEARING):
            _clear(storage, path)
        elif path not in _KEPT_WHILE_CLEARING and not is_users:
            (storage.delete_folder if entry.is_folder else storage.delete)(path)
