"""One pass over a table's keys and partition columns, in bounded memory, finds out what its rows imply."""

from collections.abc import Generator, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.adoption import hudi
from lakewright.adoption.encodings import Encoding, key_encodings, path_encodings
from lakewright.adoption.indexes import BucketInference
from lakewright.config.table import TableContract, TablePolicy
from lakewright.execution.batches import resized
from lakewright.execution.hashing import hash_text
from lakewright.execution.shards import gather, shards_for, spread
from lakewright.execution.spill import SpillStore, load_all
from lakewright.execution.threads import Executor
from lakewright.read.slices import SliceReader
from lakewright.schema.meta import PARTITION_PATH, RECORD_KEY
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot

_BUDGET = int(TablePolicy().memory_budget)


def scan_rows(
    snapshot: Snapshot,
    contract: TableContract,
    options: hudi.Options,
    known: Encoding,
    buckets: BucketInference | None,
    rows_may_stray: bool,
) -> tuple[Encoding, list[str], str | None, int]:
    """Read every key once, and show the rows to `buckets` too.

    Return how keys and paths are encoded, why we cannot write more rows, a key that is in several partitions, and
    how many partitions have rows. With `rows_may_stray`, a row whose partition value changed may have been left in
    its first folder.
    """
    keys = key_encodings(contract, snapshot.schema, options, known)
    folders = path_encodings(contract, snapshot.schema, options, known)
    rows_may_stray = rows_may_stray and len(folders.candidates) == 1 and not folders.candidates[0]["time_folders"]
    reader = SliceReader.of(snapshot, [RECORD_KEY, *contract.key, *contract.partition_columns], _BUDGET)
    # A misplaced row passes for a stray only if some other row is in its place.
    strays_are_allowed, partitions = False, set[str]()

    def rows_of(file_slice: FileSlice) -> Generator[tuple[FileSlice, pa.Table], None, None]:
        yield from ((file_slice, rows) for rows in reader.rows(file_slice))

    def key_locations() -> Iterator[pa.Table]:
        nonlocal strays_are_allowed
        for file_slice, rows in Executor().interleave(map(rows_of, snapshot.file_slices)):
            paths = pa.repeat(file_slice.partition, rows.num_rows)
            partitions.add(file_slice.partition)
            keys.observe(rows, rows[RECORD_KEY])
            folders.observe(rows, paths)
            strays_are_allowed = strays_are_allowed or (rows_may_stray and folders.fits_any(rows, paths))
            if buckets:
                buckets.observe(rows, file_slice, contract.under(**keys.candidates[0]))
            yield pa.table({RECORD_KEY: rows[RECORD_KEY], PARTITION_PATH: paths})

    # A row's compressed size is about that of its key and path in memory.
    repeated_key, duplicate = _find_repeats(key_locations(), sum(each.size for each in snapshot.file_slices))
    blockers = [each for each in (keys.mismatch, "" if strays_are_allowed else folders.mismatch) if each]
    if duplicate:
        place = f" in {duplicate[PARTITION_PATH]}" if duplicate[PARTITION_PATH] else ""
        blockers.append(
            f"it holds the key {duplicate[RECORD_KEY]!r:.80} more than once{place}, and a write would change only one"
        )
    return keys.candidates[0] | folders.candidates[0], blockers, None if duplicate else repeated_key, len(partitions)


def _find_repeats(locations: Iterator[pa.Table], total_bytes: int) -> tuple[str | None, dict[str, str] | None]:
    """Find a key that repeats anywhere, and a key and path that repeat together, by grouping a shard at a time."""
    shard_count = shards_for(total_bytes + 1, _BUDGET // 8)
    repeated_key, duplicate = None, None
    with SpillStore(_BUDGET // 2) as spill:
        batches = resized(locations, _BUDGET // 8)
        shards = gather(spread(rows, hash_text(rows[RECORD_KEY]), shard_count, spill) for rows in batches)
        for rows in map(load_all, shards.values()):
            if repeat := _first_repeat(rows, RECORD_KEY):
                repeated_key = repeat[RECORD_KEY]
                duplicate = duplicate or _first_repeat(rows, RECORD_KEY, PARTITION_PATH)
    return repeated_key, duplicate


def _first_repeat(rows: pa.Table, *columns: str) -> dict[str, str] | None:
    counts = rows.group_by(columns, use_threads=False).aggregate([([], "count_all")])
    found = counts.filter(pc.greater(counts["count_all"], 1))
    return found.slice(0, 1).to_pylist()[0] if found.num_rows else None
