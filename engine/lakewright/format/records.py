"""A timeline file is an Avro container of one record.

Hudi resolves fields by name, so each schema below has only the fields that we fill.
"""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import fastavro

Record = dict[str, Any]


def record_schema(name: str, /, **fields: Any) -> Record:
    members = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "namespace": "org.apache.hudi.avro.model", "fields": members}


def _optional(name: str, **fields: Any) -> Record:
    return record_schema(name, **{field: ["null", kind] for field, kind in fields.items()})


def _list(items: Any) -> Record:
    return {"type": "array", "items": items}


def _map(values: Any) -> Record:
    return {"type": "map", "values": values}


_TEXTS = _list("string")
_INSTANT = record_schema("HoodieInstantInfo", commitTime="string", action="string")

_WRITE_STAT = _optional(
    "HoodieWriteStat",
    **dict.fromkeys(["fileId", "path", "partitionPath", "prevCommit", "baseFile"], "string"),
    **dict.fromkeys(["numWrites", "numInserts", "numUpdateWrites", "numDeletes", "totalWriteErrors"], "long"),
    **dict.fromkeys(["totalWriteBytes", "fileSizeInBytes", "logOffset"], "long"),
    logVersion="int",
    logFiles=_TEXTS,
)
_COMMIT_FIELDS = {
    "operationType": "string",
    "compacted": "boolean",
    "partitionToWriteStats": _map(_list(_WRITE_STAT)),
    "extraMetadata": _map("string"),
}
COMMIT = _optional("HoodieCommitMetadata", **_COMMIT_FIELDS)
REPLACE = _optional("HoodieReplaceCommitMetadata", **_COMMIT_FIELDS, partitionToReplaceFileIds=_map(_TEXTS))

_COMPACTION_OPERATION = _optional(
    "HoodieCompactionOperation",
    **dict.fromkeys(["partitionPath", "fileId", "baseInstantTime", "dataFilePath"], "string"),
    deltaFilePaths=_TEXTS,
    metrics=_map("double"),
)
COMPACTION_PLAN = record_schema("HoodieCompactionPlan", version="int", operations=_list(_COMPACTION_OPERATION))
LOG_COMPACTION_PLAN = record_schema(
    "HoodieCompactionPlan",
    version="int",
    operations=_list(_COMPACTION_OPERATION),
    strategy=_optional("HoodieCompactionStrategy", compactorClassName="string", strategyParams=_map("string")),
    preserveHoodieMetadata="boolean",
    extraMetadata=_map("string"),
)

_SLICE = _optional(
    "HoodieSliceInfo",
    **dict.fromkeys(["partitionPath", "fileId", "dataFilePath", "bootstrapFilePath"], "string"),
    deltaFilePaths=_TEXTS,
)
_CLUSTERING_GROUP = _optional(
    "HoodieClusteringGroup", slices=_list(_SLICE), metrics=_map("double"), numOutputFileGroups="int"
)
CLUSTERING_PLAN = record_schema(
    "HoodieRequestedReplaceMetadata",
    operationType="string",
    clusteringPlan=record_schema(
        "HoodieClusteringPlan",
        inputGroups=_list(_CLUSTERING_GROUP),
        strategy=record_schema("HoodieClusteringStrategy", strategyClassName="string", strategyParams=_map("string")),
        extraMetadata=_map("string"),
        preserveHoodieMetadata="boolean",
    ),
    extraMetadata=_map("string"),
)

# In the `extraMetadata` of a plan that is never taken over: a write or a crash has it rolled back instead.
REVOCABLE = "lakewright.revocable"

CLEAN_PLAN = record_schema(
    "HoodieCleanerPlan",
    version="int",
    policy="string",
    earliestInstantToRetain=record_schema("HoodieActionInstant", timestamp="string", action="string", state="string"),
    lastCompletedCommitTimestamp="string",
    filePathsToBeDeletedPerPartition=_map(
        _list(record_schema("HoodieCleanFileInfo", filePath="string", isBootstrapBaseFile="boolean"))
    ),
)
_DELETIONS = {"partitionPath": "string", "successDeleteFiles": _TEXTS, "failedDeleteFiles": _TEXTS}
_CLEANED = record_schema("HoodieCleanPartitionMetadata", policy="string", deletePathPatterns=_TEXTS, **_DELETIONS)
# Hudi's default is null, on which its catalog sync fails.
_CLEANED["fields"].append({"name": "isPartitionDeleted", "type": "boolean", "default": False})
CLEAN = record_schema(
    "HoodieCleanMetadata",
    version="int",
    startCleanTime="string",
    timeTakenInMillis="long",
    totalFilesDeleted="int",
    earliestCommitToRetain="string",
    lastCompletedCommitTimestamp="string",
    partitionMetadata=_map(_CLEANED),
)

_ROLLBACK_REQUEST = record_schema("HoodieRollbackRequest", partitionPath="string", filesToBeDeleted=_TEXTS)
# Hudi's default is null, with which Spark cannot finish the plan.
_ROLLBACK_REQUEST["fields"].append({"name": "logBlocksToBeDeleted", "type": _map("long"), "default": {}})
ROLLBACK_PLAN = record_schema(
    "HoodieRollbackPlan",
    instantToRollback=_INSTANT,
    RollbackRequests=_list(_ROLLBACK_REQUEST),
    extraMetadata=["null", _map("string")],
)
# In the `extraMetadata` of a rollback's plan: its target was alive, and only stood in a write's way.
GAVE_WAY = "lakewright.gave_way"
ROLLBACK = record_schema(
    "HoodieRollbackMetadata",
    startRollbackTime="string",
    timeTakenInMillis="long",
    totalFilesDeleted="int",
    commitsRollback=_TEXTS,
    instantsRollback=_list(_INSTANT),
    partitionMetadata=_map(record_schema("HoodieRollbackPartitionMetadata", **_DELETIONS)),
)

SAVEPOINT = record_schema(
    "HoodieSavepointMetadata",
    savepointedBy="string",
    savepointedAt="long",
    comments="string",
    partitionMetadata=_map(
        record_schema("HoodieSavepointPartitionMetadata", partitionPath="string", savepointDataFile=_TEXTS)
    ),
)
RESTORE_PLAN = record_schema(
    "HoodieRestorePlan", instantsToRollback=_list(_INSTANT), savepointToRestoreTimestamp="string"
)
RESTORE = record_schema(
    "HoodieRestoreMetadata",
    startRestoreTime="string",
    timeTakenInMillis="long",
    instantsToRollback=_TEXTS,
    hoodieRestoreMetadata=_map(_list(ROLLBACK)),
    restoreInstantInfo=_list(_INSTANT["name"]),
)


def encode(schema: Record, record: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    fastavro.writer(buffer, schema, [record])
    return buffer.getvalue()


def decode(content: bytes) -> Record:
    """Raise ValueError for damaged bytes. Hudi leaves some files empty, and version 6 writes its commits as JSON."""
    if not content:
        return {}
    with damage_as_value_error():
        if content.lstrip().startswith(b"{"):
            record = json.loads(content)
        elif (container := fastavro.reader(io.BytesIO(content))).codec == "null":
            record = next(container)
        else:
            raise ValueError(f"it is compressed with {container.codec}, which Hudi never does")
    if not isinstance(record, dict):
        raise ValueError("it holds no record")
    return record


@contextmanager
def damage_as_value_error() -> Iterator[None]:
    """On damaged bytes the Avro libraries raise nearly anything."""
    try:
        yield
    except Exception as error:
        raise ValueError(str(error) or type(error).__name__) from error
