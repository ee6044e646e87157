"""TRANSITIONAL"""

from lakewright.format.archive.history_writer import HistoryWriter
from lakewright.format.archive.log_writer import ArchiveLogWriter
from lakewright.format.dialects import DIALECTS
from lakewright.storage import Storage


def archive_writer(storage: Storage, version: int) -> HistoryWriter | ArchiveLogWriter:
    return DIALECTS[version].archive_writer(storage)
