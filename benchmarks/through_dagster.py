"""Takes the `orders` workload through load, ingest, window and clean as Dagster runs, and checks the table.

uv run python -m benchmarks.through_dagster
"""

from pathlib import Path

from benchmarks.expected import check_rows, expected_rows
from benchmarks.workload import run_from_command_line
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


def run(folder: Path) -> None:
    (folder / "lakewright.yaml").write_text(PROJECT)
    run_all_jobs(folder / "lakewright.yaml", lambda run: print(f"{run.title}: {run.seconds:.1f} s, {run.totals}"))
    expected = expected_rows(folder / "workload")
    check_rows(folder / "lake/orders", expected)
    print(f"The table equals the {expected[0]:,} expected rows.")


if __name__ == "__main__":
    run_from_command_line(run, __doc__)
