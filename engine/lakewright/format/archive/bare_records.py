"""When Hudi 1.0 upgrades an archive of version 6, it puts records into the history without their schema."""

import io
from typing import Any

import fastavro

from lakewright.format import records
from lakewright.format.instants import WRITE_ACTIONS


def _in_order(name: str, *runs: tuple[Any, str]) -> records.Record:
    """Make a record's schema from runs, each of a type and the names of the fields that have it."""
    return records.record_schema(name, **{field: kind for kind, names in runs for field in names.split()})


def _map(values: Any) -> Any:
    return ["null", {"type": "map", "values": values}]


_TEXT, _LONG, _TEXTS = ["null", "string"], ["null", "long"], {"type": "array", "items": "string"}
_STAT = _in_order(
    "HoodieWriteStat",
    (_TEXT, "fileId path prevCommit"),
    (_LONG, "numWrites numDeletes numUpdateWrites totalWriteBytes totalWriteErrors"),
    (_TEXT, "partitionPath"),
    (_LONG, "totalLogRecords totalLogFiles totalUpdatedRecordsCompacted numInserts totalLogBlocks"),
    (_LONG, "totalCorruptLogBlock totalRollbackBlocks fileSizeInBytes"),
    (["null", "int"], "logVersion"),
    (_LONG, "logOffset"),
    (_TEXT, "baseFile"),
    (["null", _TEXTS], "logFiles"),
    (_map("long"), "cdcStats"),
    (_TEXT, "prevBaseFile"),
    (_LONG, "minEventTime maxEventTime"),
    (["null", _in_order("HoodieRuntimeStats", (_LONG, "scan create upsert"))], "runtimeStats"),
    (_LONG, "totalLogFilesCompacted totalLogReadTimeMs totalLogSizeCompacted"),
    (_TEXT, "tempPath"),
    (_LONG, "numUpdates"),
)
_COMMIT = (
    (_map({"type": "array", "items": _STAT}), "partitionToWriteStats"),
    (["null", "boolean"], "compacted"),
    (_map("string"), "extraMetadata"),
    (["int", "null"], "version"),
    (_TEXT, "operationType"),
)
_COUNTS = ("long", "timeTakenInMillis"), ("int", "totalFilesDeleted")
_CLEANED_TO = "string", "earliestCommitToRetain lastCompletedCommitTimestamp"
# Of the last two, only the start is needed.
_LAYOUTS = {
    **dict.fromkeys(["commit", "deltacommit"], _in_order("HoodieCommitMetadata", *_COMMIT)),
    "replacecommit": _in_order("HoodieReplaceCommitMetadata", *_COMMIT, (_map(_TEXTS), "partitionToReplaceFileIds")),
    "clean": _in_order("Start", ("string", "startCleanTime"), *_COUNTS, _CLEANED_TO),
    "rollback": _in_order("Start", ("string", "startRollbackTime"), *_COUNTS, (_TEXTS, "commitsRollback")),
}


def as_timeline_file(action: str, content: bytes) -> bytes:
    """Convert a completed instant's bare record to a timeline file. Raise ValueError for damaged bytes."""
    with records.damage_as_value_error():
        record: Any = fastavro.schemaless_reader(stream := io.BytesIO(content), _LAYOUTS[action])
    if action not in WRITE_ACTIONS:
        rest = {"version": 2, "partitionMetadata": {}, "instantsRollback": []}
        return records.encode(records.CLEAN if action == "clean" else records.ROLLBACK, record | rest)
    if stream.read(1):
        raise ValueError("a commit with no schema is not laid out as Hudi 1.0.2 does it")
    return records.encode(_LAYOUTS[action], record)
