"""TRANSITIONAL"""

from lakewright.format.archive.readers import Archive, ArchivedInstant
from lakewright.format.dialects import DIALECTS
from lakewright.storage import Storage

__all__ = ["ArchivedInstant", "archive_of"]


def archive_of(storage: Storage, version: int) -> Archive:
    return DIALECTS[version].open_archive(storage)
