"""The order in which a scan reads slices, so that no core idles.

A small slice costs mostly Python, in which threads only wait for each other, and a large one mostly Arrow. So small
ones are read in runs, each beside large slices.
"""

from collections.abc import Generator, Sequence

import pyarrow as pa

from lakewright.execution.threads import Executor
from lakewright.read.fetching import interleaved, opening
from lakewright.read.slices import SliceReader
from lakewright.snapshot.files import FileSlice, largest_first
from lakewright.storage.prefetch import ByteRange

_SMALL_BYTES = 2**18
# Reading this many small files takes about as long as one step through a large one.
_FILES_A_STEP, _STEPS_A_RUN = 12, 8


def side_by_side(
    executor: Executor, reader: SliceReader, slices: Sequence[FileSlice]
) -> Generator[pa.Table, None, None]:
    def read(run: Sequence[FileSlice]) -> Generator[pa.Table, None, None]:
        if len(run) == 1:
            yield from reader.rows(run[0])
            return
        for step in _by_files(run, _FILES_A_STEP):
            if tables := [rows for each in step for rows in reader.rows(each)]:
                yield pa.concat_tables(tables, promote_options="default")

    ordered = sorted(slices, key=largest_first)
    lanes = [[each] for each in ordered if each.size > _SMALL_BYTES]
    small = [each for each in ordered if each.size <= _SMALL_BYTES]
    runs = _by_files(small, _FILES_A_STEP * _STEPS_A_RUN) if lanes else [[each] for each in small]
    places = [number / len(some) for some in (runs, lanes) for number in range(len(some))]
    mixed = [run for _, run in sorted(zip(places, [*runs, *lanes], strict=True), key=lambda pair: pair[0])]
    return interleaved(executor, reader.storage, mixed, read, _openings)


def _openings(run: Sequence[FileSlice]) -> list[ByteRange]:
    return [span for each in run for span in opening(each)]


def _by_files(slices: Sequence[FileSlice], count: int) -> list[list[FileSlice]]:
    runs: list[list[FileSlice]] = []
    files = count
    for each in slices:
        if files >= count:
            runs.append([])
            files = 0
        runs[-1].append(each)
        files += len(each.files)
    return runs
