"""Takes the `orders` workload through load, ingest, window and clean as Dagster runs, and checks the table.

uv run python benchmarks/through_dagster.py [--rows 10000000] [--batches 10] [--scratch FOLDER]
"""

import argparse
import tempfile
from pathlib import Path

import orders
from expected import check_rows, expected_rows

from dagster_lakewright.local.runs import run_all_jobs

PROJECT = """
root: lake
tables:
  orders:
    type: merge_on_read
    key: order_id
    ordering: seq
    partition_by: region
    delete_marker: deleted
    initial_load: {files: workload/initial/*.parquet}
    sources:
      changes: {files: workload/changes/*.parquet, max_batch_files: 1}
windows:
  nightly: {cron: "0 0 * * *", services: [compact]}
cleaning: {retain_commits: 1}
"""


def run(folder: Path, rows: int, batches: int) -> None:
    orders.write(folder / "workload", rows, batches, rows // 100, 7)
    (folder / "lakewright.yaml").write_text(PROJECT)
    run_all_jobs(folder / "lakewright.yaml", lambda run: print(f"{run.title}: {run.seconds:.1f} s, {run.totals}"))
    expected = expected_rows(folder / "workload")
    check_rows(folder / "lake/orders", expected)
    print(f"The table equals the {expected[0]:,} expected rows.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--batches", type=int, default=10)
    parser.add_argument("--scratch", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
        run(Path(scratch), given.rows, given.batches)
