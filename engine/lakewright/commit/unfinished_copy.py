"""The table that a migration fills. Until it is finished nobody can open it, and the next migration replaces it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa

from lakewright.commit.committer import Committer
from lakewright.commit.creation import create_table
from lakewright.commit.ownership import claim_if_abandoned, remove_heartbeat
from lakewright.commit.properties_file import update_properties
from lakewright.config.table import TableContract, TablePolicy
from lakewright.errors import BusyError, LakewrightError
from lakewright.format import layout
from lakewright.format.file_names import DataFileName
from lakewright.format.properties import UNFINISHED, TableProperties
from lakewright.storage import Storage
from lakewright.storage.base import LEASE_FILE, LOCK_FILES

_CLAIM = "migration"
_KEPT_WHILE_CLEARING = (layout.PROPERTIES, layout.HEARTBEATS, LEASE_FILE, LOCK_FILES)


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
