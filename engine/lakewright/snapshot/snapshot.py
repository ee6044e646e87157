"""An immutable view of a table, from one loaded timeline. Every read and every plan starts from one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import pyarrow as pa

from lakewright.config.table import TableContract
from lakewright.errors import ConfigError, CorruptTableError, TableNotFoundError
from lakewright.format import layout
from lakewright.format.instants import WRITE_ACTIONS, Instant
from lakewright.format.properties import TableProperties
from lakewright.schema.avro import from_avro
from lakewright.snapshot.files import FileGroup, FileSlice, build_slices, list_data_files
from lakewright.snapshot.timeline import Timeline
from lakewright.storage import Storage


def load_properties(storage: Storage) -> TableProperties:
    if not any(entry.name == layout.META for entry in storage.list("")):
        raise _no_table(storage)
    try:
        return TableProperties.decode(storage.location, storage.get(layout.PROPERTIES))
    except FileNotFoundError:
        raise _no_table(storage) from None


def _no_table(storage: Storage) -> TableNotFoundError:
    return TableNotFoundError(
        f"{storage.location} is not a Hudi table: it has no {layout.PROPERTIES}. Check the path, or create the table."
    )


@dataclass(frozen=True)
class Snapshot:
    """Files are listed when first needed. Those of later commits are not on this timeline, so they never show."""

    storage: Storage
    properties: TableProperties
    timeline: Timeline
    partitions: tuple[str, ...] | None = None

    @classmethod
    def load(cls, storage: Storage) -> Self:
        return cls(storage, load_properties(storage), Timeline.load(storage))

    def as_of(self, time: str) -> Self:
        """The table after the last commit requested at or before `time`."""
        earliest = self.timeline.earliest_retained
        if earliest and time < earliest:
            raise ConfigError(
                f"{self.storage.location} cannot be read as of {time}: cleaning has removed files of that time. "
                f"The earliest time that can be read is {earliest}."
            )
        unfinished = self.timeline.pending(*WRITE_ACTIONS)
        if unfinished and time >= unfinished[0].requested:
            raise ConfigError(
                f"{self.storage.location} cannot be read as of {time}: the write {unfinished[0].requested} has not "
                "completed, so the answer could still change. Read as of an earlier time, or leave as_of out."
            )
        return self.keeping(lambda instant: instant.requested <= time)

    def keeping(self, kept: Callable[[Instant], bool]) -> Self:
        """The table as if only these instants had happened."""
        return replace(self, timeline=replace(self.timeline, instants=tuple(filter(kept, self.timeline.instants))))

    def within(self, partitions: Sequence[str]) -> Self:
        """Only these partitions, and those nested in them."""
        return replace(self, partitions=tuple(partitions))

    @property
    def contract(self) -> TableContract:
        return self.properties.contract

    @cached_property
    def avro_schema(self) -> str:
        recorded = (commit.avro_schema for commit in self.timeline.newest_first())
        if schema := next(filter(None, recorded), self.properties.create_schema):
            return schema
        raise CorruptTableError(f"{self.storage.location} records no schema. Write to it once, then read it.")

    @cached_property
    def schema(self) -> pa.Schema:
        return from_avro(self.avro_schema)

    @cached_property
    def file_groups(self) -> dict[FileGroup, list[FileSlice]]:
        """Every stored slice of each group, oldest first."""
        files = (file for file in list_data_files(self.storage, self._leads_to_wanted) if self._wanted(file.partition))
        return build_slices(files, self.timeline.commits)

    @cached_property
    def file_slices(self) -> list[FileSlice]:
        """The slices that hold the table's rows."""
        return [versions[-1] for versions in self.file_groups.values()]

    @cached_property
    def compacting(self) -> frozenset[FileGroup]:
        """The groups that a pending compaction has claimed."""
        return frozenset().union(*map(self.timeline.compacted_groups, self.timeline.pending("compaction")))

    def _wanted(self, folder: str) -> bool:
        return self.partitions is None or any(f"{folder}/".startswith(f"{wanted}/") for wanted in self.partitions)

    def _leads_to_wanted(self, folder: str) -> bool:
        return self._wanted(folder) or any(wanted.startswith(f"{folder}/") for wanted in self.partitions or ())
