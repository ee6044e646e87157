"""A pyarrow dataset as a write's input: its files in their order, read here or by a cluster's workers."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from lakewright.errors import DataError
from lakewright.execution.spool import Spool
from lakewright.execution.threads import Executor
from lakewright.write.conform import ArrowStream, read_input
from lakewright.write.dispatch import Dispatcher
from lakewright.write.splits import OutOfReachError, SplitInput, Stager, in_shares
from lakewright.write.stage import Chunk

# A larger Parquet file is shared out by its row groups.
_LARGEST_SHARE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class _Part:
    fragment: Any
    nbytes: int
    stamp: tuple[int, int]  # its file's size and time


def with_files_known(data: ArrowStream, is_for_cluster: bool) -> ArrowStream | pa.RecordBatchReader:
    """Anything but a dataset is left as it is."""
    datasets = sys.modules.get("pyarrow.dataset")  # whoever has one has imported it
    if not (datasets and isinstance(data, datasets.Dataset)):
        return data
    dataset: Any = data
    try:
        fragments = list(dataset.get_fragments()) if isinstance(dataset, datasets.FileSystemDataset) else []
    except ValueError:  # it has a filter, which its files know nothing of
        fragments = []
    if not fragments or not all(fragment.filesystem for fragment in fragments):
        return _reader(dataset.schema, [dataset], whole=True)
    whole = _reader(dataset.schema, fragments)
    if not is_for_cluster:
        return whole
    try:
        stamps = _stamps(fragments)
    except OSError:
        return whole  # reading it will say what is wrong
    files = [_Part(fragment, stamp[0], stamp) for fragment, stamp in zip(fragments, stamps, strict=True)]
    return SplitInput(whole, sum(file.nbytes for file in files), partial(_shares, dataset.schema, files))


def _reader(schema: pa.Schema, sources: Sequence[Any], whole: bool = False) -> pa.RecordBatchReader:
    def batches() -> Iterator[pa.RecordBatch]:
        # By default Arrow reads ahead by whole files, for a consumer as fast as itself.
        options = {"batch_readahead": 2, "fragment_readahead": 1} | ({} if whole else {"schema": schema})
        for source in sources:
            try:
                yield from source.to_batches(**options)
            except OSError as error:
                raise DataError(f"The input could not be read: {error}. Nothing was written.") from error

    return pa.RecordBatchReader.from_batches(schema, batches())


def _stamps(fragments: Sequence[Any]) -> list[tuple[int, int]]:
    found = fragments[0].filesystem.get_file_info([fragment.path for fragment in fragments])
    return [(info.size or 0, info.mtime_ns or 0) for info in found]


def _cut(file: _Part) -> Iterator[_Part]:
    try:
        groups = getattr(file.fragment, "row_groups", ()) if file.nbytes > _LARGEST_SHARE_BYTES else ()
    except (OSError, pa.ArrowException):
        groups = ()  # reading it will say what is wrong
    if not groups:
        yield file
    for share in in_shares(groups, lambda group: group.total_byte_size, _LARGEST_SHARE_BYTES):
        fragment = file.fragment.subset(row_group_ids=[group.id for group in share])
        yield _Part(fragment, file.nbytes * len(share) // len(groups), file.stamp)


def _shares(schema: pa.Schema, files: Sequence[_Part], stager: Stager, dispatcher: Dispatcher) -> Iterator[list[Chunk]]:
    shares = in_shares((part for file in files for part in _cut(file)), lambda part: part.nbytes, dispatcher.min_size)
    jobs = [partial(_stage, schema, share, stager, dispatcher.scratch) for share in shares]
    done = rows = 0
    try:
        for chunks in dispatcher.stream(jobs):
            done, rows = done + 1, rows + (chunks[-1].arrivals.stop if chunks else 0)
            yield chunks
    except DataError:
        # Only now is it known how many rows came before, which the message counts from.
        list(dispatcher.stream([partial(jobs[done], rows)]))
        raise


def _stage(
    schema: pa.Schema, parts: Sequence[_Part], stager: Stager, spool: Spool, rows_before: int = 0
) -> list[Chunk]:
    fragments = [part.fragment for part in parts]
    try:
        is_in_reach = _stamps(fragments) == [part.stamp for part in parts]
    except OSError:
        is_in_reach = False
    if not is_in_reach:
        raise OutOfReachError("a worker does not find the same files, or lacks the credentials for them")
    return stager.stage(read_input(_reader(schema, fragments)), spool, Executor(1), rows_before)
