"""Rollback: removes a write whose process died. None of it was ever visible."""

from collections import defaultdict
from datetime import timedelta

from lakewright.clock import Clock
from lakewright.commit.ownership import forget_owner, is_abandoned
from lakewright.commit.transaction import Transaction, files_written_by
from lakewright.format import layout, records
from lakewright.format.instants import Instant
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import path_of

ACTION = "rollback"


def dead_writes(snapshot: Snapshot, clock: Clock) -> list[Instant]:
    pending = snapshot.timeline.unfinished_writes
    return [instant for instant in pending if is_abandoned(snapshot.storage, clock, instant)]


def encode(snapshot: Snapshot, write: Instant) -> bytes:
    paths = defaultdict(list)
    for file in files_written_by(snapshot.storage, write):
        paths[file.partition].append(f"{snapshot.storage.location}/{file.path}")
    return records.encode(
        records.ROLLBACK_PLAN,
        {
            "instantToRollback": {"commitTime": write.requested, "action": write.action},
            "RollbackRequests": [{"partitionPath": name, "filesToBeDeleted": files} for name, files in paths.items()],
        },
    )


def execute(transaction: Transaction, clock: Clock) -> str:
    """Return the time of the write that is gone."""
    started, storage = clock.now(), transaction.snapshot.storage
    target = transaction.snapshot.timeline.plan(transaction.instant)["instantToRollback"]
    write = Instant(target["commitTime"], target["action"])
    deleted = defaultdict(list)
    for file in files_written_by(storage, write):
        storage.delete(file.path)
        deleted[file.partition].append(f"{storage.location}/{file.path}")
    storage.delete(layout.tombstone_file(write.requested))
    storage.delete_folder(layout.join(layout.MARKERS, write.requested))
    # The timeline's files go last: while they stand, a crash here leaves the write for the next rollback.
    storage.delete(path_of(write.pending("inflight")))
    storage.delete(path_of(write))
    forget_owner(storage, write.requested)
    metadata = {
        "startRollbackTime": transaction.instant.requested,
        "timeTakenInMillis": (clock.now() - started) // timedelta(milliseconds=1),
        "totalFilesDeleted": sum(map(len, deleted.values())),
        "commitsRollback": [write.requested],
        "instantsRollback": [target],
        "partitionMetadata": {
            name: {"partitionPath": name, "successDeleteFiles": files, "failedDeleteFiles": []}
            for name, files in deleted.items()
        },
    }
    transaction.complete(lambda _: records.encode(records.ROLLBACK, metadata))
    return write.requested
