"""The steps that the benchmarks share. `folder` holds the workload, and by default the table."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measuring import CORES, Measure, measure, timed, timed_cold
from benchmarks.workload import load_files
from lakewright.table import Table

CONTRACT = {
    "type": "merge_on_read",
    "key": "order_id",
    "ordering": "seq",
    "partition_by": "region",
    "delete_marker": "deleted",
}


def _copy(files: Sequence[Path], to: Path) -> None:
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(lambda file: pq.write_table(pq.read_table(file, use_threads=False), to / file.name), files))


def measure_bare_copy(folder: Path) -> Measure:
    with tempfile.TemporaryDirectory(dir=folder) as to:
        return measure(_copy, load_files(folder), Path(to))


def bare_read(folder: Path) -> None:
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(lambda file: pq.read_table(file, use_threads=False).num_rows, load_files(folder)))


def load_stream(folder: Path) -> pa.RecordBatchReader:
    files = load_files(folder)
    batches = (batch for file in files for batch in pq.ParquetFile(file).iter_batches())
    return pa.RecordBatchReader.from_batches(pq.read_schema(files[0]), batches)


def load(folder: Path, table: Path | str, settings: dict[str, object] | None = None) -> None:
    rows = load_stream(folder)
    Table.create(table, rows.schema, **CONTRACT | (settings or {})).bulk_insert(rows)


def upsert(table: Path | str, batch: Path) -> None:
    Table.open(table).upsert(pq.read_table(batch))


def warm_upserts(table: Path | str, batches: Sequence[Path]) -> list[Measure]:
    """One handle takes them all. Each is in memory before its time starts."""
    handle = Table.open(table)
    return [timed(handle.upsert, pq.read_table(batch)) for batch in batches]


def first_upsert(table: Path | str, batch: Path) -> Measure:
    """For a new process. `pq.read_table` would import modules before the time starts, so it is not used."""
    rows = pq.ParquetFile(batch).read()
    return timed_cold(lambda: Table.open(table).upsert(rows))


def read(table: Path | str) -> None:
    for _ in Table.open(table).scan().to_reader():
        pass


def compact(table: Path | str) -> None:
    Table.open(table).maintenance.compact()


def clone(table: Path, to: Path) -> Path:
    """Large files never change once written, so the two tables share them."""

    def copy(source: str, target: str) -> None:
        (os.link if Path(source).stat().st_size > 1_000_000 else shutil.copy2)(source, target)

    return shutil.copytree(table, to, copy_function=copy)


def size_mb(table: Path) -> float:
    return sum(file.stat().st_size for file in table.rglob("*") if file.is_file()) / 1e6
