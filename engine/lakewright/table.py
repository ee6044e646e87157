"""`Table` is the facade that users hold. Every call starts from the timeline as it is then."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, Unpack, get_args

import pyarrow as pa

from lakewright.cdc.backfill import Backfill
from lakewright.cdc.change_log import ChangeLog
from lakewright.cdc.truncate import source_checkpoints
from lakewright.clock import Clock
from lakewright.commit.checkpoints import LAST_RENAME, CheckpointMove, side_file_path
from lakewright.commit.creation import create_table, discard_if_unwritten
from lakewright.config.merge_rules import CUSTOM_RULE
from lakewright.config.renames import ColumnFates
from lakewright.config.table import (
    Concurrency,
    KeyScope,
    PolicyOptions,
    Strategy,
    TableContract,
    TablePolicy,
    TableType,
    layered,
    validated,
)
from lakewright.context import TableContext
from lakewright.errors import ConfigError, ContractError, DataError
from lakewright.execution.choice import GivenExecutor, executor_of
from lakewright.format.dialects import DIALECTS
from lakewright.format.instants import Instant
from lakewright.format.interop_state import STREAMER
from lakewright.index.tombstones import Tombstones
from lakewright.interop.checkpoints import streamer_checkpoint
from lakewright.interop.sharing import open_committer
from lakewright.interop.unordered_deletes import CompactFirstError
from lakewright.merge.custom import MergeRule
from lakewright.merge.registry import record_merger
from lakewright.read.cdc import change_data
from lakewright.read.changes import Changes, CommitRange, latest_changes
from lakewright.read.explain import Explanation, explain
from lakewright.read.partition_names import named_partition
from lakewright.read.request import ReadRequest, Where, as_name_list, base_only
from lakewright.read.scan import Scan
from lakewright.read.times import Time, instant_time
from lakewright.read.versions import IS_DELETE, all_versions
from lakewright.schema.meta import nullable
from lakewright.schema.renames import Renames
from lakewright.schema.types import storable_schema
from lakewright.services.alteration import ColumnChanges, alter_columns
from lakewright.services.compaction import Compaction
from lakewright.services.maintenance import Maintenance, check_policy
from lakewright.services.migration import Migration, MigrationReport, migrated_schema, migrated_settings
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot, load_properties
from lakewright.storage import Location, open_storage
from lakewright.storage.committed import error_context
from lakewright.write.arrow_input import ArrowInput, ArrowStream
from lakewright.write.empty_text import SpareOtherValue
from lakewright.write.staged_input import Operation, StagedInput
from lakewright.write.writer import Writer

View = Literal["snapshot", "read_optimized", "all_versions"]
Columns = str | Sequence[str]
Moves = CheckpointMove | Sequence[CheckpointMove] | None


class Table:
    """This is a handle on a Hudi table. Get one from `Table.create` or `Table.open`."""

    def __init__(self, context: TableContext, contract: TableContract, rule: MergeRule | None = None) -> None:
        self.context = context
        self.contract = contract
        self._rule = rule
        self.maintenance = Maintenance(context)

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
        merge: str | MergeRule | None = None,
        strategies: Mapping[str, Strategy] | None = None,
        delete_marker: str | None = None,
        key_scope: KeyScope | None = None,
        buckets: int | None = None,
        concurrency: Concurrency | None = None,
        version: int = 9,
        executor: GivenExecutor = None,
        storage_options: Mapping[str, object] | None = None,
        clock: Clock | None = None,
        **policy: Unpack[PolicyOptions],
    ) -> Self:
        """Make an empty table in a folder that is new or empty.

        Args:
            key: What makes two rows the same row.
            ordering: Compared left to right; the highest wins.
            partition_by: Columns, or parts of a time: `year(c)`, `month(c)`, `day(c)` or `hour(c)`.
            type: `copy_on_write` (the default) or `merge_on_read`.
            merge: By default `event_time` with an `ordering`, else `commit_time`.
            strategies: Under `partial`, how some columns combine. The rest are overwritten.
            delete_marker: A boolean column; true means that the row deletes its key.
            key_scope: A key is unique in the `table` (the default), or in its `partition`.
            buckets: Hash keys into this many file groups in each partition.
            concurrency: `optimistic` (the default), or `non_blocking` for merge-on-read tables with buckets.
            executor: `{"dask": ADDRESS}` sends this handle's heavy work to a Dask cluster. It is not stored.
        """
        chosen = executor_of(executor)
        roles = {"key": key, "ordering": ordering, "partition_by": partition_by, "delete_marker": delete_marker}
        layout = {"type": type, "key_scope": key_scope, "buckets": buckets, "concurrency": concurrency}
        contract, rule = _contract(merge, strategies=strategies, version=version, **roles, **layout)
        checked = validated(TablePolicy, **policy)
        schema = _checked_schema(schema, contract)
        check_policy(checked, schema, contract)
        storage = open_storage(location, storage_options)
        create_table(storage, schema, contract, checked)
        return cls(TableContext(storage, clock or Clock(), chosen, checked), contract, rule)

    @classmethod
    def open(
        cls,
        location: Location,
        *,
        merge: MergeRule | None = None,
        executor: GivenExecutor = None,
        storage_options: Mapping[str, object] | None = None,
        clock: Clock | None = None,
        **policy: Unpack[PolicyOptions],
    ) -> Self:
        """Open a table. To write one that has a rule of your own, give that `merge` rule.

        A policy given here holds for this handle, instead of the one that the table stores.
        """
        storage = open_storage(location, storage_options)
        properties = load_properties(storage)
        checked = validated(TablePolicy, **layered(properties.policy, policy))
        table = cls(TableContext(storage, clock or Clock(), executor_of(executor), checked), properties.contract)
        if merge is not None:
            table.check_contract(table.contract.model_copy(update={"merge": _name_of(merge)}))
            table._rule = merge if isinstance(merge, MergeRule) else None
        return table

    def __repr__(self) -> str:
        return f"Table({self.location!r})"

    @property
    def location(self) -> str:
        return self.context.storage.location

    @property
    def policy(self) -> TablePolicy:
        return self.context.policy

    @property
    def schema(self) -> pa.Schema:
        """These are the columns in the types that the table holds them in, without Hudi's meta columns."""
        return Snapshot.load(self.context.storage).schema

    def bulk_insert(self, data: ArrowStream, *, checkpoint: Moves = None, arrived_after: str | None = None) -> Instant:
        """Load rows in one commit. They obey the merge rule as an upsert's do; the timeline records a load."""
        return self._write("bulk_insert", data, checkpoint, arrived_after)

    def upsert(
        self,
        data: ArrowStream,
        *,
        checkpoint: Moves = None,
        arrived_after: str | None = None,
        truncate_below: int = 0,
        tombstone_all_deletes: bool = False,
    ) -> Instant:
        """Insert, update and delete by key, in one commit. `data` may be larger than memory.

        A column or a struct's field that `data` does not have keeps its stored value.

        Args:
            checkpoint: Sources to move in the same commit.
            arrived_after: The rows count as having arrived just after this instant, and lose ties to what came later.
                `""` is before every change, as for an initial load.
            truncate_below: Remove the rows with a lower `_lakewright_position`, and keep such rows out from now on.
            tombstone_all_deletes: Leave a tombstone even for a delete with no ordering value, so that a later write
                with `arrived_after` cannot undo it.
        """
        return self._write("upsert", data, checkpoint, arrived_after, truncate_below, tombstone_all_deletes)

    def delete(self, keys: ArrowStream) -> Instant:
        """Delete by key. With an ordering value a delete can lose to a newer row; without one it always wins."""
        return self._write("delete", keys)

    def insert_overwrite(self, data: ArrowStream, *, whole_table: bool = False) -> Instant:
        """Replace the partitions that `data` has rows for, or the whole table, in one commit.

        Its rows merge among themselves, and then stand whatever was stored or deleted before. The keys that it
        leaves out get tombstones.
        """
        return self._write("insert_overwrite_table" if whole_table else "insert_overwrite", data)

    @contextmanager
    def open_write(
        self,
        operation: Operation,
        schema: pa.Schema,
        *,
        arrived_after: str | None = None,
        later_replays: Sequence[str] = (),
        tombstone_all_deletes: bool = True,
    ) -> Iterator["OpenWrite"]:
        """Begin a write whose checkpoints are known only once its rows have been read, as a source's are.

        Leaving the block without a commit leaves the table as it was. `upsert` explains the keywords. Rows with an
        `arrived_after` win ties over those of earlier such writes, except the commits in `later_replays`.
        """
        writer, backfill = self._writer(), None if arrived_after is None else Backfill(arrived_after, later_replays)
        with writer.stage(operation, schema, backfill.origin if backfill else None) as staged:
            yield OpenWrite(writer, staged, ChangeLog(self.context, backfill, 0, tombstone_all_deletes))

    def delete_partitions(self, partitions: Sequence[str]) -> Instant:
        """Drop partitions, such as `region=eu`, with those nested in them. Their keys leave no tombstones."""
        snapshot = Snapshot.load(self.context.storage)
        if not snapshot.contract.partition_by:
            raise ConfigError("The table has no partitions. To empty it, use insert_overwrite with no rows.")
        writer, named = self._writer(), [named_partition(name, snapshot) for name in as_name_list(partitions)]
        request = writer.partition_delete([each.path for each in named])
        return writer.commit(replace(request, prepare=SpareOtherValue(self.context, named)))

    def alter_columns(
        self,
        *,
        renamed: Mapping[str, str] | None = None,
        dropped: Columns | None = None,
        types: Mapping[str, pa.DataType] | None = None,
        keep_old: bool = False,
    ) -> Instant | None:
        """Rewrite the table with other columns, in one commit. Return None if it has them already.

        Args:
            renamed: New names. If the table has both, they become one column, in which the new name's values count
                unless they are null. `address.zip` is a struct's field.
            dropped: Columns to remove with their values.
            types: New types, by the columns' new names. Nothing is changed if any value would.
            keep_old: Keep a renamed column's value even where the null under its new name may have been written on
                purpose. Otherwise such a row raises `DataError`.
        """
        renames = Renames.of(validated(ColumnFates, renamed=renamed, dropped=dropped))
        changes = ColumnChanges(renames, types or {}, in_doubt="keep" if keep_old else "stop")
        return alter_columns(open_committer(self.context), changes)

    def migrate(
        self,
        location: Location,
        *,
        columns: Mapping[str, pa.DataType] | None = None,
        forget_deletes: bool = False,
        dry_run: bool = False,
        storage_options: Mapping[str, object] | None = None,
        **contract: Any,
    ) -> MigrationReport:
        """Build a table at `location` with this one's rows, checkpoints and tombstones, and compare the two.

        Args:
            contract: The settings of `create` that are to change. This table is not touched.
            columns: New types for some columns.
            forget_deletes: Go on even if the tombstones cannot be carried over.
        """
        old = Snapshot.load(self.context.storage)
        new, rule = _contract(**migrated_settings(old.contract, self._rule, contract))
        schema = _checked_schema(migrated_schema(old.schema, new, columns or {}), new)
        # The new table gets no metadata table until a write of its own asks for one.
        policy = self.policy.model_copy(update={"metadata_table": False})
        context = replace(self.context, storage=open_storage(location, storage_options), policy=policy)
        writer = Writer(open_committer(context), rule)
        return Migration(old, new, schema, writer).run(forget_deletes, dry_run)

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
        snapshot = Snapshot.for_reading(self.context.storage)
        if as_of is not None:
            snapshot = snapshot.as_of(instant_time(as_of, snapshot.properties.zone))
        ask = partial(ReadRequest.of, snapshot, self.context, columns, partitions, where)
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
        """Return the rows that changed, in their state at `until`. Deleted rows show only with `cdc`.

        Args:
            since: Commits that completed after this count: a completion time, a datetime, or `"earliest"`.
            until: The last completion time that counts. By default, now.
            cdc: Give each change instead, in order: `op` (`i`, `u` or `d`), `instant`, `before` and `after`.
        """
        if cdc and where is not None:
            raise ConfigError("`where` cannot tell which image of a change it is meant for. Filter the result instead.")
        commit_range = CommitRange.of(Snapshot.for_reading(self.context.storage), since, until, every_commit=cdc)
        if cdc:
            commit_range.refuse_to_pass(commit_range.end.timeline.extra_metadata.checkpoints.get(LAST_RENAME))
        request = ReadRequest.of(commit_range.end, self.context, columns, partitions, where)
        return change_data(commit_range, request) if cdc else latest_changes(commit_range, request)

    def explain(self, key: object) -> Explanation:
        """Say why a key reads as it does. A key of several columns is a tuple, a dict, or text such as `a:1,b:2`."""
        snapshot = Snapshot.for_reading(self.context.storage)
        request = ReadRequest.of(snapshot, self.context)
        return explain(request, key, Tombstones(snapshot).of_keys)

    def history(self, *, summaries: bool = False, archived: bool = False) -> list[Instant]:
        """Return the active timeline's instants, oldest first. `summaries` also reads each commit's counts."""
        timeline = Snapshot.load(self.context.storage).timeline
        if archived:
            timeline = timeline.with_archive_since("")
        counted = timeline.commits if summaries else ()
        return [
            replace(each, summary=timeline.metadata(each).summary) if each.requested in counted else each
            for each in timeline.instants
        ]

    def file_slices(self, *, all_versions: bool = False) -> list[FileSlice]:
        """Return each file group's current slice, or also the older ones that cleaning has not taken."""
        snapshot = Snapshot.load(self.context.storage)
        if all_versions:
            return [version for versions in snapshot.file_groups.values() for version in versions]
        return [versions[-1] for versions in snapshot.file_groups.values()]

    def checkpoints(self, *, streamer: bool = False) -> dict[str, str]:
        """Return where each source stands, by its name. With `streamer`, also Hudi Streamer, as `hudi:streamer`."""
        timeline = Snapshot.load(self.context.storage).timeline
        theirs = streamer_checkpoint(timeline) if streamer else None
        return source_checkpoints(timeline.extra_metadata.checkpoints) | ({STREAMER: theirs} if theirs else {})

    def checkpoint_history(self, *, archived: bool = False) -> dict[str, dict[str, str]]:
        """Return the checkpoints that each commit changed, by its requested time."""
        timeline = Snapshot.load(self.context.storage).timeline
        first = "" if archived else min((commit.completion[0] for commit in timeline.by_completion), default="")
        timeline = timeline.with_archive_since(first)
        changes: dict[str, dict[str, str]] = {}
        before: Mapping[str, str] = {}
        for commit in timeline.by_completion:
            if extra := timeline.metadata(commit).extra_metadata:
                now = source_checkpoints(extra.checkpoints)
                changes[commit.requested] = {name: now[name] for name in now if now[name] != before.get(name)}
                before = now
        return changes

    def read_side_file(self, name: str) -> bytes:
        """Return a file that came with a `CheckpointMove`."""
        with error_context(self.context.storage, path := side_file_path(name)):
            return self.context.storage.get(path)

    def check_contract(self, wanted: TableContract) -> None:
        if differences := self.contract.differences(wanted):
            raise ContractError(
                f"The contract of {self.location} cannot change: its {'; its '.join(differences)}. "
                "Restore those settings, or build a new table under them with `lakewright migrate`."
            )

    def discard_if_unwritten(self) -> None:
        """Undo `create`, unless any write has begun."""
        discard_if_unwritten(self._writer().committer)

    def _writer(self) -> Writer:
        return Writer(open_committer(self.context), self._rule)

    def _write(
        self,
        operation: Operation,
        data: ArrowStream,
        checkpoint: Moves = None,
        after: str | None = None,
        truncate_below: int = 0,
        all_deletes: bool = False,
    ) -> Instant:
        rows, moves = ArrowInput(data), [checkpoint] if isinstance(checkpoint, CheckpointMove) else checkpoint
        with self.open_write(operation, rows.schema, arrived_after=after, tombstone_all_deletes=all_deletes) as write:
            rows.stage_into(write.input)
            return write.commit(moves or (), truncate_below=truncate_below)


class OpenWrite:
    """A write that takes rows until it is committed. `StagedInput` explains `append`, `stage` and `split_bytes`."""

    def __init__(self, writer: Writer, staged: StagedInput, change_log: ChangeLog) -> None:
        self._writer, self._change_log, self.input = writer, change_log, staged
        self.append, self.stage, self.split_bytes = staged.append, staged.stage, staged.split_bytes

    def commit(
        self, moves: Sequence[CheckpointMove] = (), *, truncate_below: int = 0, read_for: pa.Schema | None = None
    ) -> Instant:
        """Commit the rows and the checkpoints together.

        `read_for` has the table's columns, if the rows were read to fit them. Should the table have lost or altered
        one since, the write fails with a WriteConflictError, and does not bring it back.
        """
        change_log = replace(self._change_log, truncate_below=truncate_below)
        change_log.check_schema(self.input.schema)
        request = replace(self.input.request(), moves=moves, read_for=read_for)
        if not request.replaces:  # an overwrite's rows stand, whatever is stored
            request = replace(request, prepare=change_log)
        elif request.operation == "insert_overwrite":
            request = replace(request, prepare=SpareOtherValue(self.input.context))
        try:
            return self._writer.commit(request)
        except CompactFirstError as obstacle:
            Compaction(self.input.context, groups=obstacle.groups).execute()
        return self._writer.commit(replace(request, follows_compaction=True))


def _name_of(merge: object) -> object:
    if isinstance(merge, type) and issubclass(merge, MergeRule):
        raise ConfigError(f"merge: give an instance of the rule, {merge.__name__}(), not its class.")
    return CUSTOM_RULE + merge.name if isinstance(merge, MergeRule) else merge


def _contract(merge: object, **settings: object) -> tuple[TableContract, MergeRule | None]:
    if isinstance(merge, str) and ":" in merge:
        raise ConfigError(f"merge: give an instance of the rule {merge.rpartition(':')[2]}, not its name.")
    rule = merge if isinstance(merge, MergeRule) else None
    return validated(TableContract, merge=_name_of(merge), **settings), rule


def _checked_schema(schema: pa.Schema, contract: TableContract) -> pa.Schema:
    if isinstance(schema, pa.DataType | pa.Field) or not hasattr(schema, "__arrow_c_schema__"):
        raise DataError(f"The schema must be a pyarrow.Schema, not a {schema.__class__.__name__}.")
    schema = storable_schema(pa.schema(schema))
    DIALECTS[contract.version].check_roles(schema, contract)
    DIALECTS[contract.version].check_new_columns(schema)
    # A partial update may leave any column out, and may be its key's first.
    return nullable(schema) if record_merger(contract).takes_partial_rows else schema
