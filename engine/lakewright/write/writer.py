"""The writer stages a write's input, and attempts the write until it commits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from lakewright.commit.committer import Committer
from lakewright.errors import WriteConflictError
from lakewright.execution.spill import SpillStore
from lakewright.format.instants import Instant
from lakewright.index.tombstones import Tombstones
from lakewright.interop.external_deletes import with_external_deletes
from lakewright.merge.custom import MergeRule
from lakewright.merge.registry import record_merger
from lakewright.snapshot.snapshot import Snapshot
from lakewright.text import get_logger
from lakewright.write.conform import Conformer, data_fields
from lakewright.write.evolution import schema_after_write
from lakewright.write.one_pass import OnePassLoad
from lakewright.write.pipeline import begin_attempt, run_attempt
from lakewright.write.runner import ClusterRunner
from lakewright.write.stage import Chunk, Stager
from lakewright.write.staged_input import Operation, StagedInput, WriteRequest

_log = get_logger(__name__)

# Holding the lock, a write loses only if it stands still until the lock expires.
_ATTEMPTS_UNDER_THE_LOCK = 4


class _Contention:
    """After a lost race, a handle holds the lock for the whole of each write, as long as others queue for it."""

    holds_the_lock = False


@dataclass(frozen=True)
class Writer:
    committer: Committer
    rule: MergeRule | None = None

    @contextmanager
    def stage(self, operation: Operation, given: pa.Schema, origin: int | None = None) -> Iterator[StagedInput]:
        """Begin to stage rows with the `given` columns. They can be committed until the block ends."""
        context, snapshot = self.committer.context, self.committer.snapshot_for_staging()
        snapshot.properties.require_rows_writable()
        contract, budget, cluster = snapshot.contract, context.policy.memory_budget, context.executor.cluster
        merger = record_merger(contract, self.rule)
        merger.check_usable(context.storage.location)
        fields = [] if operation == "delete" else data_fields(given)
        schema = schema_after_write(snapshot, fields) if fields else snapshot.schema
        conformer = Conformer(schema, contract, deleting=operation == "delete")
        conformer.check_columns(given)
        # The rows of logs, and those that a user's rule merges, must come to this process anyway.
        is_change = contract.type == "merge_on_read" and operation in ("upsert", "delete")
        stays_here = is_change or contract.concurrency == "non_blocking" or not merger.is_portable
        runner = ClusterRunner(context, cluster) if cluster and not stays_here else nullcontext()
        stager = Stager(contract, budget // 8, conformer, origin)
        begin = partial(begin_attempt, self.committer, is_overwrite=operation.startswith("insert_overwrite"))
        is_new = partial(_has_new_keys, snapshot, operation)
        # A key's bucket is one file group, and a cluster's workers read their own parts of the input.
        may_load = operation != "delete" and not (contract.buckets or cluster)
        spill = SpillStore(budget // 2)
        one_pass = OnePassLoad(context, schema, fields, spill, begin, is_new) if may_load else nullcontext()
        with spill, runner as remote, one_pass as load:
            yield StagedInput(context, operation, schema, stager, spill, remote, fields, load)

    def commit(self, request: WriteRequest) -> Instant:
        """Attempt the write, and again after each conflict. Only its tagging and its files are then redone."""
        with self.committer.writing():
            return self._until_committed(request)

    def _until_committed(self, request: WriteRequest) -> Instant:
        contention = self.committer.context.storage.caches.of(_Contention)
        # A load that has begun without the lock cannot hold it throughout.
        has_lost = request.has_begun or not contention.holds_the_lock
        if has_lost:
            with suppress(WriteConflictError), self.committer.resumed() if request.is_short else nullcontext():
                return self.attempt(request)

        def under_the_lock() -> Instant:
            with self.committer.locked():
                contention.holds_the_lock = has_lost or self.committer.waited
                return self.attempt(request)

        for _ in range(_ATTEMPTS_UNDER_THE_LOCK - 1):
            with suppress(WriteConflictError):
                return under_the_lock()
        return under_the_lock()

    def attempt(self, request: WriteRequest) -> Instant:
        """Attempt the write once."""
        return run_attempt(self.committer, request, self.rule)

    def partition_delete(self, paths: Sequence[str]) -> WriteRequest:
        """Return the write that drops these partitions."""
        snapshot = self.committer.snapshot()
        present = {each.partition for each in snapshot.latest_slices}
        for path in paths:
            if not any(map(snapshot.within([path]).covers, present)):  # this is no error, since it may be a retry
                _log.warning("%s has no partition %r to delete.", snapshot.storage.location, path)
        return WriteRequest("delete_partition", snapshot.schema, replaces=snapshot.within(paths).covers)

    def record_external_deletes(self) -> None:
        """Commit no rows, if other engines have changed the tombstones, or no commit of ours is active any more."""
        context, snapshot = self.committer.context, self.committer.snapshot()
        timeline, adopted, budget = snapshot.timeline, snapshot.properties.adopted, context.policy.memory_budget
        if adopted and adopted.write_refusal:
            return
        # Our extra metadata would otherwise be looked for ever further back in the archive.
        has_ours = any(timeline.metadata(commit).extra_metadata for commit in reversed(timeline.by_completion))
        is_archived = not has_ours and timeline.archive.size
        with SpillStore(budget // 2) as spill:
            tombstones = Tombstones(snapshot)
            is_due = is_archived or with_external_deletes(tombstones, context.executor, spill, budget).amendment
        if is_due:
            self.commit(WriteRequest("upsert", snapshot.schema))


def _has_new_keys(snapshot: Snapshot, operation: Operation, chunk: Chunk) -> bool:
    """Guess whether an input that begins with this chunk is a load. A wrong guess costs only time."""
    return operation != "upsert" or not any(map(chunk.key_range.may_be_in, snapshot.latest_slices))
