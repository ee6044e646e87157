"""The facade that users hold. It keeps no state of the table: every call starts from the timeline as it is then."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, Self, get_args

import pyarrow as pa

from lakewright.clock import Clock
from lakewright.commit.checkpoints import CheckpointMove, side_file_path
from lakewright.commit.transaction import Committer
from lakewright.config.table import FileSizing, MemoryLimits, MergeName, TableContract, TableType, validated
from lakewright.errors import ConfigError, ContractError, DataError, TableExistsError
from lakewright.execution.threads import Executor
from lakewright.format import layout
from lakewright.format.instants import Instant
from lakewright.format.properties import TableProperties
from lakewright.index.tombstones import tombstones_of
from lakewright.read.cdc import change_data
from lakewright.read.changes import Changes, Span, latest_changes
from lakewright.read.explain import explain
from lakewright.read.explanation import Explanation
from lakewright.read.request import Request, Where, base_only
from lakewright.read.scan import Scan
from lakewright.read.times import Time, instant_time
from lakewright.read.versions import IS_DELETE, all_versions
from lakewright.schema.meta import nullable
from lakewright.schema.roles import check_roles
from lakewright.schema.types import storable_schema
from lakewright.services.maintenance import Maintenance
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot, load_properties
from lakewright.snapshot.timeline import Timeline
from lakewright.storage import Location, Storage, open_storage
from lakewright.storage.committed import blaming
from lakewright.write.conform import ArrowStream
from lakewright.write.writer import Operation, Writer

View = Literal["snapshot", "read_optimized", "all_versions"]
Columns = str | Sequence[str]


class Table:
    """A Hudi table. Get one from `Table.create` or `Table.open`."""

    def __init__(
        self, storage: Storage, contract: TableContract, sizing: FileSizing, limits: MemoryLimits, clock: Clock
    ) -> None:
        self.contract = contract
        self.sizing = sizing
        self._storage = storage
        self._limits = limits
        self._clock = clock
        self._executor = Executor()
        self.maintenance = Maintenance(storage, clock, self._executor, limits.memory_budget)

    @classmethod
    def create(
        cls,
        location: Location,
        schema: pa.Schema,
        *,
        key: Columns,
        ordering: Columns | None = None,
        partition_by: Columns | None = None,
        type: TableType | None = None,
        merge: MergeName | None = None,
        delete_marker: str | None = None,
        version: int = 9,
        max_file_size: int | str | None = None,
        small_file_limit: int | str | None = None,
        memory_budget: int | str | None = None,
        storage_options: Mapping[str, object] | None = None,
        clock: Clock | None = None,
    ) -> Self:
        """Make an empty table in a folder that is new or empty.

        Args:
            key: What makes two rows the same row, in any partition.
            ordering: Compared left to right under `event_time`; the highest wins.
            type: `copy_on_write` (the default) or `merge_on_read`.
            merge: `event_time` (the default with an `ordering`) or `commit_time`.
            delete_marker: A boolean column; true means that the row deletes its key.
        """
        contract = validated(
            TableContract,
            key=key,
            ordering=ordering,
            partition_by=partition_by,
            type=type,
            merge=merge,
            delete_marker=delete_marker,
            version=version,
        )
        sizing = validated(FileSizing, max_file_size=max_file_size, small_file_limit=small_file_limit)
        limits = validated(MemoryLimits, memory_budget=memory_budget)
        if isinstance(schema, pa.DataType | pa.Field) or not hasattr(schema, "__arrow_c_schema__"):
            raise DataError(f"The schema must be a pyarrow.Schema, not a {schema.__class__.__name__}.")
        schema = storable_schema(pa.schema(schema))
        check_roles(schema, contract)

        storage = open_storage(location, storage_options)
        properties = TableProperties.new(storage.location, schema, contract, sizing)
        strangers = sorted(entry.name for entry in storage.list("") if not entry.name.startswith("."))
        taken = any(layout.join(layout.META, entry.name) == layout.PROPERTIES for entry in storage.list(layout.META))
        if not taken and (strangers or Timeline.load(storage, contract.version).instants):
            raise TableExistsError(
                f"{storage.location} is not a Hudi table, but holds files. Choose a folder that is new or empty."
            )
        if not taken:
            storage.make_folder(layout.TIMELINE)
        if not storage.put_if_absent(layout.PROPERTIES, properties.encode()):
            differences = "; ".join(load_properties(storage).contract.differences(contract))
            raise TableExistsError(
                f"{storage.location} is a table already"
                + (f", and its contract cannot change: {differences}" if differences else "")
                + ". Use Table.open, or choose another folder."
            )
        return cls(storage, contract, sizing, limits, clock or Clock())

    @classmethod
    def open(
        cls,
        location: Location,
        *,
        max_file_size: int | str | None = None,
        small_file_limit: int | str | None = None,
        memory_budget: int | str | None = None,
        storage_options: Mapping[str, object] | None = None,
        clock: Clock | None = None,
    ) -> Self:
        """Open a table. File sizes given here hold for this handle, instead of those it was created with."""
        storage = open_storage(location, storage_options)
        properties = load_properties(storage)
        stored = properties.sizing
        sizing = validated(
            FileSizing,
            max_file_size=stored.max_file_size if max_file_size is None else max_file_size,
            small_file_limit=stored.small_file_limit if small_file_limit is None else small_file_limit,
        )
        limits = validated(MemoryLimits, memory_budget=memory_budget)
        return cls(storage, properties.contract, sizing, limits, clock or Clock())

    def __repr__(self) -> str:
        return f"Table({self.location!r})"

    @property
    def location(self) -> str:
        return self._storage.location

    @property
    def schema(self) -> pa.Schema:
        """The columns in the types that the table holds them in, without Hudi's meta columns."""
        return Snapshot.load(self._storage).schema

    def bulk_insert(self, data: ArrowStream, *, checkpoint: CheckpointMove | None = None) -> Instant:
        """Load rows in one commit. They obey the merge rule as an upsert's do; the timeline records a load."""
        return self._write("bulk_insert", data, checkpoint)

    def upsert(self, data: ArrowStream, *, checkpoint: CheckpointMove | None = None) -> Instant:
        """Insert, update and delete by key, in one commit. `data` may be larger than memory."""
        return self._write("upsert", data, checkpoint)

    def delete(self, keys: ArrowStream) -> Instant:
        """Delete by key. With an ordering value a delete can lose to a newer row; without one it always wins."""
        return self._write("delete", keys, None)

    def scan(
        self,
        view: View = "snapshot",
        *,
        as_of: Time | None = None,
        columns: Sequence[str] | None = None,
        partitions: Sequence[str] | None = None,
        where: Where | None = None,
    ) -> Scan:
        """Plan a read. Later commits do not change what it gives.

        Args:
            view: `snapshot`; `read_optimized`, the base files alone; or `all_versions`, unmerged.
            as_of: An instant's requested time, or a datetime with a zone.
            columns: Hudi's meta columns are left out unless named here.
            partitions: Paths such as `region=eu`.
            where: A pyarrow expression, or a condition in SQL. It applies to the merged rows.
        """
        if view not in get_args(View):
            raise ConfigError(f"There is no view {view!r}. Choose one of: {', '.join(get_args(View))}.")
        snapshot = Snapshot.load(self._storage)
        if as_of is not None:
            snapshot = snapshot.as_of(instant_time(as_of, snapshot.properties.zone))
        ask = partial(Request.of, snapshot, self._executor, self._limits.memory_budget, columns, partitions, where)
        if view == "all_versions":
            request = ask(extra=[IS_DELETE])
            return Scan(nullable(request.schema), all_versions(request))
        request = ask()
        return Scan(request.schema, request.rows(base_only) if view == "read_optimized" else request.rows())

    def changes(
        self,
        since: Time,
        until: Time | None = None,
        *,
        cdc: bool = False,
        columns: Sequence[str] | None = None,
        partitions: Sequence[str] | None = None,
        where: Where | None = None,
    ) -> Changes:
        """The rows that changed, in their state at `until`. Deleted rows show only with `cdc`.

        Args:
            since: Commits that completed after this count: a completion time, a datetime, or `"earliest"`.
            until: The last completion time that counts. By default, now.
            cdc: Give each change instead, in order: `op` (`i`, `u` or `d`), `instant`, `before` and `after`.
        """
        if cdc and where is not None:
            raise ConfigError("`where` cannot tell which image of a change it is meant for. Filter the result instead.")
        span = Span.of(Snapshot.load(self._storage), since, until, every_commit=cdc)
        request = Request.of(span.end, self._executor, self._limits.memory_budget, columns, partitions, where)
        return change_data(span, request) if cdc else latest_changes(span, request)

    def explain(self, key: object) -> Explanation:
        """Why a key reads as it does. A key of several columns is a tuple, a dict, or text such as `a:1,b:2`."""
        snapshot = Snapshot.load(self._storage)
        request = Request.of(snapshot, self._executor, self._limits.memory_budget)
        return explain(request, key, partial(tombstones_of, snapshot))

    def history(self, *, summaries: bool = False, archived: bool = False) -> list[Instant]:
        """The active timeline's instants, oldest first. `summaries` also reads each commit's counts."""
        timeline = Snapshot.load(self._storage).timeline
        if archived:
            timeline = timeline.reaching("")
        return [
            replace(instant, summary=timeline.metadata(instant).summary)
            if summaries and instant.requested in timeline.commits
            else instant
            for instant in timeline.instants
        ]

    def file_slices(self, *, all_versions: bool = False) -> list[FileSlice]:
        """Each file group's current slice, or also the older ones that cleaning has not taken."""
        snapshot = Snapshot.load(self._storage)
        if all_versions:
            return [version for versions in snapshot.file_groups.values() for version in versions]
        return [versions[-1] for versions in snapshot.file_groups.values()]

    def checkpoints(self) -> dict[str, str]:
        """Where each source stands, by its name."""
        return Snapshot.load(self._storage).timeline.checkpoints

    def read_side_file(self, name: str) -> bytes:
        """A file that came with a `CheckpointMove`."""
        with blaming(self._storage, path := side_file_path(name)):
            return self._storage.get(path)

    def check_contract(self, wanted: TableContract) -> None:
        if differences := self.contract.differences(wanted):
            raise ContractError(
                f"The contract of {self.location} cannot change: its {'; its '.join(differences)}. "
                "Restore those settings, or give the table a new path and load it again."
            )

    def discard_if_unwritten(self) -> None:
        """Undo `create`, unless any write has begun."""
        committer = Committer(self._storage, self._clock)
        with committer.locked():
            if not committer.snapshot().timeline.instants:
                self._storage.delete(layout.PROPERTIES)

    def _write(self, operation: Operation, data: ArrowStream, checkpoint: CheckpointMove | None) -> Instant:
        writer = Writer(Committer(self._storage, self._clock), self._executor, self.sizing, self._limits.memory_budget)
        return writer.write(operation, data, checkpoint)
