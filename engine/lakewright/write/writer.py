"""One write, from a user's rows to its commit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import pyarrow as pa

from lakewright.commit.checkpoints import CheckpointMove, side_file_path
from lakewright.commit.conflicts import check_write
from lakewright.commit.transaction import Committer, Transaction
from lakewright.config.table import FileSizing
from lakewright.errors import WriteConflictError
from lakewright.execution.spool import Spool
from lakewright.execution.threads import Executor
from lakewright.format.commits import WriteStat, encode_commit
from lakewright.format.instants import CommitSummary, Instant
from lakewright.index.index import Index
from lakewright.index.tombstones import write_tombstones
from lakewright.read.slices import SliceReader
from lakewright.schema.meta import RECORD_KEY
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Timeline
from lakewright.write.conform import ArrowStream, Conformer
from lakewright.write.route import Router, Routes
from lakewright.write.settle import Settler
from lakewright.write.slices import SliceWriter
from lakewright.write.stage import Chunk, stage
from lakewright.write.tasks import plan_tasks

Operation = Literal["bulk_insert", "upsert", "delete"]


@dataclass(frozen=True)
class Writer:
    """`memory_budget` is how many bytes of input wait in memory; the rest waits in a scratch file."""

    committer: Committer
    executor: Executor
    sizing: FileSizing
    memory_budget: int

    def write(self, operation: Operation, data: ArrowStream, move: CheckpointMove | None) -> Instant:
        snapshot = self.committer.snapshot()
        conformer = Conformer(snapshot.schema, snapshot.contract, deleting=operation == "delete")
        with Spool(self.memory_budget // 2) as spool:
            chunks = stage(data, conformer, spool, self.executor, self.memory_budget // 8)
            try:
                return self._attempt(operation, chunks, snapshot.schema, move)
            except WriteConflictError:
                # Holding the lock throughout, the second attempt cannot lose: a slow writer never starves.
                with self.committer.locked():
                    return self._attempt(operation, chunks, snapshot.schema, move)

    def _attempt(
        self, operation: Operation, chunks: Sequence[Chunk], schema: pa.Schema, move: CheckpointMove | None
    ) -> Instant:
        with self.committer.locked():
            snapshot = self.committer.snapshot()
            if snapshot.schema != schema:
                raise WriteConflictError(
                    f"The schema of {snapshot.storage.location} changed while the rows were read. Write them again."
                )
            if move:
                move.applied(snapshot.timeline)  # no use writing files for a commit that cannot complete
            action = "deltacommit" if snapshot.contract.type == "merge_on_read" else "commit"
            transaction = self.committer.request(snapshot, action)
        with transaction, Spool(self.memory_budget // 2) as spool:
            routes = self._route(chunks, snapshot, spool)
            stats = self._write_files(routes, transaction, move)
            rows = chunks[-1].arrivals.stop if chunks else 0
            summary = CommitSummary(
                operation,
                rows_inserted=routes.counts["inserted"],
                rows_updated=routes.counts["updated"],
                rows_deleted=routes.counts["deleted"],
                rows_ignored=rows - routes.counts.total(),
                files_written=len(stats),
                bytes_written=sum(stat.size for stat in stats),
            )

            def metadata(now: Timeline) -> bytes:
                checkpoints = move.applied(now) if move else now.checkpoints
                groups = {FileGroup(stat.partition, stat.name.file_id) for stat in stats}
                check_write(snapshot.timeline, now, transaction.instant, groups)
                tombstones = sum(piece.num_rows for piece in routes.tombstones)
                return encode_commit(summary, stats, snapshot.avro_schema, checkpoints, tombstones)

            return replace(transaction.complete(metadata), summary=summary)

    def _route(self, chunks: Sequence[Chunk], snapshot: Snapshot, spool: Spool) -> Routes:
        partitions = pa.array([file_slice.partition for file_slice in snapshot.file_slices], pa.string())
        reader = SliceReader.of(snapshot, [RECORD_KEY], self.memory_budget)
        settler = Settler(reader.shape.merger.rule, partitions, keep_losers=snapshot.contract.type == "merge_on_read")
        index = Index(snapshot, reader, self.executor)
        return Router(settler, index, spool, self.executor, shard_bytes=self.memory_budget // 4).route(chunks)

    def _write_files(self, routes: Routes, transaction: Transaction, move: CheckpointMove | None) -> list[WriteStat]:
        snapshot, instant = transaction.snapshot, transaction.instant.requested
        for name, content in move.side_files.items() if move else ():
            transaction.put_side_file(side_file_path(name), content)
        if routes.tombstones:
            write_tombstones(snapshot.storage, instant, routes.tombstones)
        writer = SliceWriter.of(snapshot, instant, self.memory_budget)
        tasks = plan_tasks(routes, snapshot, writer, self.sizing, self.committer.clock, self.executor.workers)
        return [stat for stats in self.executor.run(tasks) for stat in stats]
