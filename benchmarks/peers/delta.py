"""delta-rs. It has one type of table, whose MERGE rewrites files, and so it has nothing to compact."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake

from benchmarks.measuring import Measure, in_new_process, measure, timed, warm
from benchmarks.peers.figures import DELTA, Figures
from benchmarks.peers.work import Work
from benchmarks.steps import clone, load_stream, size_mb


def _load(folder: Path, table: Path) -> None:
    write_deltalake(table, load_stream(folder), partition_by="region")


def _merge(table: DeltaTable, rows: pa.Table) -> None:
    """MERGE takes one row a key. It keeps no trace of a delete, so a late update brings the key back."""
    newest = rows.group_by("order_id").aggregate([("seq", "max")])
    rows = rows.filter(pc.is_in(rows["seq"], newest["seq_max"]))  # no two changes share a `seq`
    regions = ", ".join(f"'{region}'" for region in rows["region"].unique().to_pylist())
    same_key = f"old.order_id = new.order_id AND old.region = new.region AND old.region IN ({regions})"
    (
        table.merge(rows, same_key, source_alias="new", target_alias="old", streamed_exec=False)
        .when_matched_delete("new.deleted AND new.seq > old.seq")
        .when_matched_update_all("new.seq > old.seq")
        .when_not_matched_insert_all("NOT new.deleted")
        .execute()
    )


def _merges(table: Path, batches: list[Path]) -> list[Measure]:
    handle = DeltaTable(table)
    return [timed(_merge, handle, pq.read_table(batch)) for batch in batches]


def _read(table: Path) -> None:
    for _ in DeltaTable(table).scan():
        pass


def _compare(work: Work, table: Path) -> dict[str, int]:
    columns = ", ".join(pq.read_schema(work.batches[0]).names)
    rows = pa.RecordBatchReader.from_stream(DeltaTable(table).scan())
    return work.compare(len(work.batches), f"SELECT {columns} FROM scan", scan=rows)


def run(work: Work, tables: Path, figures: Figures) -> None:
    table = tables / "table"
    figures.add_runs(DELTA, "load", [measure(_load, work.folder, table)])
    figures.add_size(DELTA, "loaded", size_mb(table))
    one_row = clone(table, tables / "one-row")
    merges = in_new_process(_merges, table, work.batches)
    for step in ("upsert", "copy_on_write"):
        figures.add_runs(DELTA, step, merges)
    figures.add_size(DELTA, "unmerged", size_mb(table))
    figures.add_runs(DELTA, "read", in_new_process(warm, 5 if work.full else 2, _read, table))
    figures.add_rows(DELTA, "copy-on-write", in_new_process(_compare, work, table))
    figures.add_runs(DELTA, "one_row", in_new_process(_merges, one_row, work.single_rows))
