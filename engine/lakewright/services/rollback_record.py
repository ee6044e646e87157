"""Hudi's metadata of one undone instant, which rollbacks and restores both store."""

from collections import defaultdict
from collections.abc import Sequence

from lakewright.format import records
from lakewright.snapshot.files import DataFile
from lakewright.storage import Storage


def rollback_record(
    time: str, milliseconds: int, target: records.Record, deleted: Sequence[DataFile], storage: Storage
) -> records.Record:
    paths = defaultdict(list)
    for file in deleted:
        paths[file.partition].append(f"{storage.location}/{file.path}")
    return {
        "startRollbackTime": time,
        "timeTakenInMillis": milliseconds,
        "totalFilesDeleted": len(deleted),
        "commitsRollback": [target["commitTime"]],
        "instantsRollback": [target],
        "partitionMetadata": {
            name: {"partitionPath": name, "successDeleteFiles": files, "failedDeleteFiles": []}
            for name, files in paths.items()
        },
    }
