"""One write, from a user's rows to its commit."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Literal

import pyarrow as pa

from lakewright.cdc.apply import TRUNCATED, LogChanges, truncated_at
from lakewright.cdc.backfill import Backfill
from lakewright.commit.builder import CommitBuilder
from lakewright.commit.checkpoints import CheckpointMove, CheckpointUpdate
from lakewright.commit.committer import Committer
from lakewright.commit.conflicts import WriteSet, conflict
from lakewright.commit.transaction import Transaction
from lakewright.config.source import POSITION
from lakewright.config.table import CUSTOM_RULE, TableContract, TablePolicy
from lakewright.errors import ContractError, WriteConflictError
from lakewright.execution.spool import Piece, Spool
from lakewright.execution.threads import Executor
from lakewright.format.commits import ExtraMetadata
from lakewright.format.instants import CommitSummary, Instant, time_before
from lakewright.format.log_file import BlockType
from lakewright.index.index import Index
from lakewright.index.tombstones import Tombstones
from lakewright.interop.external_deletes import ExternalDeletesUpdate, with_external_deletes
from lakewright.interop.log_visibility import LogVisibility
from lakewright.interop.unordered_deletes import CompactFirstError, refuse_unreadable
from lakewright.merge.custom import MergeRule
from lakewright.read.slices import SliceReader
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, RECORD_KEY
from lakewright.schema.widen import widened
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Moment, Timeline
from lakewright.write.buckets import by_bucket
from lakewright.write.conform import ArrowStream, Conformer, data_fields, read_input
from lakewright.write.datasets import with_files_known
from lakewright.write.dispatch import Dispatcher
from lakewright.write.key_conflicts import KeyConflicts
from lakewright.write.retry import Contention
from lakewright.write.route import Router, Routes
from lakewright.write.route_apart import route_apart
from lakewright.write.slices import SliceWriter
from lakewright.write.splits import SplitInput, Stager
from lakewright.write.stage import Chunk, stage
from lakewright.write.tag import Tagger
from lakewright.write.tasks import keep_buckets, plan_tasks

_log = logging.getLogger(__name__)

Operation = Literal["bulk_insert", "upsert", "delete", "insert_overwrite", "insert_overwrite_table", "delete_partition"]


@dataclass(frozen=True)
class _Staged:
    """A write that is ready to be attempted. `replaces` says which partitions it takes out of the table."""

    operation: Operation
    schema: pa.Schema
    chunks: Sequence[Chunk] = ()
    moves: Sequence[CheckpointMove] = ()
    tombstones: Sequence[Piece] = ()
    replaces: Callable[[str], bool] | None = None
    backfill: Backfill | None = None
    floor: int = 0  # the position of a truncate
    read_the_table: bool = False  # whether its rows were made from stored ones
    dispatcher: Dispatcher | None = None  # if its rows were staged by a cluster, which then routes them too

    @property
    def row_count(self) -> int:
        return self.chunks[-1].arrivals.stop if self.chunks else 0

    @property
    def has_origins(self) -> bool:
        return any(chunk.has_origins for chunk in self.chunks)


@dataclass(frozen=True)
class Writer:
    committer: Committer
    executor: Executor
    policy: TablePolicy
    rule: MergeRule | None
    contention: Contention
    compact: Callable[[set[FileGroup]], object] | None = None  # see `revivals`

    def write(
        self,
        operation: Operation,
        data: ArrowStream,
        moves: Sequence[CheckpointMove] = (),
        tombstones: Iterable[pa.Table] = (),
        *,
        arrived_after: str | None = None,
        truncate_below: int = 0,
    ) -> Instant:
        """`tombstones` are another table's, for this one to take over. For the keywords, see `Table.upsert`."""
        snapshot, budget = self.committer.snapshot(), self.policy.memory_budget
        snapshot.properties.require_rows_writable()
        contract = snapshot.contract
        if contract.merge.startswith(CUSTOM_RULE) and self.rule is None:
            name = contract.merge.removeprefix(CUSTOM_RULE)
            raise ContractError(
                f"{snapshot.storage.location} merges by the rule {name}, which this writer lacks. "
                f"Open it with Table.open(location, merge={name}())."
            )
        self._checkpoints(moves)  # refuses a bad name before anything is written
        # The rows of logs, and those that a user's rule merges, must come to this process anyway.
        logs = contract.type == "merge_on_read" and operation in ("upsert", "delete")
        may_divide = bool(self.executor.cluster) and not (logs or self.rule or contract.concurrency == "non_blocking")
        data = with_files_known(data, may_divide)
        tables = read_input(data.whole if isinstance(data, SplitInput) else data)
        given = next(tables).schema
        schema = snapshot.schema if operation == "delete" else _schema_for(snapshot, data_fields(given))
        conformer = Conformer(schema, contract, deleting=operation == "delete")
        conformer.check_columns(given)
        if truncate_below and POSITION not in schema.names:
            raise ContractError(f"{snapshot.storage.location} has no column {POSITION}, by which to truncate it.")
        backfill = None if arrived_after is None else Backfill(arrived_after)
        stager = Stager(conformer, backfill.origin if backfill else None, budget // 8)
        with Spool(budget // 2) as spool, self._dispatcher() as dispatcher:
            shared = None
            if may_divide and isinstance(data, SplitInput) and self.executor.ships(data.nbytes):
                shared = data.staged(stager, dispatcher)
            chunks = stager.stage(tables, spool, self.executor) if shared is None else shared
            inherited = [piece for table in tombstones for piece in spool.put_all([table])]
            staged = _Staged(operation, schema, chunks, moves, inherited, backfill=backfill, floor=truncate_below)
            if shared:
                staged = replace(staged, dispatcher=dispatcher)
            if operation == "insert_overwrite" and contract.partition_by:
                staged = replace(staged, replaces=frozenset().union(*(c.live_partitions for c in chunks)).__contains__)
            elif operation in ("insert_overwrite", "insert_overwrite_table"):
                staged = replace(staged, replaces=lambda _: True)
            return self._commit(staged)

    def delete_partitions(self, paths: Sequence[str]) -> Instant:
        snapshot = self.committer.snapshot()
        present = {each.partition for each in snapshot.latest_slices}
        for path in paths:
            if not any(map(snapshot.within([path]).covers, present)):  # no error, since this may be a retry
                _log.warning("%s has no partition %r to delete.", snapshot.storage.location, path)
        return self._commit(_Staged("delete_partition", snapshot.schema, replaces=snapshot.within(paths).covers))

    def follow(self) -> None:
        """Commit no rows, if other engines have changed the tombstones, or no commit of ours is active any more."""
        snapshot, budget = self.committer.snapshot(), self.policy.memory_budget
        timeline, adopted = snapshot.timeline, snapshot.properties.adopted
        if adopted and adopted.write_refusal:
            return
        # What we carry would be looked for ever further back in the archive.
        is_far = (
            not any(timeline.metadata(c).extra_metadata for c in reversed(timeline.by_completion))
            and timeline.archive.size
        )
        with Spool(budget // 2) as spool:
            is_due = is_far or with_external_deletes(Tombstones(snapshot), self.executor, spool, budget).amendment
        if is_due:
            self._commit(_Staged("upsert", snapshot.schema))

    def _commit(self, staged: _Staged) -> Instant:
        try:
            return self.contention.run(self.committer, lambda: self._attempt(staged))
        except CompactFirstError as obstacle:
            assert self.compact
            self.compact(obstacle.groups)
        return replace(self, compact=None)._commit(staged)

    def _attempt(self, staged: _Staged) -> Instant:
        with self.committer.locked():
            snapshot = self.committer.snapshot()
            self._checkpoints(staged.moves).check(snapshot.timeline)  # no use writing files that cannot commit
            action = "deltacommit" if snapshot.contract.type == "merge_on_read" else "commit"
            transaction = Transaction.request(self.committer, snapshot, "replacecommit" if staged.replaces else action)
        with transaction, Spool(self.policy.memory_budget // 2) as spool:
            # Another writer may have changed the schema since the rows were staged.
            snapshot = snapshot.evolved(_schema_for(snapshot, staged.schema))
            if snapshot.schema != staged.schema:
                staged = replace(staged, chunks=[chunk.evolved(snapshot.schema) for chunk in staged.chunks])
            if staged.replaces is None:
                staged, snapshot = self._with_log_changes(staged, snapshot, spool)
            return self._write_and_complete(staged, snapshot, transaction, spool)

    def _with_log_changes(self, staged: _Staged, snapshot: Snapshot, spool: Spool) -> tuple[_Staged, Snapshot]:
        floor, budget = (
            max(staged.floor, truncated_at(snapshot.timeline.extra_metadata.checkpoints)),
            self.policy.memory_budget,
        )
        staged = replace(staged, floor=floor)
        changed = LogChanges(snapshot, self.executor, spool, budget, floor, staged.backfill).applied(staged.chunks)
        if changed is None:
            return staged, snapshot
        schema, tables = changed
        chunks = stage(tables, lambda rows, _: rows, snapshot.contract, spool, self.executor, budget // 8)
        return replace(staged, chunks=chunks, read_the_table=True, dispatcher=None), snapshot.evolved(schema)

    def _write_and_complete(
        self, staged: _Staged, snapshot: Snapshot, transaction: Transaction, spool: Spool
    ) -> Instant:
        instant, policy = transaction.instant.requested, self.policy
        memory = policy.first_wins_ttl if snapshot.contract.merge == "first_wins" else None
        tombstones = Tombstones(snapshot, self._expiry(snapshot, memory or policy.tombstone_ttl))
        tombstones = with_external_deletes(tombstones, self.executor, spool, policy.memory_budget)
        if staged.operation == "insert_overwrite" and any(chunk.has_unplaced_rows for chunk in staged.chunks):
            # Only merging the rows tells whether any stays in a null partition.
            merged = self._route(staged, snapshot, [], replace(tombstones, kept_since=""), instant, "", spool)
            partitions = frozenset(merged.new_rows).union(*(chunk.live_partitions for chunk in staged.chunks))
            staged = replace(staged, replaces=partitions.__contains__)
        replaced = [
            each.group for each in snapshot.latest_slices if staged.replaces and staged.replaces(each.partition)
        ]
        slices = _slices_to_search(snapshot, staged)
        routes = self._route(staged, snapshot, slices, tombstones, instant, self._expiry(snapshot, memory), spool)
        if self.compact:
            refuse_unreadable(snapshot, slices, routes, policy.memory_budget)
        if staged.has_origins:
            routes.number_by_origin()

        writer = SliceWriter.of(snapshot, instant, policy.memory_budget)
        blocking = snapshot.contract.concurrency == "optimistic" or staged.replaces is not None
        clock, contract = self.committer.clock, snapshot.contract
        new_rows = routes.new_rows
        workers = self.executor.slots_for(sum(piece.nbytes for rows in new_rows.values() for piece in rows) * blocking)
        bucketed = _by_bucket(new_rows, contract, spool, staged.dispatcher) if contract.buckets else {}
        tasks = plan_tasks(routes, snapshot, slices, bucketed, policy, clock, workers, blocking)
        if any(task.needs_the_lock for task in tasks) and not self.committer.holds_the_lock:
            raise WriteConflictError(f"This write to {snapshot.storage.location} must be redone under the lock.")
        with self._dispatcher() as dispatcher:
            stats = dispatcher.write(tasks, writer, transaction)
        if contract.concurrency == "non_blocking":
            stats += [stat for task in keep_buckets(replaced, stats, clock) for stat in task.run(writer)]

        inserted, updated, deleted = (routes.counts[name] for name in ("inserted", "updated", "deleted"))
        ignored = staged.row_count - inserted - updated - deleted
        summary = CommitSummary(
            staged.operation, inserted, updated, deleted, ignored, losers_kept=routes.counts["losers_kept"]
        )

        groups = {*replaced, *(FileGroup(stat.partition, stat.name.file_id) for stat in stats)}
        floor_before = truncated_at(snapshot.timeline.extra_metadata.checkpoints)
        truncates = staged.floor > floor_before
        needs_its_keys = blocking or staged.read_the_table or staged.backfill is not None

        write_set = WriteSet(instant, snapshot, groups, staged.replaces, blocking)
        checkpoints, external_deletes = self._checkpoints(staged.moves), ExternalDeletesUpdate(instant, tombstones)

        def at(now: Timeline) -> Snapshot:
            return replace(snapshot, moment=Moment(now), next_schema=snapshot.schema)

        def check_conflicts(now: Timeline) -> None:
            current = at(now)
            for theirs in write_set.concurrent_writes(now):
                if truncates or truncated_at(now.extra_metadata.checkpoints) != floor_before:
                    raise conflict(now, theirs, "wrote to it, and one of the two is a truncate")
                KeyConflicts(current, staged.chunks, instant, policy.memory_budget).check(theirs, needs_its_keys)

        def record_truncate(extra: ExtraMetadata, now: Timeline) -> ExtraMetadata:
            return (
                replace(extra, checkpoints={**extra.checkpoints, TRUNCATED: str(staged.floor)}) if truncates else extra
            )

        def store_tombstones(extra: ExtraMetadata, now: Timeline) -> ExtraMetadata:
            """They are written under the lock, since they merge with those of every commit before this one."""
            files = replace(tombstones, snapshot=at(now)).adding([*staged.tombstones, *routes.tombstones], instant)
            return replace(extra, tombstone_files=files)

        return CommitBuilder(
            transaction,
            summary,
            stats,
            snapshot.avro_schema,
            replaced if staged.replaces else None,
            checks=[
                checkpoints.check,
                check_conflicts,
                partial(LogVisibility(snapshot).refuse_hidden_logs, instant, stats),
                external_deletes.check,
                partial(write_set.revoke_clusterings, self.committer),
            ],
            contributions=[external_deletes.contribute, store_tombstones, checkpoints.contribute, record_truncate],
        ).commit()

    def _checkpoints(self, moves: Sequence[CheckpointMove]) -> CheckpointUpdate:
        return CheckpointUpdate(moves, self.committer.other_engines)

    def _route(
        self,
        staged: _Staged,
        snapshot: Snapshot,
        slices: Sequence[FileSlice],
        tombstones: Tombstones,
        instant: str,
        remembered_since: str,
        spool: Spool,
    ) -> Routes:
        contract, budget = snapshot.contract, self.policy.memory_budget
        columns = [RECORD_KEY, *(snapshot.schema.names if contract.combines_rows else contract.compared)]
        columns += [COMMIT_TIME] * bool(remembered_since or staged.backfill) + [COMMIT_SEQNO] * staged.has_origins
        reader = SliceReader.of(snapshot, columns, budget)
        logs_late_updates = (contract.type, contract.merge) == ("merge_on_read", "event_time")
        tagger = Tagger(
            Conformer(snapshot.schema, contract, deleting=False),
            self.rule,
            reader.shape.merger.rule,
            instant,
            logs_late_updates and self.policy.keep_late_updates,
            remembered_since,
            overwriting=staged.replaces is not None,
            backfill=staged.backfill,
            buries_every_delete=bool(staged.moves) and staged.backfill != Backfill(""),
            floor=staged.floor,
        )
        index = Index(slices, reader, tombstones, self.executor, contract.combines_rows, instant)
        router = Router(tagger, index, spool, self.executor, shard_bytes=budget // 4)
        return (
            route_apart(router, staged.chunks, staged.dispatcher) if staged.dispatcher else router.route(staged.chunks)
        )

    def _dispatcher(self) -> Dispatcher:
        return Dispatcher(self.executor, self.committer.storage, self.committer.clock)

    def _expiry(self, snapshot: Snapshot, time_to_live: timedelta | None) -> str:
        return time_before(self.committer.clock.now(), time_to_live, snapshot.properties.zone) if time_to_live else ""


def _by_bucket(
    new_rows: Mapping[str, Sequence[Piece]], contract: TableContract, spool: Spool, dispatcher: Dispatcher | None
) -> dict[str, dict[int, list[Piece]]]:
    jobs = (
        partial(by_bucket, rows, contract, dispatcher.scratch if dispatcher else spool) for rows in new_rows.values()
    )
    return dict(zip(new_rows, dispatcher.stream(jobs) if dispatcher else (job() for job in jobs), strict=True))


def _schema_for(snapshot: Snapshot, given: Sequence[pa.Field]) -> pa.Schema:
    contract, stored, adopted = snapshot.contract, snapshot.schema, snapshot.properties.adopted
    if adopted and adopted.write_refusal:
        return stored  # only partitions are dropped, and the contract may name what is no column
    # Keys and paths are text, in which a number with more digits is another one.
    spelt = [
        name
        for name in (*contract.key, *contract.partition_columns)
        if not pa.types.is_integer(stored.field(name).type)
    ]
    # Hudi cannot read an Avro log block's decimal as a wider one.
    by_text = contract.type == "merge_on_read" and any(stored.field(n).type == pa.string() for n in contract.compared)
    logs_avro = snapshot.dialect.data_block_type(by_text) == BlockType.AVRO
    fixed = [*spelt, *(field.name for field in stored if logs_avro and pa.types.is_decimal(field.type))]
    schema = widened(stored, given, fixed)
    widens_ordering = any(schema.field(name).type != stored.field(name).type for name in contract.ordering)
    # Spark cannot compare a logged delete's ordering value with a wider one. After a compaction there is none.
    if widens_ordering and any(log.notes.deletes for each in snapshot.file_slices for log in each.logs):
        schema = widened(stored, given, [*fixed, *contract.ordering])
    snapshot.dialect.check_roles(schema, snapshot.contract)
    snapshot.dialect.check_new_columns(schema, stored)
    return schema


def _slices_to_search(snapshot: Snapshot, staged: _Staged) -> list[FileSlice]:
    """Where the batch's keys may be: anywhere that stays in the table, or only in their own partitions."""
    slices = (each for each in snapshot.latest_slices if not (staged.replaces and staged.replaces(each.partition)))
    unplaced = any(chunk.has_unplaced_deletes for chunk in staged.chunks)  # their keys must not live elsewhere
    if (snapshot.contract.key_scope == "partition" and not unplaced) or not staged.chunks:
        partitions = {partition for chunk in staged.chunks for partition, _ in chunk.by_partition}
        slices = (each for each in slices if each.partition in partitions)
    return list(map(snapshot.checked, slices))
