"""This module changes `hoodie.properties` in one step, since a lock can be lost between two."""

from collections.abc import Mapping

from lakewright.errors import WriteConflictError
from lakewright.format import layout
from lakewright.format.properties import TableProperties
from lakewright.snapshot.snapshot import load_any_properties
from lakewright.storage import Storage


def update_properties(storage: Storage, changes: Mapping[str, str | None]) -> TableProperties:
    """Call it under the table's lock. None removes a key. Hudi's checksum covers only the table's name, so it stays."""
    found = storage.get_versioned(layout.PROPERTIES)
    old = load_any_properties(storage)
    values = {key: value for key, value in {**old.values, **changes}.items() if value is not None}
    new = TableProperties(old.location, values)
    if values != old.values or old.is_repaired or not found:
        if not storage.replace_if_match(layout.PROPERTIES, new.encode(), found.version if found else None):
            where = f"{storage.location}/{layout.PROPERTIES}"
            raise WriteConflictError(f"Another writer is changing {where}. Run this again.")
        if new.spare != old.spare:
            store_spare(storage, new)
    storage.delete(f"{layout.PROPERTIES}.backup")  # Hudi leaves one if it dies while it rewrites the file
    return new


def store_spare(storage: Storage, properties: TableProperties) -> None:
    """Store a copy of the properties that Spark SQL's CREATE TABLE would drop."""
    storage.delete(layout.SPARE_PROPERTIES)
    storage.put_if_absent(layout.SPARE_PROPERTIES, properties.spare)
