"""Cleans and archives the metadata table. Each compaction that stays on its timeline keeps its files.

Spark's restore counts on that: it goes back to such a compaction, or else builds the metadata table again.
"""

from functools import partial

from lakewright.execution.threads import Executor
from lakewright.format.archive.readers import ArchivedInstant
from lakewright.format.instants import Instant
from lakewright.metadata.table import MetadataTable

# The slice before the newest stays for reads that are under way.
_SLICES_KEPT, _MOST_SLICES = 2, 4


def clean_and_archive(table: MetadataTable) -> bool:
    """Delete old slices and archive their instants, once there are enough. Return whether there were."""
    if len(table.committed_bases) <= _MOST_SLICES:
        return False
    storage, start = table.storage, table.committed_bases[-_SLICES_KEPT].time
    executor = Executor(storage.parallel_calls)
    completed = sorted((each for each in table.listed if each.completed), key=lambda each: each.requested)
    to_archive = [each for each in completed if max(each.requested, each.last_time) < start]

    writer = table.dialect.archive_writer(storage)
    new = (each for each in to_archive if not writer.found.find(each.requested))
    writer.add(executor.run(partial(_read, table, each) for each in new))
    # Base files last, so that a run which dies here is made again.
    logs = (log for log in table.logs if table.joins_at(log) < start and table.is_committed(log.time))
    times = {each.requested for each in to_archive}
    for paths in (
        [log.path for log in logs],
        [path for each, path in table.listed.items() if each.requested in times and not each.completed],
        [table.listed[each] for each in to_archive],
        [base.path for base in table.bases if base.time < start],
    ):
        table.storage.delete_all(paths)
    writer.merge()
    return True


def _read(table: MetadataTable, completed: Instant) -> ArchivedInstant:
    requested = completed.as_requested("compact" if completed.action == "commit" else "")
    plan = table.storage.get(table.listed[requested]) if requested in table.listed else b""
    return ArchivedInstant(requested, plan, completed, table.storage.get(table.listed[completed]))
