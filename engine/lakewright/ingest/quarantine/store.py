"""A source's rows that were set aside, kept in side files under a checkpoint of their own, `SOURCE:quarantine`.

    checkpoint  {"version": 1, "segments": [["quarantine-<id>.parquet", rows, bytes], ...]}      oldest first
    segment     Parquet: position, raw, reason, context, after, set_aside_at

A new segment swallows those that are not much larger, so there are never more than four.
"""

import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.errors import CorruptTableError, DataError, UnsupportedTableError
from lakewright.ingest.quarantine.rejects import MAX_BYTES
from lakewright.sources.rows import MAX_REJECTED_ROWS, Rejected
from lakewright.sources.source import ReadSideFile

SUFFIX = ":quarantine"  # no source's name has a colon

_VERSION = 1
_MOST_SEGMENTS = 4
_GROWTH = 16
_SCHEMA = pa.schema(
    {
        "position": pa.string(),
        "raw": pa.binary(),
        "reason": pa.string(),
        "context": pa.binary(),
        "after": pa.string(),
        "set_aside_at": pa.timestamp("us", "UTC"),
    }
)


@dataclass(frozen=True, slots=True)
class QuarantinedRow:
    source: str
    rejected: Rejected
    after: str  # the table's last commit before the row arrived, or nothing for a row of a load
    set_aside_at: datetime


class _Segment(NamedTuple):
    name: str
    rows: int
    size: int


class Quarantine:
    """As it stands at one commit."""

    def __init__(self, source: str, checkpoints: Mapping[str, str], read_side_file: ReadSideFile) -> None:
        self._source = source
        self._checkpoint = checkpoints.get(source + SUFFIX)
        self._read = read_side_file
        state: dict[str, Any] = (
            json.loads(self._checkpoint) if self._checkpoint else {"version": _VERSION, "segments": []}
        )
        if state["version"] != _VERSION:
            raise UnsupportedTableError(f"A later release wrote the quarantine of {source!r}. Upgrade.")
        self._segments = [_Segment(*segment) for segment in state["segments"]]

    def __len__(self) -> int:
        return sum(segment.rows for segment in self._segments)

    def __iter__(self) -> Iterator[QuarantinedRow]:
        """Oldest first."""
        for segment in self._segments:
            for batch in self._load(segment).to_batches(1024):
                for *rejected, after, at in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    yield QuarantinedRow(self._source, Rejected(*rejected), after, at)

    def adding(self, rows: Sequence[QuarantinedRow]) -> CheckpointMove:
        size = sum(row.rejected.size for row in rows)
        if (
            len(self) + len(rows) > MAX_REJECTED_ROWS
            or size + sum(segment.size for segment in self._segments) > MAX_BYTES
        ):
            raise DataError(
                f"its quarantine is full ({MAX_REJECTED_ROWS:,} rows or {MAX_BYTES // 2**20} MiB), so nothing of this "
                "batch was written. Empty it with `lakewright quarantine`, by --replay or --drop."
            )
        kept, table = list(self._segments), _as_table(rows)
        while kept and (len(kept) >= _MOST_SEGMENTS or kept[-1].rows < _GROWTH * table.num_rows):
            size += kept[-1].size
            table = pa.concat_tables([self._load(kept.pop()), table])
        return self._move(kept, table, size)

    def holding(self, rows: Sequence[QuarantinedRow]) -> CheckpointMove:
        """A move to these rows alone."""
        return self._move([], _as_table(rows), sum(row.rejected.size for row in rows))

    def _move(self, segments: list[_Segment], table: pa.Table, size: int) -> CheckpointMove:
        side_files = {}
        if table.num_rows:
            pq.write_table(table, content := pa.BufferOutputStream(), compression="zstd", write_statistics=False)
            segments.append(_Segment(f"quarantine-{uuid.uuid4().hex}.parquet", table.num_rows, size))
            side_files[segments[-1].name] = content.getvalue().to_pybytes()
        end = json.dumps({"version": _VERSION, "segments": segments})
        return CheckpointMove(self._source + SUFFIX, self._checkpoint, end, side_files)

    def _load(self, segment: _Segment) -> pa.Table:
        try:
            return pq.ParquetFile(pa.BufferReader(self._read(segment.name))).read()
        except (pa.ArrowException, OSError) as error:
            raise CorruptTableError(
                f"The side file {segment.name} is damaged. Restore it, or run `lakewright quarantine --drop`."
            ) from error


def _as_table(rows: Sequence[QuarantinedRow]) -> pa.Table:
    def text(value: str) -> str:
        return value.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8

    def record(row: QuarantinedRow) -> tuple[object, ...]:
        rejected = row.rejected
        reason = f"{rejected.reason} ({rejected.values})" if rejected.values else rejected.reason
        return text(rejected.position), rejected.raw, text(reason), rejected.context, row.after, row.set_aside_at

    values = list(map(record, rows))
    return pa.table(list(zip(*values, strict=True)), schema=_SCHEMA) if values else _SCHEMA.empty_table()
