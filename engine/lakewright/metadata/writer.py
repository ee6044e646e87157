"""The metadata table is written under the outer table's lock, through which each change is published."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from lakewright.errors import LakewrightError
from lakewright.execution.threads import Executor
from lakewright.format import layout, records
from lakewright.format.archive.base import ArchivedInstant
from lakewright.format.commits import WriteStat
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import Instant
from lakewright.format.listings import PARTITIONS, SCHEMA, Listing, encode_listings
from lakewright.format.log_file import BlockType, Header, write_block
from lakewright.format.properties import partition_metadata
from lakewright.metadata.properties import FILES
from lakewright.metadata.table import BEGINNING, File, MetadataTable

_FILE_ID = "files-0000-0"

Listings = Iterable[tuple[str, Listing]]
# The slice before the newest stays for reads that are under way.
_SLICES_KEPT, _MOST_SLICES = 2, 4


@dataclass(frozen=True)
class MetadataWriter:
    """This makes one change to `table`. `publish` takes paths from the outer table's root. `now` is an unused time."""

    table: MetadataTable
    publish: Callable[[str, bytes], None]
    now: str

    def create(self, properties: bytes, listings: Listings) -> None:
        """Replace all that `table` has. The old files go last, and by name, in case the lock has been lost."""
        table, storage = self.table, self.table.storage
        files = [*table.bases, *table.logs]
        used = {*(file.time for file in files), *(instant.requested for instant in table.listed)}
        numbers = range(table.dialect.first_metadata_commit, 1000)
        time = next(time for number in numbers if (time := f"{BEGINNING}{number:03}") not in used)
        with suppress(FileNotFoundError):
            if storage.get(layout.PROPERTIES) != properties:
                storage.delete(layout.PROPERTIES)
        storage.put_if_absent(layout.PROPERTIES, properties)
        storage.put_if_absent(layout.join(FILES, layout.PARTITION_METADATA), partition_metadata(FILES, time))
        content, count = encode_listings(listings)
        name = DataFileName(_FILE_ID, time, token=f"0-0-{self.now}", base_format="hfile")
        stat = WriteStat(FILES, name, len(content), count, inserts=count)
        self._publish(stat.path, content)
        self._complete(Instant(time, "deltacommit"), "BULK_INSERT", stat, self.now)
        storage.delete_all([*table.listed.values(), *(file.path for file in files)])
        for folder in (layout.HISTORY, layout.ARCHIVE, layout.MARKERS) if used else ():
            storage.delete_folder(folder)

    def append(self, time: str, changes: dict[str, Listing], completed: str = "", may_run_again: bool = False) -> None:
        """Complete the delta commit of this time, in place of any that an earlier attempt left."""
        table, instant = self.table, Instant(time, "deltacommit")
        earlier = table.writes.get(time)
        # Where an earlier attempt's completed file has the name that ours needs, it stays: no lock fences a delete.
        keeps_earlier = table.dialect.fixed_completion(time) is not None
        if not keeps_earlier:
            discard(table, time)
        content, count = encode_listings({PARTITIONS: {}, **changes}.items())
        sink = pa.BufferOutputStream()
        if earlier and keeps_earlier:
            header = {Header.INSTANT: time, Header.ROLLED_BACK: time, Header.COMMAND: "0"}
            write_block(sink, BlockType.COMMAND, header, pa.py_buffer(b""))
        write_block(sink, BlockType.HFILE, {Header.INSTANT: time, Header.SCHEMA: SCHEMA}, pa.py_buffer(content))
        log, base = sink.getvalue().to_pybytes(), table.base
        name = table.dialect.log_name(DataFileName(base.name.file_id, time), base.time, (f.name for f in table.logs))
        # Each log has a token of its own, so that nobody deletes it in place of another.
        name = replace(name, token=f"0-{self.now}-{time}")
        stat = WriteStat(FILES, name, len(log), count, previous=base.time, base_file=str(base.name))
        if may_run_again:  # then Spark must find this log if we die, or it would count once Spark has completed
            table.storage.put_if_absent(table.dialect.path_of(instant), b"")
            inflight = table.dialect.path_of(instant.pending("inflight"))
            table.storage.put_if_absent(inflight, self._encode("UPSERT_PREPPED", stat))
        try:
            self._publish(stat.path, log)
            if not (keeps_earlier and earlier and earlier.completed):
                self._complete(instant, "UPSERT_PREPPED", stat, completed)
        except LakewrightError:
            with suppress(LakewrightError):
                table.storage.delete(stat.path)
            raise

    def plan_compaction(self, time: str) -> None:
        """Hudi would hang later logs on a base file that no instant owns, and lose them. So the plan comes first."""
        base, logs = self.table.base, [log for log in self.table.newest_logs if self.table.joins_at(log) < time]
        operation = {
            "partitionPath": FILES,
            "fileId": base.name.file_id,
            "baseInstantTime": base.time,
            "dataFilePath": str(base.name),
            "deltaFilePaths": [str(log.name) for log in logs],
            "metrics": {"TOTAL_LOG_FILES_SIZE": float(sum(log.size for log in logs))},
        }
        plan = records.encode(records.COMPACTION_PLAN, {"version": 2, "operations": [operation]})
        self._publish(self.table.dialect.path_of(Instant(time, "compaction")), plan)

    def compact(self, time: str, listings: Listings) -> None:
        """Execute a plan, which may be Spark's."""
        storage, base, instant = self.table.storage, self.table.base, Instant(time, "compaction")
        name = DataFileName(base.name.file_id, time, base_format="hfile")
        content, count = encode_listings(listings)
        stat = WriteStat(FILES, name, len(content), count, previous=base.time)
        for other in (file for file in self.table.bases if file.time == time and file.name != name):
            storage.delete(other.path)
        storage.touch(self.table.dialect.path_of(instant.pending("inflight")))
        storage.put_if_absent(stat.path, content)  # an earlier attempt's is whole, and says the same
        self._complete(instant, "COMPACT", stat)

    def _complete(self, instant: Instant, operation: str, stat: WriteStat, earliest: str = "") -> None:
        # Hudi disregards a time of completion that is not as long as the base file's time.
        completed = max(earliest, self.table.latest, instant.requested)[:17]
        self._publish(self.table.dialect.path_of(instant.completed_at(completed)), self._encode(operation, stat))

    def _encode(self, operation: str, stat: WriteStat) -> bytes:
        # With no schema: ours has only the fields of this partition, and Spark would compact every other by it.
        record = {
            "operationType": operation,
            "compacted": operation == "COMPACT",
            "partitionToWriteStats": {FILES: [stat.to_record()]},
            "extraMetadata": {},
        }
        return self.table.dialect.encode_commit(records.COMMIT, record)

    def _publish(self, path: str, content: bytes) -> None:
        self.publish(self.table.storage.path(path), content)


def discard(table: MetadataTable, time: str) -> None:
    """Take back an instant's work. The logs go first: with no instant, an old one would pass for an archived one's."""
    listed = [each for each in table.listed if each.requested == time and each.action != "rollback"]

    def is_its_own(log: File) -> bool:
        if table.dialect.names_its_writer(log.name):
            return log.time == time
        return bool(listed) and log.time <= time and _writers(table, log) == {time}

    for path in [*(log.path for log in table.logs if is_its_own(log)), *(table.listed[each] for each in listed)]:
        table.storage.delete(path)
    if listed:
        table.storage.delete_folder(layout.join(layout.MARKERS, time))


def orphaned_logs(table: MetadataTable) -> list[File]:
    """Return the logs of a process that died before its delta commit. Hudi 0.15 stops reading at such a block."""
    if all(table.dialect.names_its_writer(log.name) for log in table.logs):
        return [log for log in table.logs if log.time not in table.writes and not table.is_committed(log.time)]
    last = [(log, _writers(table, log)) for log in table.logs[-1:]]
    known = {instant.requested for instant in table.listed}
    return [log for log, times in last if times and not any(t in known or table.is_committed(t) for t in times)]


def _writers(table: MetadataTable, log: File) -> set[str]:
    return {block.time for block in table.blocks(log)}


def clean_and_archive(table: MetadataTable) -> bool:
    """Delete old slices and archive their instants, once there are enough. Return whether there were.

    Each compaction that stays on the timeline keeps its files. Spark's restore goes back to one, or else rebuilds.
    """
    if len(table.committed_bases) <= _MOST_SLICES:
        return False
    storage, start = table.storage, table.committed_bases[-_SLICES_KEPT].time
    completed = sorted((each for each in table.listed if each.completed), key=lambda each: each.requested)
    to_archive = [each for each in completed if max(each.requested, each.last_time) < start]

    writer = table.dialect.archive_writer(storage)
    new = (each for each in to_archive if not writer.found.find(each.requested))
    writer.add(Executor(storage.parallel_calls).run(partial(_read_for_archive, table, each) for each in new))
    # Base files last, so that a run which dies here is made again.
    storage.delete_all([log.path for log in table.logs if table.joins_at(log) < start and table.is_committed(log.time)])
    times = {each.requested for each in to_archive}
    storage.delete_all([path for each, path in table.listed.items() if each.requested in times and not each.completed])
    storage.delete_all([table.listed[each] for each in to_archive])
    storage.delete_all([base.path for base in table.bases if base.time < start])
    writer.merge()
    return True


def _read_for_archive(table: MetadataTable, completed: Instant) -> ArchivedInstant:
    requested = completed.as_requested("compact" if completed.action == "commit" else "")
    plan = table.storage.get(table.listed[requested]) if requested in table.listed else b""
    return ArchivedInstant(requested, plan, completed, table.storage.get(table.listed[completed]))
