"""Times the upserts of the `orders` workload on a table with a metadata table, beside one without.

    uv run python -m benchmarks.metadata_table

The tables take each batch in turn, each in a new process. The tenth batch compacts the metadata table.
"""

from pathlib import Path

import pyarrow as pa

from benchmarks.expected import check_rows, expected_rows
from benchmarks.measuring import Measure, in_new_process, measure, timed
from benchmarks.steps import load, upsert
from benchmarks.workload import change_files, run_from_command_line
from lakewright.table import Table

TABLES = ("without", "with")
TARGET = 1.15
SMALL_UPSERTS = 100


def report(name: str, took: dict[str, list[Measure]], target: float | None = None) -> None:
    without, kept = (sum(each.seconds for each in took[table]) / len(took[table]) for table in TABLES)
    cpu_without, cpu_kept = (sum(each.cpu_seconds for each in took[table]) for table in TABLES)
    verdict = f"{target}{' MISSED' if kept / without > target else ''}" if target else ""
    cells = [name, f"{without:.3f}", f"{kept:.3f}", f"{kept / without:.2f}", f"{cpu_kept / cpu_without:.2f}", verdict]
    print("|", " | ".join(cells), "|", flush=True)


def small_upserts(folder: Path) -> dict[str, list[Measure]]:
    """Where the upkeep weighs most: one row, on a table of one file."""
    row, took = pa.table({"id": [1]}), dict[str, list[Measure]]()
    tables = {
        name: Table.create(folder / f"small-{name}", row.schema, key="id", metadata_table=name == "with")
        for name in TABLES
    }
    for _ in range(SMALL_UPSERTS):
        for name, table in tables.items():
            took.setdefault(name, []).append(timed(table.upsert, row))
    return took


def run(folder: Path) -> None:
    for name in TABLES:
        in_new_process(load, folder, folder / name, {"metadata_table": name == "with"})
    took = dict[str, list[Measure]]()
    for number, batch in enumerate(change_files(folder)):
        for name in TABLES[:: -1 if number % 2 else 1]:
            took.setdefault(name, []).append(measure(upsert, folder / name, batch))
    print(f"| Upsert, mean | Without, seconds | With | Ratio | By CPU | Target |\n|{' --- |' * 6}")
    report("A batch of the workload", took, TARGET)
    report("One row", in_new_process(small_upserts, folder))
    in_new_process(check_rows, folder / "with", in_new_process(expected_rows, folder / "workload"))
    print("\nThe table, read through its metadata table, equals the expected rows.")


if __name__ == "__main__":
    run_from_command_line(run, __doc__)
