"""The metadata of a completed commit: Hudi's fields, and ours in its `extraMetadata`."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lakewright.format import layout, records
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import CommitSummary

_CHECKPOINTS = "lakewright.checkpoints"
_ROW_COUNTS = "lakewright.rows"
_COUNTED = ("inserted", "updated", "deleted", "ignored")


@dataclass(frozen=True, slots=True)
class WriteStat:
    """One file that a commit wrote. `previous` is the instant of the slice that it builds on."""

    partition: str
    name: DataFileName
    size: int
    rows: int
    inserts: int = 0
    updates: int = 0
    deletes: int = 0
    previous: str | None = None
    base_file: str | None = None

    def to_record(self) -> records.Record:
        record: records.Record = {
            "fileId": self.name.file_id,
            "path": layout.join(self.partition, str(self.name)),
            "partitionPath": self.partition,
            "prevCommit": self.previous or "null",
            "numWrites": self.rows,
            "numInserts": self.inserts,
            "numUpdateWrites": self.updates,
            "numDeletes": self.deletes,
            "totalWriteErrors": 0,
            "totalWriteBytes": self.size,
            "fileSizeInBytes": self.size,
        }
        if self.name.log_version is not None:
            record |= {
                "logVersion": self.name.log_version,
                "logOffset": 0,
                "logFiles": [str(self.name)],
                "baseFile": self.base_file or "",
            }
        return record


def encode_commit(
    summary: CommitSummary, stats: Sequence[WriteStat], avro_schema: str, checkpoints: Mapping[str, str]
) -> bytes:
    by_partition = defaultdict(list)
    for stat in stats:
        by_partition[stat.partition].append(stat.to_record())
    return records.encode(
        records.COMMIT,
        {
            "operationType": summary.operation.upper(),
            "compacted": summary.operation == "compact",
            "partitionToWriteStats": by_partition,
            "extraMetadata": {
                "schema": avro_schema,
                _CHECKPOINTS: json.dumps(checkpoints, sort_keys=True),
                _ROW_COUNTS: json.dumps({name: getattr(summary, f"rows_{name}") for name in _COUNTED}),
            },
        },
    )


@dataclass(frozen=True, slots=True)
class CommitMetadata:
    """A commit as read back. Any engine may have written it, so any field may be absent."""

    record: records.Record

    @property
    def operation(self) -> str:
        return str(self.record.get("operationType") or "unknown").lower()

    @property
    def avro_schema(self) -> str | None:
        return self._extra.get("schema") or None

    @property
    def checkpoints(self) -> dict[str, str] | None:
        """None for another engine's commit, which carries nothing forward."""
        return dict(json.loads(self._extra[_CHECKPOINTS])) if _CHECKPOINTS in self._extra else None

    @property
    def stats(self) -> list[records.Record]:
        return [stat for stats in (self.record.get("partitionToWriteStats") or {}).values() for stat in stats]

    @property
    def summary(self) -> CommitSummary:
        def total(field: str) -> int:
            return sum(stat.get(field) or 0 for stat in self.stats)

        if _ROW_COUNTS in self._extra:
            inserted, updated, deleted, ignored = map(json.loads(self._extra[_ROW_COUNTS]).get, _COUNTED)
        else:
            inserted, updated, deleted, ignored = total("numInserts"), total("numUpdateWrites"), total("numDeletes"), 0
        files, size = len(self.stats), total("totalWriteBytes")
        return CommitSummary(self.operation, inserted, updated, deleted, ignored, files, size)

    @property
    def _extra(self) -> Mapping[str, str]:
        return self.record.get("extraMetadata") or {}
