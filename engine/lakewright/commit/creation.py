"""Makes an empty table. Its properties file appears whole, and only one creator's does."""

import pyarrow as pa

from lakewright.commit.committer import Committer
from lakewright.commit.properties_file import keep_spare
from lakewright.config.table import TableContract, TablePolicy
from lakewright.errors import TableExistsError
from lakewright.format import layout
from lakewright.format.dialects import DIALECTS
from lakewright.format.properties import TableProperties
from lakewright.snapshot.snapshot import load_properties
from lakewright.snapshot.timeline import Timeline
from lakewright.storage import Storage


def create_table(storage: Storage, schema: pa.Schema, contract: TableContract, policy: TablePolicy) -> None:
    in_use = any(not entry.name.startswith(".") for entry in storage.list("")) or any(
        Timeline.load(storage, version).instants for version in DIALECTS
    )
    if not any(layout.join(layout.META, entry.name) == layout.PROPERTIES for entry in storage.list(layout.META)):
        if in_use:
            raise TableExistsError(
                f"{storage.location} is not a Hudi table, but holds files. Choose a folder that is new or empty."
            )
        storage.make_folder(DIALECTS[contract.version].timeline_folder)
        properties = TableProperties.new(storage.location, schema, contract, policy)
        if storage.put_if_absent(layout.PROPERTIES, properties.encode()):
            keep_spare(storage, properties)
            return
    differences = "; ".join(load_properties(storage).contract.differences(contract))
    raise TableExistsError(
        f"{storage.location} is a table already"
        + (f", and its contract cannot change: {differences}" if differences else "")
        + ". Use Table.open, or choose another folder."
    )


def discard_if_unwritten(committer: Committer) -> None:
    storage = committer.storage
    with committer.locked():
        snapshot = committer.snapshot()
        if not snapshot.timeline.instants:
            storage.delete(layout.PROPERTIES)
            # No lock fences a delete: a write may have begun while this process stood still.
            if Timeline.load(storage, snapshot.timeline.version).instants:
                storage.put_if_absent(layout.PROPERTIES, snapshot.properties.encode())
            else:
                storage.delete(layout.SPARE_PROPERTIES)
