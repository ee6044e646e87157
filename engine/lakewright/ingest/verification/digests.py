"""One side of a comparison becomes a scratch file with each row's key and hash, which DuckDB can group."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakewright.errors import StorageError
from lakewright.execution.batches import Mask
from lakewright.execution.hashing import hash_text
from lakewright.schema.meta import COMMIT_TIME
from lakewright.schema.names import fold
from lakewright.sources.database.columns import compact_json

if TYPE_CHECKING:
    import polars as pl

_FILTER_SIZE = 2**24


class Compared(NamedTuple):
    columns: pa.Schema
    key: Sequence[str]
    documents: Collection[str]  # the folded names of columns whose JSON may differ in its spaces


class Total(NamedTuple):
    """Two sides that agree in both of these hold the same rows."""

    rows: int = 0
    sum_of_hashes: int = 0


class KeyFilter:
    """It lets through the keys that it was given and a few others, in the same memory however many they are."""

    def __init__(self, keys: Iterable[pa.Array]) -> None:
        self._has = np.zeros(_FILTER_SIZE, np.bool_)
        for some in keys:
            self._has[hash_text(some) % _FILTER_SIZE] = True

    def passes(self, keys: pa.Array) -> Mask:
        return np.asarray(self._has[hash_text(keys) % _FILTER_SIZE])


class Digests:
    meta_columns: ClassVar[Sequence[str]] = ()  # those that the table's side must bring beside the compared ones
    _schema: ClassVar = pa.schema({"key": pa.string(), "hash": pa.uint64()})

    def __init__(self, compared: Compared, path: Path) -> None:
        self.compared, self.path, self.total = compared, path, Total()

    def write(self, batches: Iterable[pa.RecordBatch]) -> None:
        options = {"use_dictionary": False, "write_statistics": False}
        with scratch_failures(), pq.ParquetWriter(self.path, self._schema, **options) as writer:
            for batch in batches:
                digests = self._digest(batch, key_texts(batch, self.compared.key))
                writer.write(pa.table(digests, schema=self._schema))
                hashes = self.total.sum_of_hashes + int(digests["hash"].to_numpy().sum())
                self.total = Total(self.total.rows + batch.num_rows, hashes % 2**64)

    def _digest(self, batch: pa.RecordBatch, keys: pa.Array) -> dict[str, pa.Array]:
        return {"key": keys, "hash": _row_hashes(self._frame(batch))}

    def _frame(self, batch: pa.RecordBatch) -> "pl.DataFrame":
        import polars as pl  # Slow to import, and Arrow has no hash.

        columns = {name: batch[name] for name in sorted(self.compared.columns.names)}
        texts = [name for name in columns if fold(name) in self.compared.documents and batch[name].type == pa.string()]
        return pl.DataFrame(pa.table(columns | {name: compact_json(columns[name]) for name in texts}))


class DetailedDigests(Digests):
    """These are of some keys only. Each has its row's number, a hash of each column, and its commit if it has one."""

    meta_columns = (COMMIT_TIME,)
    _schema = pa.schema(
        [*Digests._schema, ("row", pa.int64()), ("columns", pa.list_(pa.uint64())), ("commit", pa.string())]
    )

    def __init__(self, compared: Compared, path: Path, wanted: KeyFilter, keeps_rows: bool) -> None:
        super().__init__(compared, path)
        self._wanted, self._rows_path = wanted, path.with_suffix(".arrows") if keeps_rows else None
        self._rows: pa.RecordBatchStreamWriter | None = None
        self.count = 0

    def write(self, batches: Iterable[pa.RecordBatch]) -> None:
        with scratch_failures(), ExitStack() as stack:
            if self._rows_path:
                options = pa.ipc.IpcWriteOptions(compression="lz4")
                self._rows = pa.ipc.new_stream(str(self._rows_path), self.compared.columns, options=options)
                stack.enter_context(self._rows)
            super().write(batches)

    def rows(self, chosen: Mask) -> Iterator[pa.RecordBatch]:
        """Yield the chosen ones of the rows that were kept."""
        with scratch_failures(), pa.OSFile(str(self._rows_path)) as file:
            done = 0
            for batch in pa.ipc.open_stream(file):
                yield batch.filter(chosen[done : done + batch.num_rows])
                done += batch.num_rows

    def _digest(self, batch: pa.RecordBatch, keys: pa.Array) -> dict[str, pa.Array]:
        batch, columns = batch.filter(passes := self._wanted.passes(keys)), self.compared.columns
        frame, count = self._frame(batch), batch.num_rows
        if self._rows:
            self._rows.write(pa.record_batch(batch.select(columns.names).columns, schema=columns))
        by_column = np.column_stack([_row_hashes(frame.select(name)).to_numpy() for name in columns.names])
        self.count += count
        return {
            "key": keys.filter(passes),
            "hash": _row_hashes(frame),
            "row": pa.array(np.arange(self.count - count, self.count)),
            "columns": pa.FixedSizeListArray.from_arrays(by_column.ravel(), len(columns)),
            "commit": batch[COMMIT_TIME] if COMMIT_TIME in batch.schema.names else pa.nulls(count, pa.string()),
        }


def key_texts(batch: pa.RecordBatch, columns: Sequence[str]) -> pa.Array:
    texts = [batch[name].cast(pa.string()).fill_null("") for name in columns]
    if len(columns) == 1:
        return texts[0]
    parts = (part for name, text in zip(columns, texts, strict=True) for part in (f",{name}:", text))
    return pc.utf8_slice_codeunits(pc.binary_join_element_wise(*parts, ""), 1)


def _row_hashes(frame: "pl.DataFrame") -> pa.Array:
    return frame.hash_rows().hash().to_arrow()


@contextmanager
def scratch_failures() -> Iterator[None]:
    """DuckDB's own message may quote a key."""
    try:
        yield
    except (OSError, duckdb.Error) as error:
        raise StorageError(f"The comparison failed ({type(error).__name__}). Is the temporary folder full?") from None
