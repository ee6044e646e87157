"""The doctor checks a table against its own commits, by reading all of it. It changes nothing."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.services import service_that_settles
from lakewright.errors import CorruptTableError, UnsupportedTableError
from lakewright.execution.batches import flat, resized
from lakewright.execution.grouping import group_by
from lakewright.execution.hashing import hash_text
from lakewright.execution.shards import gather, shards_for, spread
from lakewright.execution.spill import SpillStore, load_all
from lakewright.execution.threads import Executor
from lakewright.format import layout
from lakewright.format.file_names import DataFileName
from lakewright.format.listings import PARTITIONS, key_of, partition_of
from lakewright.interop.writers import OtherWriters, unlocked_writer
from lakewright.metadata.properties import has_metadata_table
from lakewright.metadata.table import FOLDER
from lakewright.read.slices import SliceReader
from lakewright.schema.keys import identities
from lakewright.schema.meta import PARTITION_PATH, RECORD_KEY, with_meta_columns
from lakewright.services.listing import classify_orphans
from lakewright.services.state import TableState
from lakewright.side_files.registry import SIDE_FILE_KINDS
from lakewright.snapshot.files import FileSlice, data_files, list_folders
from lakewright.snapshot.inventory import listed_files
from lakewright.snapshot.snapshot import Snapshot
from lakewright.storage import Entry
from lakewright.storage.committed import error_context

Kind = Literal[
    "missing_file",
    "damaged_file",
    "doubled_key",
    "orphan",
    "foreign_file",
    "stuck_instant",
    "outside_writer",
    "metadata_table",
]

_MOST_OF_A_KIND = 100
_IDENTITY, _GROUP = "identity", "group"
_BACKUP = "Put it back from a backup, or run `lakewright restore` to a commit before {}."


@dataclass(frozen=True, slots=True)
class Finding:
    """`subject` is a path, a key or an instant. With `is_error`, reads fail or give wrong rows."""

    kind: Kind
    subject: str
    problem: str
    remedy: str
    is_error: bool = True


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """This says what was read and found. Up to 100 findings of each kind are given, and `more` counts the rest."""

    files: int
    rows: int
    findings: tuple[Finding, ...]
    more: int = 0

    @property
    def is_sound(self) -> bool:
        return not any(finding.is_error for finding in self.findings)


class Doctor:
    """A doctor examines one table once, and collects the findings."""

    def __init__(self, state: TableState, executor: Executor) -> None:
        self.state, self.snapshot, self.policy, self.executor = state, state.snapshot, state.policy, executor
        self._findings: list[Finding] = []
        self._row_counts: list[int] = []  # Several threads add to it.
        self._more = 0

    def examine(self, stuck_after: timedelta) -> Diagnosis:
        slices = self.snapshot.latest_slices
        self._check_rows([each for each in slices if self._check_files(each)])
        for path, problem, instant, remedy in (d for kind in SIDE_FILE_KINDS for d in kind.find_damage(self.snapshot)):
            self._report("damaged_file", path, problem, _BACKUP.format(instant) if instant else remedy, bool(instant))
        self._check_folders()
        self._check_orphans()
        for path, problem, is_error in _metadata_table_differences(self.snapshot):
            self._report("metadata_table", path, problem, "Run `lakewright metadata --rebuild`.", is_error)
        self._check_timeline(stuck_after)
        ranked = sorted(self._findings, key=lambda finding: (not finding.is_error, finding.subject))
        by_kind = group_by(ranked, lambda finding: finding.kind)
        shown = tuple(finding for findings in by_kind.values() for finding in findings[:_MOST_OF_A_KIND])
        more = self._more + len(self._findings) - len(shown)
        return Diagnosis(sum(len(each.files) for each in slices), sum(self._row_counts), shown, more)

    def _report(self, kind: Kind, subject: str, problem: str, remedy: str, is_error: bool = True) -> None:
        self._findings.append(Finding(kind, subject, problem, remedy, is_error))

    def _check_timeline(self, stuck_after: timedelta) -> None:
        if other := unlocked_writer(self.snapshot, self.policy):
            self._report("outside_writer", other.instant.requested, other.problem, other.remedy, is_error=False)
        other_writers = OtherWriters(self.snapshot.timeline)
        for each in self.state.stuck_instants(stuck_after):
            command = "rollback --outside" if each in other_writers.live else service_that_settles(each.action)
            problem = f"The {each.action} has not completed, and holds up archival."
            remedy = f"If its process has died, run `lakewright {command}`."
            self._report("stuck_instant", each.requested, problem, remedy, is_error=False)

    def _check_files(self, file_slice: FileSlice) -> bool:
        """Check the sizes and checksums of a slice's files, and tell whether all are intact."""
        before = len(self._findings)
        for file in file_slice.files:
            remedy = _BACKUP.format(file.instant)
            if file.missing:
                self._report("missing_file", file.path, "A commit wrote it, and it is gone.", remedy)
            elif file.size < (file.committed_size or 0):
                problem = f"It has {file.size} of the {file.committed_size} bytes that were committed."
                self._report("damaged_file", file.path, problem, remedy)
            else:
                try:
                    with error_context(self.snapshot.storage, file.path):
                        file.checked_bytes(self.snapshot.storage)
                except CorruptTableError:
                    self._report("damaged_file", file.path, "It fails its checksum.", remedy)
        return len(self._findings) == before

    def _check_rows(self, slices: list[FileSlice]) -> None:
        """Every column is read, since each page has a checksum of its own."""
        contract, budget = self.snapshot.contract, self.policy.memory_budget
        names = with_meta_columns(self.snapshot.schema).names if contract.key else self.snapshot.schema.names
        reader = SliceReader.of(self.snapshot, names, budget)

        def keys_of(number: int) -> Generator[pa.Table, None, None]:
            file_slice = self.snapshot.checked(slices[number])
            try:
                for rows in reader.rows(file_slice):
                    self._row_counts.append(len(rows))
                    if contract.key:
                        key, partition = rows[RECORD_KEY], pa.repeat(file_slice.partition, len(rows))
                        identity = identities(pa.table({RECORD_KEY: key, PARTITION_PATH: partition}), contract)
                        numbers = pa.repeat(pa.scalar(number, pa.int32()), len(rows))
                        yield pa.table({_IDENTITY: identity, RECORD_KEY: key, _GROUP: numbers})
            except CorruptTableError as error:
                file = next((file for file in file_slice.files if error.file.endswith(file.path)), file_slice.files[0])
                problem = f"It cannot be read: {error.__cause__ or error}."
                self._report("damaged_file", file.path, problem, _BACKUP.format(file.instant))

        # Keys take about as much memory as their rows take in the files.
        count = shards_for(max(1, sum(each.size for each in slices)), max(budget // 8, 2**20))
        with SpillStore(budget // 2) as spill:
            chunks = resized(self.executor.interleave(map(keys_of, range(len(slices)))), budget // 8)
            shards = gather(spread(keys, hash_text(keys[_IDENTITY]), count, spill) for keys in chunks)
            for pieces in shards.values():
                self._check_duplicate_keys(load_all(pieces), slices)

    def _check_duplicate_keys(self, keys: pa.Table, slices: list[FileSlice]) -> None:
        counts = pc.value_counts(flat(keys[_IDENTITY]))
        doubled = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        room = max(0, _MOST_OF_A_KIND - sum(finding.kind == "doubled_key" for finding in self._findings))
        self._more += max(0, len(doubled) - room)
        for identity in doubled[:room]:
            rows = keys.filter(pc.equal(keys[_IDENTITY], identity))
            groups = sorted({layout.join(*slices[number].group) for number in pc.unique(rows[_GROUP]).to_pylist()})
            problem = f"The key has {rows.num_rows} rows, in the file groups {', '.join(groups)}."
            remedy = "Run `lakewright migrate`, which builds a table with one row for each key."
            self._report("doubled_key", rows[RECORD_KEY][0].as_py(), problem, remedy)

    def _check_folders(self) -> None:
        snapshot, storage = self.snapshot, self.snapshot.storage
        partitions = {each.partition for each in snapshot.latest_slices}
        for folder, entries in list_folders(storage):
            names = {entry.name for entry in entries}
            if folder in partitions and not any(name.startswith(layout.PARTITION_METADATA) for name in names):
                problem, remedy = "Without it Spark sees no row of the partition.", "Copy it from another partition."
                self._report("missing_file", layout.join(folder, layout.PARTITION_METADATA), problem, remedy)
            for name in (name for name in names if not name.startswith((".", "_")) and not DataFileName.parse(name)):
                problem, remedy = "It is no file of Hudi's, and is never read.", "Move it out of the table's folder."
                self._report("foreign_file", layout.join(folder, name), problem, remedy, is_error=False)

    def _check_orphans(self) -> None:
        snapshot = self.snapshot
        stored = (file for group in snapshot.inventory.groups for file in snapshot.inventory.files(group))
        unnamed = (file for file in stored if file.committed_size is None and not file.missing)
        candidates = {file.path: file for file in (*snapshot.inventory.uncommitted, *unnamed)}
        failed, unexplained = classify_orphans(candidates.values(), Snapshot.load(snapshot.storage).timeline)
        for file in failed:
            self._report("orphan", file.path, "A write that failed left it.", "Run `lakewright clean`.", is_error=False)
        problem = "No instant has its time, so it is not read. Its commit may have been lost."
        remedy = "Put its timeline files back from a backup, or run `lakewright clean --all-orphans`."
        for file in unexplained:
            self._report("orphan", file.path, problem, remedy, is_error=False)


def _metadata_table_differences(snapshot: Snapshot) -> Iterator[tuple[str, str, bool]]:
    """Yield each path that differs from storage, how, and whether that misleads readers. Later commits are left out."""
    if not has_metadata_table(snapshot.properties):
        return
    timeline, inventory = snapshot.timeline, snapshot.inventory
    current = [file for each in snapshot.latest_slices for file in each.files]
    stored = {file.path for group in inventory.groups for file in inventory.files(group) if not file.missing}
    is_deleting = any(each.pending("clean", "restore") for each in (timeline, Snapshot.load(snapshot.storage).timeline))
    try:
        listed = listed_files(timeline, lambda _: True)
    except (CorruptTableError, UnsupportedTableError) as error:
        yield FOLDER, f"It cannot be read: {error.__cause__ or 'its files are gone'}.", True
        return
    partitions = listed.pop(PARTITIONS, {})
    # Hudi 0.15 may leave a log that holds only a rollback unlisted, and no commit names that.
    for file in (file for file in current if not file.missing and (file.committed_size or not file.is_log)):
        size = listed.get(key := key_of(file.partition), {}).get(file.name)
        if size is None or key not in partitions:
            yield file.path, "The metadata table does not list it, so Spark misses its rows.", True
        elif size < (file.committed_size or 0):
            yield file.path, f"The metadata table has {size} of its {file.committed_size} bytes.", True
    reported = {file.path for file in current}
    for key, files in listed.items() if not is_deleting else ():
        for file in data_files(partition_of(key), (Entry(name, False, size, 0) for name, size in files.items())):
            if file.path not in stored and file.path not in reported and timeline.is_committed(file.instant):
                yield file.path, "The metadata table lists it, and it is gone.", False
