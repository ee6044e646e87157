"""Orders the slices of a scan so that no core idles.

A small slice costs mostly Python, in which threads only wait for each other, and a large one mostly Arrow. So small
ones are read in runs, each beside large slices.
"""

from collections.abc import Generator, Sequence
from operator import itemgetter

import pyarrow as pa

from lakewright.execution.threads import Executor
from lakewright.read.fetching import first_ranges, interleaved
from lakewright.read.slices import SliceReader
from lakewright.snapshot.files import FileSlice, largest_first
from lakewright.storage.prefetch import ByteRange

_SMALL_BYTES = 2**18
# Reading this many small files takes about as long as one step through a large one.
_FILES_PER_STEP, _STEPS_PER_RUN = 12, 8

# One task reads the slices of a run, one after another.
_Run = Sequence[FileSlice]


def read_slices(
    executor: Executor, reader: SliceReader, slices: Sequence[FileSlice]
) -> Generator[pa.Table, None, None]:
    """Read the slices' rows on the executor's threads."""

    def read(run: _Run) -> Generator[pa.Table, None, None]:
        if len(run) == 1:
            yield from reader.rows(run[0])
            return
        for step in _split_by_file_count(run, _FILES_PER_STEP):
            if tables := [rows for file_slice in step for rows in reader.rows(file_slice)]:
                yield pa.concat_tables(tables, promote_options="default")

    return interleaved(executor, reader.storage, _plan_runs(slices), read, _first_ranges_of_run)


def _plan_runs(slices: Sequence[FileSlice]) -> list[_Run]:
    """Give each large slice a run of its own, and spread the runs of small slices evenly among those."""
    ordered = sorted(slices, key=largest_first)
    large_runs = [[each] for each in ordered if each.size > _SMALL_BYTES]
    small = [each for each in ordered if each.size <= _SMALL_BYTES]
    if not large_runs:
        return [[each] for each in small]
    small_runs = _split_by_file_count(small, _FILES_PER_STEP * _STEPS_PER_RUN)
    placed = [(number / len(runs), run) for runs in (small_runs, large_runs) for number, run in enumerate(runs)]
    return [run for _, run in sorted(placed, key=itemgetter(0))]


def _first_ranges_of_run(run: _Run) -> list[ByteRange]:
    return [byte_range for file_slice in run for byte_range in first_ranges(file_slice)]


def _split_by_file_count(slices: Sequence[FileSlice], count: int) -> list[list[FileSlice]]:
    parts: list[list[FileSlice]] = []
    files = count
    for file_slice in slices:
        if files >= count:
            parts.append([])
            files = 0
        parts[-1].append(file_slice)
        files += len(file_slice.files)
    return parts
