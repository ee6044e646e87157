"""This module keeps a source's quarantined rows in side files under a checkpoint of their own, `SOURCE:quarantine`.

    checkpoint  {"version": 1, "segments": [["quarantine-<id>.parquet", rows, bytes], ...]}      oldest first
    segment     Parquet: position, raw, reason, context, after, set_aside_at

A new segment swallows those that are not much larger, so there are never more than four. Dropping erases rows
from the segments of earlier commits too, so after a restore a segment can hold fewer rows than its checkpoint says.
"""

import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakewright.commit.checkpoints import CheckpointMove, side_file_path
from lakewright.errors import CorruptTableError, DataError, LakewrightError, UnsupportedTableError
from lakewright.format import layout
from lakewright.ingest.quarantine.rejects import MAX_BYTES
from lakewright.sources.rows import MAX_REJECTED_ROWS, Rejected
from lakewright.sources.source import ReadSideFile
from lakewright.storage import Storage

SUFFIX = ":quarantine"  # no source's name has a colon

_PREFIX = "quarantine-"
_VERSION = 1
_MOST_SEGMENTS = 4
_GROWTH = 16
_REJECTED = {"position": pa.string(), "raw": pa.binary(), "reason": pa.string(), "context": pa.binary()}
_SCHEMA = pa.schema(_REJECTED | {"after": pa.string(), "set_aside_at": pa.timestamp("us", "UTC")})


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
    """This is one source's quarantine as it stands at one commit."""

    def __init__(self, source: str, checkpoints: Mapping[str, str], read_side_file: ReadSideFile) -> None:
        self._source, self._read = source, read_side_file
        self._checkpoint = checkpoints.get(source + SUFFIX)
        state = json.loads(self._checkpoint or json.dumps({"version": _VERSION, "segments": []}))
        if state["version"] != _VERSION:
            raise UnsupportedTableError(f"A later release wrote the quarantine of {source!r}. Upgrade.")
        self._segments = [_Segment(*segment) for segment in state["segments"]]

    def __len__(self) -> int:
        """Count the rows that the segments still hold. Those of a damaged one count until they are dropped."""
        count = 0
        for segment in self._segments:
            try:
                count += pq.read_metadata(pa.BufferReader(self._read(segment.name))).num_rows
            except (pa.ArrowException, OSError, LakewrightError):
                count += segment.rows
        return count

    @property
    def recorded_rows(self) -> int:
        """The checkpoint counts this many rows, of which a drop may have erased some."""
        return sum(segment.rows for segment in self._segments)

    def __iter__(self) -> Iterator[QuarantinedRow]:
        """Yield the rows, oldest first."""
        for segment in self._segments:
            for batch in self._load(segment).to_batches(1024):
                for *rejected, after, at in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    yield QuarantinedRow(self._source, Rejected(*rejected), after, at)

    @property
    def paths(self) -> list[str]:
        return [side_file_path(segment.name) for segment in self._segments]

    def adding(self, rows: Sequence[QuarantinedRow]) -> CheckpointMove:
        size = sum(row.rejected.size for row in rows)
        total_size = size + sum(segment.size for segment in self._segments)
        if self.recorded_rows + len(rows) > MAX_REJECTED_ROWS or total_size > MAX_BYTES:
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
        """Return the move after which the quarantine holds these rows and no others."""
        return self._move([], _as_table(rows), sum(row.rejected.size for row in rows))

    def _move(self, segments: list[_Segment], table: pa.Table, size: int) -> CheckpointMove:
        side_files = {}
        if table.num_rows:
            segments.append(_Segment(f"{_PREFIX}{uuid.uuid4().hex}.parquet", table.num_rows, size))
            side_files[segments[-1].name] = _encode(table)
        end = json.dumps({"version": _VERSION, "segments": segments})
        return CheckpointMove(self._source + SUFFIX, self._checkpoint, end, side_files)

    def _load(self, segment: _Segment) -> pa.Table:
        try:
            return _decode(self._read(segment.name))
        except (pa.ArrowException, OSError) as error:
            remedy = "Restore it, or run `lakewright quarantine --drop`."
            raise CorruptTableError(f"The side file {segment.name} is damaged. {remedy}") from error


def erase(storage: Storage, dropped: Sequence[Quarantine], kept: Sequence[Quarantine]) -> None:
    """Take the rows of the `dropped` quarantines out of every side file that holds them.

    Earlier segments hold them too, as may those of commits that failed. A savepoint may need an earlier segment's other
    rows, so it is written again without these. The current segments go last: until then they say what to erase, so a
    run that was interrupted can be repeated.
    """
    current = [path for quarantine in dropped for path in quarantine.paths]
    raws = [_SCHEMA.empty_table()["raw"].combine_chunks()]
    for path in current:
        with suppress(pa.ArrowException, OSError):  # dropping is the remedy for a damaged one
            raws += _decode(storage.get(path))["raw"].chunks
    in_use = {*current, *(path for quarantine in kept for path in quarantine.paths)}
    earlier = [path for path in _segment_paths(storage) if path not in in_use]
    for path in (*earlier, *current):
        _erase_from(storage, path, pa.chunked_array(raws))


def erase_history(storage: Storage, kept: Sequence[Quarantine]) -> None:
    """Empty the segments of earlier commits, which hold replayed rows, but for those of the `kept` quarantines."""
    # A running ingest puts its segment just before its commit. The caller holds the lock, so none is between the two.
    in_use = {path for quarantine in kept for path in quarantine.paths}
    for entry in storage.list(layout.CHECKPOINTS):
        path = layout.join(layout.CHECKPOINTS, entry.name)
        if entry.name.startswith(_PREFIX) and path not in in_use:
            _erase_from(storage, path, None)


def _segment_paths(storage: Storage) -> Iterator[str]:
    for entry in storage.list(layout.CHECKPOINTS):
        path = layout.join(layout.CHECKPOINTS, entry.name)
        if entry.is_folder:  # the draft of a writer that was killed
            yield from (layout.join(path, draft.name) for draft in storage.list(path))
        elif entry.name.startswith(_PREFIX):
            yield path


def _erase_from(storage: Storage, path: str, raws: pa.ChunkedArray | None) -> None:
    """Erase the rows with these bytes, or with None all of them."""
    while stored := storage.get_versioned(path):
        try:
            rows = _decode(stored.content)
            rest = rows[:0] if raws is None else rows.filter(pc.invert(pc.is_in(rows["raw"], raws)))
            if rest.num_rows == rows.num_rows:
                return
        except (pa.ArrowException, OSError, KeyError):
            if _PREFIX not in path.rpartition("/")[2]:
                return  # the draft of another kind of file
            rest = _SCHEMA.empty_table()
        if storage.replace_if_match(path, _encode(rest), stored.version):
            return


def _encode(rows: pa.Table) -> bytes:
    pq.write_table(rows, content := pa.BufferOutputStream(), compression="zstd", write_statistics=False)
    return bytes(content.getvalue())


def _decode(content: bytes) -> pa.Table:
    # Arrow's threads would hold on to Python's bytes, and could free them while the interpreter exits.
    return pq.ParquetFile(pa.BufferReader(content), pre_buffer=False).read(use_threads=False)


def _as_table(rows: Sequence[QuarantinedRow]) -> pa.Table:
    records = []
    for row in rows:
        rejected = row.rejected
        reason = f"{rejected.reason} ({rejected.values})" if rejected.values else rejected.reason
        # A file's name need not be UTF-8.
        position, reason = (text.encode(errors="backslashreplace").decode() for text in (rejected.position, reason))
        records.append((position, rejected.raw, reason, rejected.context, row.after, row.set_aside_at))
    return pa.table(list(zip(*records, strict=True)), schema=_SCHEMA) if records else _SCHEMA.empty_table()
