"""This module encodes and decodes a completed commit's metadata: Hudi's fields, and ours in its `extraMetadata`."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from lakewright.format import layout, records
from lakewright.format.checksum import TailChecksum
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import SERVICE_OPERATIONS, CommitSummary
from lakewright.format.interop_state import InteropState, checkpoints_in

_CHECKPOINTS = "lakewright.checkpoints"
_ROW_COUNTS = "lakewright.rows"
_TOMBSTONES = "lakewright.tombstones"
_FILE_NOTES = "lakewright.files"
_FIRST = "lakewright.first"
_COMPLETED = "lakewright.completed"
_COUNTED = ("inserted", "updated", "deleted", "ignored")


@dataclass(frozen=True, slots=True)
class FileNotes:
    """This holds what only our commits record of a file. `key_ranges` has each key column's bounds, as text."""

    key_ranges: Mapping[str, Sequence[str]] = field(default_factory=dict)
    checksum: TailChecksum | None = None
    deletes: int = 0  # in a log
    moves: int = 0  # of those deletes, the keys that went to another partition
    is_empty: bool = False
    last_write: str = ""  # of a service's file: the last write whose rows went into it
    sorted_by: str = ""  # of a clustering's file: the order and the columns
    sized_for: int = 0  # and the limit of size that it aimed at
    joins: tuple[str, ...] = ()  # of a log compaction's file: the instants whose logs it stands for
    commit: str = ""  # of another engine's log of version 6: the instant that began it, once that is known
    has_key_file: bool = False

    @classmethod
    def of(cls, recorded: Mapping[str, Any]) -> Self:
        notes = {name: value for name, value in recorded.items() if value and name in cls.__slots__}
        notes |= {name: int(notes[name]) for name in ("deletes", "moves", "sized_for") if name in notes}
        checksum = TailChecksum(*map(int, notes.pop("checksum"))) if "checksum" in notes else None
        return cls(checksum=checksum, joins=tuple(notes.pop("joins", ())), **notes)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name in self.__slots__ if (value := getattr(self, name))}


@dataclass(frozen=True, slots=True)
class ExtraMetadata:
    """This holds what every commit of ours carries forward."""

    checkpoints: Mapping[str, str] = field(default_factory=dict)
    tombstone_files: Mapping[str, int] = field(default_factory=dict)  # oldest first: each one's instant and rows
    interop: InteropState = field(default_factory=InteropState)

    @classmethod
    def of(cls, extra: Mapping[str, str]) -> Self:
        recorded = dict(json.loads(extra[_CHECKPOINTS]))
        checkpoints = {_one_copy(name): _one_copy(text) for name, text in recorded.items()}
        return cls(checkpoints, dict(json.loads(extra[_TOMBSTONES])), InteropState.of(extra))


@lru_cache(maxsize=2**12)
def _one_copy(text: str) -> str:
    """Every commit repeats the checkpoints that it did not move, and a stream holds many commits."""
    return text


@dataclass(frozen=True, slots=True)
class WriteStat:
    """This describes one file that a commit wrote. `previous` is the instant of the slice that it builds on."""

    partition: str
    name: DataFileName
    size: int
    rows: int
    inserts: int = 0
    updates: int = 0
    deletes: int = 0
    previous: str | None = None
    base_file: str | None = None
    notes: FileNotes = field(default_factory=FileNotes)

    @property
    def path(self) -> str:
        return layout.join(self.partition, str(self.name))

    def to_record(self) -> records.Record:
        record: records.Record = {
            "fileId": self.name.file_id,
            "path": self.path,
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
            record |= {"logVersion": self.name.log_version, "logOffset": 0}
            record |= {"logFiles": [str(self.name)], "baseFile": self.base_file or ""}
        return record


def commit_record(
    summary: CommitSummary,
    stats: Sequence[WriteStat],
    avro_schema: str,
    extra_metadata: ExtraMetadata,
    replaced: Iterable[tuple[str, str]] | None = None,
    is_first: bool = False,
    completed: str = "",
) -> records.Record:
    """Return a commit's metadata. With `replaced`, the partitions and ids of file groups, it is a replace commit's."""
    by_partition, replaced_ids = defaultdict(list), defaultdict(list)
    for stat in stats:
        by_partition[stat.partition].append(stat.to_record())
    for partition, file_id in replaced or ():
        replaced_ids[partition].append(file_id)
    counts = {name: getattr(summary, f"rows_{name}") for name in _COUNTED}
    return {
        "operationType": summary.operation.upper(),
        "compacted": summary.operation in ("compact", "log_compact"),
        "partitionToWriteStats": by_partition,
        **({} if replaced is None else {"partitionToReplaceFileIds": replaced_ids}),
        "extraMetadata": {
            "schema": avro_schema,
            _CHECKPOINTS: json.dumps(extra_metadata.checkpoints, sort_keys=True),
            _TOMBSTONES: json.dumps(extra_metadata.tombstone_files),
            **extra_metadata.interop.to_extra(),
            _FILE_NOTES: json.dumps({stat.path: stat.notes.to_json() for stat in stats}),
            **({_FIRST: "true"} if is_first else {}),
            **({_COMPLETED: completed} if completed else {}),
            _ROW_COUNTS: json.dumps({**counts, "losers_kept": summary.losers_kept}),
        },
    }


@dataclass(frozen=True, slots=True)
class WrittenFile:
    """This holds what a commit says of a file. It wrote the bytes from `start` to `end`: version 6 may append."""

    partition: str
    name: str
    start: int
    end: int
    previous: str | None
    notes: FileNotes


@dataclass(frozen=True, slots=True)
class CommitMetadata:
    """This holds a commit as read back. Any engine may have written it, so any field may be absent."""

    summary: CommitSummary
    files: tuple[WrittenFile, ...]
    replaced: tuple[tuple[str, str], ...]  # partition and file id
    avro_schema: str | None
    id_schema: str | None  # the schema with column ids, if columns can be renamed
    extra_metadata: ExtraMetadata | None  # None for another engine's commit
    is_first: bool  # of ours: no commit completed before it
    completed: str = ""  # of ours in version 6, whose timeline does not say when
    external_checkpoints: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def decode(cls, content: bytes) -> Self:
        """Raise ValueError unless the bytes are a commit's."""
        record = records.decode(content)
        with records.damage_as_value_error():
            extra = record.get("extraMetadata") or {}
            by_partition = (record.get("partitionToWriteStats") or {}).items()
            stats = [(partition, stat) for partition, stats in by_partition for stat in stats if stat.get("path")]
            notes = json.loads(extra.get(_FILE_NOTES, "{}"))
            replaced = (record.get("partitionToReplaceFileIds") or {}).items()
            return cls(
                _summary(record, [stat for _, stat in stats], extra),
                tuple(_written_file(partition, stat, notes) for partition, stat in stats),
                tuple((partition, file_id) for partition, file_ids in replaced for file_id in file_ids),
                # Every commit repeats the schema, and one copy is enough.
                sys.intern(extra["schema"]) if (extra.get("schema") or "").lstrip().startswith("{") else None,
                extra.get("latest_schema") or None,
                ExtraMetadata.of(extra) if _CHECKPOINTS in extra else None,
                _FIRST in extra,
                extra.get(_COMPLETED, ""),
                checkpoints_in(extra),
            )

    @property
    def is_blank(self) -> bool:
        return self.summary.operation == "unknown" and not (self.files or self.replaced or self.avro_schema)

    @property
    def is_service(self) -> bool:
        return self.summary.operation in SERVICE_OPERATIONS


def _written_file(partition: str, stat: records.Record, notes: Mapping[str, Any]) -> WrittenFile:
    name, start, previous = stat["path"].rpartition("/")[2], int(stat.get("logOffset") or 0), stat.get("prevCommit")
    end = start + int(stat.get("totalWriteBytes") or 0)
    # By path, as shared buckets have one name in every partition.
    file_notes = FileNotes.of(notes.get(stat["path"], {}))
    return WrittenFile(partition, name, start, end, previous if (previous or "").isdigit() else None, file_notes)


def _summary(record: records.Record, stats: Sequence[records.Record], extra: Mapping[str, str]) -> CommitSummary:
    def total(name: str) -> int:
        return sum(stat.get(name) or 0 for stat in stats)

    operation = (record.get("operationType") or "unknown").lower()
    if record.get("compacted") and operation not in SERVICE_OPERATIONS:
        operation = "compact"
    counts = json.loads(extra.get(_ROW_COUNTS, "{}"))
    if not counts and operation not in SERVICE_OPERATIONS:
        counts = {"inserted": total("numInserts"), "updated": total("numUpdateWrites"), "deleted": total("numDeletes")}
    inserted, updated, deleted, ignored, kept = (counts.get(name, 0) for name in (*_COUNTED, "losers_kept"))
    return CommitSummary(operation, inserted, updated, deleted, ignored, len(stats), total("totalWriteBytes"), kept)
