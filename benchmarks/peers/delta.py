"""delta-rs. It has one type of table, whose MERGE rewrites files, and so it has nothing to compact."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake

from benchmarks.datasets import Dataset
from benchmarks.measuring import Measure, in_new_process, measure, timed, warm
from benchmarks.peers.figures import DELTA, Figures
from benchmarks.peers.work import Work
from benchmarks.steps import clone, load_stream, size_mb


def _load(work: Work, table: Path) -> None:
    write_deltalake(table, load_stream(work.folder), partition_by=work.dataset.partition_by)


def _merge(table: DeltaTable, rows: pa.Table, dataset: Dataset) -> None:
    """MERGE takes one row a key. It keeps no trace of a delete, so a late update brings the key back."""
    newest = rows.group_by(dataset.key).aggregate([("seq", "max")])
    rows = rows.filter(pc.is_in(rows["seq"], newest["seq_max"]))  # no two changes share a `seq`
    same_key = f"old.{dataset.key} = new.{dataset.key}"
    if column := dataset.partition_by:
        values = ", ".join(
            repr(each if isinstance(each, int) else str(each)) for each in rows[column].unique().tolist()
        )
        same_key += f" AND old.{column} = new.{column} AND old.{column} IN ({values})"
    merge = table.merge(rows, same_key, source_alias="new", target_alias="old", streamed_exec=False)
    if marker := dataset.delete_marker:
        merge = merge.when_matched_delete(f"new.{marker} AND new.seq > old.seq")
    merge = merge.when_matched_update_all("new.seq > old.seq")
    merge.when_not_matched_insert_all(f"NOT new.{marker}" if marker else None).execute()


def _merges(table: Path, batches: list[Path], dataset: Dataset) -> list[Measure]:
    handle = DeltaTable(table)
    return [timed(_merge, handle, pq.read_table(batch), dataset) for batch in batches]


def _read(table: Path) -> None:
    for _ in DeltaTable(table).scan():
        pass


def _compare(work: Work, table: Path) -> dict[str, int]:
    columns = ", ".join(pq.read_schema(work.batches[0]).names)
    rows = pa.RecordBatchReader.from_stream(DeltaTable(table).scan())
    return work.compare(len(work.batches), f"SELECT {columns} FROM scan", scan=rows)


def run(work: Work, tables: Path, figures: Figures) -> None:
    table = tables / "table"
    figures.add_runs(DELTA, "load", [measure(_load, work, table)])
    figures.add_size(DELTA, "loaded", size_mb(table))
    one_row = clone(table, tables / "one-row")
    merges = in_new_process(_merges, table, work.batches, work.dataset)
    for step in ("upsert", "copy_on_write"):
        figures.add_runs(DELTA, step, merges)
    figures.add_size(DELTA, "unmerged", size_mb(table))
    figures.add_runs(DELTA, "read", in_new_process(warm, 5 if work.full else 2, _read, table))
    figures.add_rows(DELTA, "copy-on-write", in_new_process(_compare, work, table))
    figures.add_runs(DELTA, "one_row", in_new_process(_merges, one_row, work.single_rows, work.dataset))
