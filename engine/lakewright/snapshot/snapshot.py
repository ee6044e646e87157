"""A snapshot is an immutable view of a table, from one loaded timeline. Every read and plan starts from one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import pyarrow as pa
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from lakewright.config.table import TableContract
from lakewright.errors import CorruptTableError, TableNotFoundError, TimeRangeError, UnsupportedTableError
from lakewright.execution.grouping import group_by
from lakewright.execution.lazy import lazy
from lakewright.format import layout, parquet
from lakewright.format.commits import CommitMetadata
from lakewright.format.dialects import Dialect
from lakewright.format.instants import AFTER_EVERY_TIME
from lakewright.format.properties import TableProperties
from lakewright.schema.avro import evolved_avro, from_avro, to_avro
from lakewright.schema.meta import META_COLUMNS, OPERATION
from lakewright.schema.partitions import with_derived_columns
from lakewright.schema.types import storable_schema
from lakewright.snapshot.column_ids import ColumnIds
from lakewright.snapshot.file_view import FileView, WarmView
from lakewright.snapshot.files import DataFile, FileSlice, data_files, list_data_files
from lakewright.snapshot.inventory import Inventory, inventory_without_listing, while_reading_commits
from lakewright.snapshot.reading import Reading, shared_reading
from lakewright.snapshot.timeline import FileGroup, Moment, Timeline
from lakewright.storage import Storage
from lakewright.storage.committed import error_context, missing_file_error, open_range

# To find the uncommitted files of more partitions than this, all are listed at once.
_MOST_PARTITIONS_LISTED_SINGLY = 16


def load_properties(storage: Storage) -> TableProperties:
    """Read the properties of a table that may be used, which the unfinished copy of a migration may not."""
    reading = shared_reading(storage)
    properties = _properties_of(reading) if reading else load_any_properties(storage)
    properties.require_finished()
    return properties


def _properties_of(reading: Reading) -> TableProperties:
    reading.properties = reading.properties or load_any_properties(reading.storage)
    return reading.properties


# It may go, or be half written, just after it was listed.
@retry(retry=retry_if_exception_type(CorruptTableError), stop=stop_after_attempt(3), reraise=True)
def load_any_properties(storage: Storage) -> TableProperties:
    if storage.has_round_trips:  # a listing would be one more, and is seldom needed
        with error_context(storage, layout.PROPERTIES), suppress(FileNotFoundError):
            properties = TableProperties.decode(storage.location, storage.get(layout.PROPERTIES))
            if not properties.may_be_stripped:
                properties.require_readable()
                return properties
    # Hudi rewrites the file through a backup, which is all there is for a moment or after a crash.
    found = {layout.join(layout.META, entry.name) for entry in storage.list(layout.META)}
    for path in (layout.PROPERTIES, f"{layout.PROPERTIES}.backup"):
        if path in found:
            with error_context(storage, path):
                properties = TableProperties.decode(storage.location, storage.get(path))
            if properties.may_be_stripped and layout.SIDE_FILES in found:
                with error_context(storage, layout.SPARE_PROPERTIES), suppress(FileNotFoundError):
                    properties = properties.repaired(storage.get(layout.SPARE_PROPERTIES))
            properties.require_readable()
            return properties
    raise TableNotFoundError(
        f"{storage.location} is not a Hudi table: it has no {layout.PROPERTIES}. Check the path, or create the table."
    )


@dataclass(frozen=True)
class Snapshot:
    """Files are listed when first needed. Those of later commits are not on this timeline, so they never show."""

    properties: TableProperties
    moment: Moment
    partitions: tuple[str, ...] | None = None
    next_schema: pa.Schema | None = None  # what a write under way will make it
    lists_storage: bool = True  # and not the metadata table, which knows no uncommitted file
    is_warm: bool = False  # whether its files come from the view that this handle's writes keep
    has_no_failed_write: bool = False  # true only if it is known that none can have left a file lately

    @classmethod
    def load(cls, storage: Storage) -> Self:
        properties = load_properties(storage)
        if reading := shared_reading(storage):
            return cls.of(reading)
        return cls(properties, Moment(Timeline.load(storage, properties.version)))

    @classmethod
    def of(cls, reading: Reading) -> Self:
        """Return the snapshot that a write starts from."""
        properties, storage = _properties_of(reading), reading.storage
        if reading.timeline is None:
            listed = Timeline.load(storage, properties.version, at_rest=True)
            reading.timeline = storage.caches.of(WarmView).with_known_archive(listed)
        return cls(properties, Moment(reading.timeline), is_warm=True)

    @classmethod
    def for_reading(cls, storage: Storage) -> Self:
        """Load a snapshot that takes its files from the metadata table, where there is one."""
        return replace(cls.load(storage), lists_storage=False)

    def at(self, moment: Moment) -> Self:
        return replace(self, moment=moment)

    def as_of(self, time: str) -> Self:
        """Return the table as it was after the last commit requested at or before `time`."""
        timeline = self.timeline.with_archive_since(time)
        past = self.at(Moment(timeline, requested_by=time))
        unfinished = timeline.first_unfinished_write
        if time < (timeline.earliest_retained or "") and time not in timeline.savepoints:
            raise past.cleaned_error(f"as of {time}")
        if unfinished and time >= unfinished.requested:
            raise TimeRangeError(
                f"{self.storage.location} cannot be read as of {time}: the write {unfinished.requested} has not "
                f"completed, so the answer could still change. {past.readable_range()}"
            )
        return past

    def evolved(self, schema: pa.Schema) -> Self:
        """Return the table with the schema that a write under way will give it."""
        return self if schema == self.schema else replace(self, next_schema=schema)

    def within(self, partitions: Sequence[str]) -> Self:
        """Narrow the snapshot to these partitions, and those nested in them."""
        return replace(self, partitions=tuple(partitions))

    @property
    def timeline(self) -> Timeline:
        return self.moment.timeline

    @property
    def storage(self) -> Storage:
        return self.timeline.storage

    @property
    def dialect(self) -> Dialect:
        return self.timeline.dialect

    @property
    def contract(self) -> TableContract:
        return self.properties.contract

    @lazy
    def avro_schema(self) -> str:
        if self.next_schema is not None:
            return self.as_avro(with_derived_columns(self.next_schema, self.contract))
        return self._recorded_schema

    def as_avro(self, schema: pa.Schema) -> str:
        """Convert a schema for a commit. An adopted table keeps its writer's names, defaults and unions."""
        if self._defining_commit and self._defining_commit.id_schema:
            raise UnsupportedTableError(
                f"Another engine has given the columns of {self.storage.location} ids (hoodie.schema.on.read.enable), "
                "which our commit would not record. Leave the table to it, or build a copy with `lakewright migrate`."
            )
        if not self.properties.adopted:
            return to_avro(schema, self.properties.name)
        return evolved_avro(self._recorded_schema, schema, self.contract.conventions.dropped_columns)

    @lazy
    def schema(self) -> pa.Schema:
        """Return the columns that a read gives, without Hudi's own."""
        partitioning = self.properties.partitioning
        hidden = (*META_COLUMNS, OPERATION, *self.contract.derived_columns)
        fields = {field.name: field for field in self._parsed(self.avro_schema) if field.name not in hidden}
        if partitioning.dropped:
            fields |= {name: pa.field(name, pa.string()) for name in partitioning.columns if name not in fields}
        for name in partitioning.from_time.intersection(fields).difference(self.contract.ordering):
            if pa.types.is_integer(fields[name].type) and not self.properties.adopted:  # which we write as stored
                fields[name] = fields[name].with_type(pa.string())  # as Spark reads it
        return pa.schema(fields.values())

    @lazy
    def column_ids(self) -> ColumnIds:
        with error_context(self.storage, layout.META):
            return ColumnIds(self.timeline, self._defining_commit.id_schema if self._defining_commit else None)

    @lazy
    def inventory(self) -> Inventory:
        if self._view and self._view.inventory.has_old_slices:
            return self._view.inventory
        if not self.lists_storage and (known := inventory_without_listing(self.properties, self.timeline, self.covers)):
            return known
        listed = list_data_files(self.storage, self._leads_to_wanted)
        return Inventory(while_reading_commits(listed, self.timeline), self.timeline, self.covers)

    @property
    def present_inventory(self) -> Inventory:
        """This may lack the slices that are not the latest, and so saves a warm writer a listing."""
        return self._view.inventory if self._view else self.inventory

    @lazy
    def file_groups(self) -> dict[FileGroup, list[FileSlice]]:
        """Return every stored slice of each group that the table has, oldest first."""
        return {stored[0].group: stored for stored, replaced_at in self.stored_groups() if stored and not replaced_at}

    def stored_groups(self) -> Iterator[tuple[list[FileSlice], str | None]]:
        """Yield the stored slices of every group, with the time at which it was replaced, if it was."""
        for group in self.inventory.groups:
            yield self.inventory.stored_slices(group, self.moment), self.inventory.replaced_at(group, self.moment)

    @lazy
    def slices_by_group(self) -> Mapping[FileGroup, FileSlice]:
        """Return each group's latest slice. From one write to the next, an unchanged group has the same object."""
        if self._view:
            return self._view.slices
        versions = ((group, self.inventory.slices(group, self.moment)) for group in self.inventory.groups)
        return {group: slices[-1] for group, slices in versions if slices}

    @lazy
    def latest_slices(self) -> list[FileSlice]:
        """Return the slices that should hold the table's rows. Pass each through `checked` to read it."""
        return list(self.slices_by_group.values())

    @lazy
    def file_slices(self) -> list[FileSlice]:
        """Return the slices that hold the table's rows. Raise unless all are whole."""
        for group in sorted(self._view.unsound) if self._view else self.slices_by_group:
            self.checked(self.slices_by_group[group])
        return self.latest_slices

    def uncommitted_files(self, partition: str) -> Sequence[DataFile]:
        """Return a partition's files that no commit accounts for. A kept view lists it only if there may be any."""
        if self._view is None or self._view.is_listed:
            return self._uncommitted.get(partition, ())
        if self.has_no_failed_write and partition not in self._uncommitted:
            return ()
        listed, timeline = self._listed_again, self.timeline
        if partition not in listed:
            if len(listed) >= _MOST_PARTITIONS_LISTED_SINGLY and self.storage.has_round_trips:
                return self._cold.uncommitted_files(partition)
            files = data_files(partition, self.storage.list(partition))
            listed[partition] = [
                f for f in files if timeline.is_stray(f.instant) or not timeline.is_committed(f.instant)
            ]
        return listed[partition]

    @lazy
    def claimed_groups(self) -> frozenset[FileGroup]:
        """Return the groups that a pending service reads."""
        services = self.timeline.pending("compaction", "logcompaction", "clustering", "replacecommit")
        return frozenset().union(*map(self.timeline.planned_groups, services))

    def checked(self, file_slice: FileSlice) -> FileSlice:
        """Refuse a slice of which storage has less than its commits wrote."""
        for file in (file for file in file_slice.files if not file.is_sound):
            where = f"{self.storage.location}/{file.path}"
            if (kind := file.parsed.base_format.upper()) != "PARQUET":
                raise UnsupportedTableError(f"{where} has the base file format {kind}, and we read only Parquet.")
            if file.missing:
                current = self.inventory.slices(file_slice.group, Moment(self.timeline))
                if not current or file not in current[-1].files:
                    raise self.cleaned_error(f"at that time, which needs {file.path}")
                raise missing_file_error(where)
            raise CorruptTableError(
                f"{where} is cut short: it has {file.size} of the {file.committed_size} bytes that were "
                "committed. Restore it from a backup."
            )
        return file_slice

    def cleaned_error(self, when: str) -> TimeRangeError:
        problem = f"{self.storage.location} cannot be read {when}: cleaning has removed files of that time."
        return TimeRangeError(f"{problem} {self.readable_range()}")

    def readable_range(self) -> str:
        timeline, unfinished = self.timeline, self.timeline.first_unfinished_write
        first_commit = min(timeline.commits, default="")
        earliest = max(timeline.earliest_retained or "", self.inventory.whole_since(timeline), first_commit)
        end = unfinished.requested if unfinished else AFTER_EVERY_TIME
        if not (readable := [time for time in timeline.commits if earliest <= time < end]):
            return "Only its present state can be read."
        start = f"{earliest} (completed {timeline.completion_of(earliest)})"
        return f"The earliest time that can be read is {start}, and the latest is {readable[-1]}."

    @lazy
    def _view(self) -> FileView | None:
        is_whole = self.partitions is None and self.timeline.past_from == AFTER_EVERY_TIME
        is_present = self.moment == Moment(self.timeline)
        return (
            self.storage.caches.of(WarmView).files_at(self.timeline)
            if self.is_warm and is_whole and is_present
            else None
        )

    @lazy
    def _cold(self) -> "Snapshot":
        return replace(self, is_warm=False)

    @lazy
    def _uncommitted(self) -> Mapping[str, Sequence[DataFile]]:
        return group_by(self.present_inventory.uncommitted, lambda file: file.partition)

    @lazy
    def _listed_again(self) -> dict[str, list[DataFile]]:
        return {}

    @lazy
    def _recorded_schema(self) -> str:
        recorded = self._defining_commit.avro_schema if self._defining_commit else self.properties.create_schema
        return recorded or to_avro(self._schema_of_a_file(), self.properties.name)

    @lazy
    def _defining_commit(self) -> CommitMetadata | None:
        """Return the last commit to record a schema. A service may record a stale one, so writes come first."""
        views = (self.moment, Moment(self.timeline))
        writes = (commit for commit in self.moment.newest_first() if not commit.is_service)
        last = next((c for c in chain(writes, *(view.newest_first() for view in views)) if c.avro_schema), None)
        return last and (self._completed_after(last) or last)

    def _completed_after(self, ours: CommitMetadata) -> CommitMetadata | None:
        """Return another engine's write that completed after ours but sorts before, if ours kept the older schema."""
        timeline = self.timeline
        for time in reversed(ours.extra_metadata.interop.pending) if ours.extra_metadata else ():
            if timeline.dialect.fixed_completion(time) and time in timeline.commits and self.moment.shows(time):
                theirs = timeline.metadata(timeline.commits[time])
                earlier = Moment(timeline, requested_by=time, without=time).newest_first()
                older = next((c.avro_schema for c in earlier if c.avro_schema and not c.is_service), None)
                is_repeated = older and ours.avro_schema and self._parsed(older) == self._parsed(ours.avro_schema)
                if is_repeated and theirs.avro_schema and not theirs.extra_metadata:
                    return theirs
        return None

    def _schema_of_a_file(self) -> pa.Schema:
        if not (bases := [each.base for each in self.latest_slices if each.base]):
            raise CorruptTableError(f"{self.storage.location} records no schema. Write to it once, then read it.")
        newest = max(bases, key=lambda base: base.instant)
        with error_context(self.storage, newest.path):
            return storable_schema(parquet.open_file(open_range(self.storage, newest.path, newest.size)).schema_arrow)

    def _parsed(self, avro_schema: str) -> pa.Schema:
        with error_context(self.storage, layout.META):
            return from_avro(avro_schema)

    def covers(self, folder: str) -> bool:
        return self.partitions is None or any(f"{folder}/".startswith(f"{wanted}/") for wanted in self.partitions)

    def _leads_to_wanted(self, folder: str) -> bool:
        return self.covers(folder) or any(wanted.startswith(f"{folder}/") for wanted in self.partitions or ())
