"""One attempt at a write is a pipeline of steps: evolve, prepare, tag, partition, write files and commit."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import islice

from lakewright.commit.builder import Check, CommitBuilder, Contribution
from lakewright.commit.checkpoints import CheckpointUpdate
from lakewright.commit.committer import Committer
from lakewright.commit.conflicts import WriteSet
from lakewright.commit.transaction import Transaction
from lakewright.errors import WriteConflictError
from lakewright.execution.spill import Piece, SpillStore
from lakewright.format.commits import ExtraMetadata, WriteStat
from lakewright.format.instants import CommitSummary, Instant, time_before
from lakewright.index.index import Index
from lakewright.index.slice_filter import KeyRange
from lakewright.index.tombstones import Tombstones
from lakewright.interop.external_deletes import ExternalDeletesUpdate, with_external_deletes
from lakewright.interop.log_visibility import LogVisibility
from lakewright.interop.unordered_deletes import refuse_unreadable_logs
from lakewright.merge.custom import MergeRule
from lakewright.merge.registry import record_merger
from lakewright.read.slices import SliceReader
from lakewright.schema.hints import ORIGIN
from lakewright.schema.meta import COMMIT_SEQNO, COMMIT_TIME, RECORD_KEY
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Moment, Timeline
from lakewright.write.conform import Conformer
from lakewright.write.dropped_keys import tombstones_of_dropped_keys
from lakewright.write.evolution import fitted
from lakewright.write.file_tasks import FileTask, write_files
from lakewright.write.key_conflicts import KeyConflicts
from lakewright.write.last_write import LastWrite
from lakewright.write.partition import Partitioner, keep_buckets
from lakewright.write.prepare import Prepared
from lakewright.write.route import Routes, route
from lakewright.write.runner import TaskRunner
from lakewright.write.stage import Stager, row_count
from lakewright.write.staged_input import WriteRequest
from lakewright.write.tag import Tagger

_RECENT_COMMITS = 100


def begin_attempt(committer: Committer, is_overwrite: bool, check: Check = lambda timeline: None) -> Transaction:
    """Request a write's instant, unless `check` shows that its files could never commit."""
    with committer.locked():
        snapshot = committer.snapshot()
        check(snapshot.timeline)
        action = "deltacommit" if snapshot.contract.type == "merge_on_read" else "commit"
        return Transaction.request(committer, snapshot, "replacecommit" if is_overwrite else action)


def run_attempt(committer: Committer, request: WriteRequest, rule: MergeRule | None) -> Instant:
    """Raise `WriteConflictError` if another commit was in the way. Nothing of the attempt is then left."""
    checkpoints = CheckpointUpdate(request.moves, committer.other_engines)
    load = request.load if request.has_begun else None
    begun = load.attempt() if load else begin_attempt(committer, request.replaces is not None, checkpoints.check)
    with begun as transaction, SpillStore(committer.context.policy.memory_budget // 4) as spill:
        attempt = _Attempt(transaction, request, rule, spill)
        attempt.evolve()
        attempt.prepare()
        routes, tombstones = attempt.tag()
        if load:
            routes.written, routes.new_rows = load.settle(routes.new_rows)
        stats = attempt.write_files(attempt.partition(routes))
        return attempt.commit(routes, tombstones, stats, checkpoints)


class _Attempt:
    """The first steps may change the request and the snapshot's schema. The later ones only read them."""

    def __init__(
        self, transaction: Transaction, request: WriteRequest, rule: MergeRule | None, spill: SpillStore
    ) -> None:
        self._transaction, self._request, self._spill = transaction, request, spill
        self._context, self._snapshot = transaction.committer.context, transaction.snapshot
        self._instant, self._contract = transaction.instant.requested, self._snapshot.contract
        self._budget = self._context.policy.memory_budget
        self._merger = record_merger(self._contract, rule)
        self._prepared = Prepared()
        # A blocking write needs its file groups to itself.
        self._blocking = self._contract.concurrency == "optimistic" or request.replaces is not None

    def evolve(self) -> None:
        """Fit the rows to the table, whose schema another writer may have changed since they were staged."""
        self._snapshot, self._request = fitted(self._snapshot, self._request)

    def prepare(self) -> None:
        """Run the caller's prepare step, and stage the rows that it gives in place of the input."""
        if self._request.prepare:
            self._prepared = self._request.prepare(self._snapshot, self._request.chunks, self._spill)
        if self._prepared.replacement:
            schema, tables = self._prepared.replacement
            chunks = Stager(self._contract, self._budget // 8).stage(tables, self._spill, self._context.executor)
            self._request = replace(self._request, chunks=chunks, remote=None)
            self._snapshot = self._snapshot.evolved(schema)

    def tag(self) -> tuple[Routes, Tombstones]:
        """Merge each key's rows with what is stored. Return where the winners go, and the tombstones that counted."""
        request, policy = self._request, self._context.policy
        record_ttl = self._merger.record_ttl(policy)
        tombstones = Tombstones(self._snapshot, self._time_before(record_ttl or policy.tombstone_ttl))
        tombstones = with_external_deletes(tombstones, self._context.executor, self._spill, self._budget)
        if request.operation == "insert_overwrite" and any(chunk.has_unplaced_rows for chunk in request.chunks):
            # Only merging the rows tells whether any stays in a null partition.
            merged = self._route([], replace(tombstones, kept_since=""), expired_before="")
            partitions = frozenset(merged.new_rows).union(*(chunk.live_partitions for chunk in request.chunks))
            self._request = replace(request, replaces=partitions.__contains__)
        routes = self._route(self._slices_to_search(), tombstones, self._time_before(record_ttl))
        if not request.follows_compaction:
            refuse_unreadable_logs(self._snapshot, routes.slices, routes.changes, routes.unordered, self._budget)
        routes.tombstones += self._tombstones_of_dropped_keys(tombstones)
        return routes, tombstones

    def partition(self, routes: Routes) -> list[FileTask]:
        """Give the new keys their file groups, and decide which groups get a log and which a new base file."""
        tasks = Partitioner(self._context, self._snapshot, routes, self._blocking).plan(self._runner)
        if any(task.needs_the_lock for task in tasks) and not self._transaction.committer.holds_the_lock:
            raise WriteConflictError(f"This write to {self._context.storage.location} must be redone under the lock.")
        return tasks

    def write_files(self, tasks: Sequence[FileTask]) -> list[WriteStat]:
        stats = write_files(self._transaction, self._snapshot, tasks)
        if self._contract.concurrency == "non_blocking" and self._request.replaces:
            empty_groups = keep_buckets(self._replaced_groups(), stats, self._context.clock)
            stats += write_files(self._transaction, self._snapshot, empty_groups)
        return stats

    def commit(
        self, routes: Routes, tombstones: Tombstones, stats: list[WriteStat], checkpoints: CheckpointUpdate
    ) -> Instant:
        request, snapshot, replaced = self._request, self._snapshot, self._replaced_groups()
        groups = {*replaced, *(FileGroup(stat.partition, stat.name.file_id) for stat in stats)}
        rewritten = {FileGroup(stat.partition, stat.name.file_id) for stat in stats if stat.name.log_version is None}
        write_set = WriteSet(self._instant, snapshot, groups, request.replaces, self._blocking, rewritten)
        external_deletes = ExternalDeletesUpdate(self._instant, tombstones)

        def store_tombstones(extra: ExtraMetadata, now: Timeline) -> ExtraMetadata:
            """They are written under the lock, since they merge with those of every commit before this one."""
            current = replace(tombstones, snapshot=self._snapshot_at(now))
            files = current.store([*request.inherited_tombstones, *routes.tombstones], self._instant)
            return replace(extra, tombstone_files=files)

        checks: list[Check] = [
            checkpoints.check,
            partial(self._check_concurrent_writes, write_set),
            partial(LogVisibility(snapshot).refuse_hidden_logs, self._instant, stats),
            external_deletes.check,
            partial(write_set.revoke_services, self._transaction.committer),
        ]
        contributions: list[Contribution] = [external_deletes.contribute, store_tombstones, checkpoints.contribute]
        contributions += self._prepared.contributions
        summary, schema, removed = self._summary(routes), snapshot.avro_schema, replaced if request.replaces else None
        done = CommitBuilder(self._transaction, summary, stats, schema, removed, checks, contributions).commit()
        self._context.storage.caches.of(LastWrite).note(done, snapshot, stats, {*rewritten, *replaced})
        return done

    @property
    def _runner(self) -> TaskRunner:
        return self._request.remote or TaskRunner(self._context.executor, self._spill)

    def _route(self, slices: Sequence[FileSlice], tombstones: Tombstones, expired_before: str) -> Routes:
        snapshot, contract, merger, hooks = self._snapshot, self._contract, self._merger, self._prepared.hooks
        chunks, is_overwrite = self._request.chunks, self._request.replaces is not None
        columns = [RECORD_KEY, *(snapshot.schema.names if merger.combines_rows else contract.compared)]
        absent = {path.partition(".")[0] for chunk in chunks for path in chunk.absent}
        columns += (kept := [name for name in snapshot.schema.names if name in absent])
        columns += [COMMIT_TIME] if expired_before or not hooks.arrives_now else []
        columns += [COMMIT_SEQNO] if any(ORIGIN in chunk.statistics for chunk in chunks) else []
        reader = SliceReader.of(snapshot, columns, self._budget)
        may_log = contract.type == "merge_on_read" and hooks.arrives_now and not is_overwrite
        tagger = Tagger(
            merger=merger,
            conformer=Conformer(snapshot.schema, contract, deleting=False),
            hooks=hooks,
            read_precedence=reader.projection.merger.rule,
            instant=self._instant,
            logs_late_updates=may_log and merger.may_log_late_updates and self._context.policy.keep_late_updates,
            expired_before=expired_before,
            is_overwrite=is_overwrite,
            is_shared=_is_shared(snapshot),
        )
        reads_values = merger.combines_rows or bool(kept)
        key_range = KeyRange.joined([chunk.key_range for chunk in chunks])
        index = Index(slices, reader, tombstones, self._context.executor, reads_values, key_range, self._instant)
        return route(chunks, tagger, index, self._runner, shard_bytes=self._budget // 4)

    def _slices_to_search(self) -> list[FileSlice]:
        """The batch's keys may be anywhere that stays in the table, or only in their own partitions."""
        snapshot, chunks, replaces = self._snapshot, self._request.chunks, self._request.replaces
        slices = (each for each in snapshot.latest_slices if not (replaces and replaces(each.partition)))
        # A delete with no partition value is refused if its key lives elsewhere, so every partition is searched.
        has_unplaced_deletes = any(chunk.has_unplaced_deletes for chunk in chunks)
        if (self._contract.key_scope == "partition" and not has_unplaced_deletes) or not chunks:
            partitions = {partition for chunk in chunks for partition, _ in chunk.by_partition}
            slices = (each for each in slices if each.partition in partitions)
        elif not replaces:
            return snapshot.file_slices
        return list(map(snapshot.checked, slices))

    def _tombstones_of_dropped_keys(self, tombstones: Tombstones) -> list[Piece]:
        """A write that only drops rows leaves none, so that they can be loaded again from the start."""
        snapshot, chunks, replaces = self._snapshot, self._request.chunks, self._request.replaces
        if not (replaces and chunks and self._contract.compared) or self._merger.deletes_are_final:
            return []
        replaced = [snapshot.checked(each) for each in snapshot.latest_slices if replaces(each.partition)]
        if not replaced or self._request.operation == "delete_partition":
            return []
        return tombstones_of_dropped_keys(self._context, tombstones, replaced, chunks, self._instant, self._spill)

    def _replaced_groups(self) -> list[FileGroup]:
        replaces = self._request.replaces
        return [each.group for each in self._snapshot.latest_slices if replaces(each.partition)] if replaces else []

    def _summary(self, routes: Routes) -> CommitSummary:
        inserted, updated, deleted = (routes.counts[name] for name in ("inserted", "updated", "deleted"))
        ignored, operation = row_count(self._request.chunks) - inserted - updated - deleted, self._request.operation
        return CommitSummary(operation, inserted, updated, deleted, ignored, losers_kept=routes.counts["losers_kept"])

    def _check_concurrent_writes(self, write_set: WriteSet, now: Timeline) -> None:
        prepared = self._prepared
        keys = KeyConflicts(self._snapshot_at(now), self._request.chunks, self._instant, self._budget, prepared.hooks)
        # Readers can merge two writes of one key only if neither depended on what was stored.
        needs_its_keys = self._blocking or prepared.replacement is not None or not prepared.hooks.arrives_now
        needs_its_keys |= any(chunk.absent for chunk in self._request.chunks)
        for theirs in write_set.concurrent_writes(now):
            prepared.check_concurrent(now, theirs)
            keys.check(theirs, needs_its_keys)

    def _snapshot_at(self, now: Timeline) -> Snapshot:
        return replace(self._snapshot, moment=Moment(now), next_schema=self._snapshot.schema)

    def _time_before(self, time_to_live: timedelta | None) -> str:
        zone = self._snapshot.properties.zone
        return time_before(self._context.clock.now(), time_to_live, zone) if time_to_live else ""


def _is_shared(snapshot: Snapshot) -> bool:
    """Tell whether another engine made the table, or has written to it of late."""
    recent = islice(snapshot.moment.newest_first(), _RECENT_COMMITS)
    return bool(snapshot.properties.adopted) or not all(commit.extra_metadata for commit in recent)
