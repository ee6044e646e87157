"""This module reads what a user gives to a write: any Arrow stream, or a pyarrow dataset, whose files can be split."""

import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from lakewright.errors import DataError
from lakewright.execution.batch_size import joined, parquet_rows_to_read
from lakewright.execution.splits import OutOfReachError, pack
from lakewright.schema.decoding import decoded
from lakewright.write.staged_input import StagedInput

# A larger Parquet file is split by its row groups.
_LARGEST_SPLIT_BYTES = 256 * 2**20


class ArrowStream(Protocol):
    """This is a pyarrow table or reader, a pandas or Polars frame, a DuckDB relation or a scan."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


class ArrowInput:
    """An input knows its schema before any row is read, so that even an empty one has its columns checked."""

    def __init__(self, data: ArrowStream) -> None:
        datasets = sys.modules.get("pyarrow.dataset")  # whoever has a dataset has imported this
        self._fragments: list[Any] = []
        if datasets and isinstance(data, datasets.Dataset):
            dataset: Any = data
            self._fragments = _file_fragments(dataset) if isinstance(dataset, datasets.FileSystemDataset) else []
            schema = dataset.schema
            data = _scan(schema, self._fragments, schema=schema) if self._fragments else _scan(schema, [dataset])
        self._tables = _read(data)
        self.schema: pa.Schema = next(self._tables).schema

    def stage_into(self, staged: StagedInput) -> None:
        # Asking for the files' sizes costs requests, which only a cluster is worth.
        if staged.remote and (files := _file_parts(self._fragments)):
            parts = (part for file in files for part in _split_by_row_groups(file))
            groups = pack(parts, lambda part: part.nbytes, staged.split_bytes(sum(file.nbytes for file in files)))
            list(staged.stage([_DatasetSplit(self.schema, group) for group in groups]))
        else:
            staged.append(self._tables)


class _FilePart(NamedTuple):
    fragment: Any
    nbytes: int
    stamp: tuple[int, int]  # its file's size and time


@dataclass(frozen=True)
class _DatasetSplit:
    schema: pa.Schema
    parts: Sequence[_FilePart]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def check_reach(self) -> None:
        found = _file_parts([part.fragment for part in self.parts])
        if [file.stamp for file in found] != [part.stamp for part in self.parts]:
            raise OutOfReachError("a worker does not find the same files, or lacks the credentials for them")

    def read(self) -> Generator[pa.Table, None, None]:
        yield from _read(_scan(self.schema, [part.fragment for part in self.parts], schema=self.schema))


def _read(data: ArrowStream) -> Iterator[pa.Table]:
    """The first table has no rows, and gives the schema."""
    if not hasattr(data, "__arrow_c_stream__"):
        raise DataError(
            f"Cannot read rows from a {type(data).__name__}. Give a pyarrow table or reader, "
            "a pandas or Polars frame, or a DuckDB relation."
        )
    # A pyarrow reader is used as it is, so that an error of its own keeps its class. Others' errors cannot.
    is_reader = isinstance(data, pa.RecordBatchReader)
    try:
        reader: pa.RecordBatchReader = data if is_reader else pa.RecordBatchReader.from_stream(data)
        yield pa.Table.from_batches([], reader.schema)
        for batch in reader:
            yield from (pa.Table.from_batches([part]) for part in decoded(batch))
    except Exception as error:
        if is_reader and not isinstance(error, pa.ArrowException):
            raise
        raise DataError(
            f"The input could not be read as Arrow: {type(error).__name__}. Nothing was written.", values=error
        ) from None


def _file_fragments(dataset: Any) -> list[Any]:
    """Return the dataset's files in order, or nothing if reading them one by one would give other rows."""
    try:
        fragments = list(dataset.get_fragments())
    except ValueError:  # it has a filter, which its files know nothing of
        return []
    return fragments if all(fragment.filesystem for fragment in fragments) else []


def _scan(schema: pa.Schema, scannables: Sequence[Any], /, **options: object) -> pa.RecordBatchReader:
    """Read datasets or their fragments, one after another."""

    def batches() -> Iterator[pa.RecordBatch]:
        try:
            for scannable in scannables:
                if _is_plain_parquet(scannable):
                    yield from joined(_parquet_batches(scannable, schema))
                else:
                    # By default Arrow reads ahead by whole files, for a consumer as fast as itself.
                    yield from scannable.to_batches(batch_readahead=2, fragment_readahead=1, **options)
        except OSError as error:
            raise DataError(f"The input could not be read: {error}. Nothing was written.") from error

    return pa.RecordBatchReader.from_batches(schema, batches())


def _is_plain_parquet(scannable: Any) -> bool:
    from pyarrow import dataset  # whoever has a dataset has imported this

    if not isinstance(scannable, dataset.ParquetFileFragment):
        return False
    options = scannable.format.default_fragment_scan_options
    return not (options.parquet_decryption_config or options.decryption_properties)


def _parquet_batches(fragment: Any, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Give the rows that Arrow's scanner would, which decodes a whole row group however small its batches are."""
    from pyarrow import dataset

    folders, groups = dataset.get_partition_keys(fragment.partition_expression), fragment.row_groups

    def column(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
        if field.name in folders or field.name not in batch.schema.names:
            return pa.repeat(pa.scalar(folders.get(field.name), field.type), len(batch))
        values = batch[field.name]
        return values if values.type == field.type else values.cast(field.type)

    with fragment.open() as stream:
        file = pq.ParquetFile(
            stream,
            metadata=fragment.metadata,
            buffer_size=2**20,
            pre_buffer=all(group.total_byte_size <= _LARGEST_SPLIT_BYTES for group in groups),
            coerce_int96_timestamp_unit=fragment.format.read_options.coerce_int96_timestamp_unit,
        )
        size, names = parquet_rows_to_read(file), [name for name in file.schema_arrow.names if name in schema.names]
        for group in groups:
            for batch in file.iter_batches(size, [group.id], names, use_threads=False):
                is_fit = batch.schema == schema and not folders
                yield batch if is_fit else pa.record_batch([column(batch, field) for field in schema], schema=schema)


def _file_parts(fragments: Sequence[Any]) -> list[_FilePart]:
    """Return nothing if the files cannot be found. Reading them then says what is wrong."""
    try:
        found = fragments[0].filesystem.get_file_info([fragment.path for fragment in fragments]) if fragments else []
    except OSError:
        return []
    return [
        _FilePart(fragment, info.size or 0, (info.size or 0, info.mtime_ns or 0))
        for fragment, info in zip(fragments, found, strict=True)
    ]


def _split_by_row_groups(file: _FilePart) -> Iterator[_FilePart]:
    try:
        row_groups = getattr(file.fragment, "row_groups", ()) if file.nbytes > _LARGEST_SPLIT_BYTES else ()
    except (OSError, pa.ArrowException):
        row_groups = ()  # reading it will say what is wrong
    if not row_groups:
        yield file
    for some in pack(row_groups, lambda group: group.total_byte_size, _LARGEST_SPLIT_BYTES):
        fragment = file.fragment.subset(row_group_ids=[group.id for group in some])
        yield _FilePart(fragment, file.nbytes * len(some) // len(row_groups), file.stamp)
