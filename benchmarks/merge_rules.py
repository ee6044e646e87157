"""Times a `partial` upsert of `orders`, and an upsert beside a million tombstones.

uv run python -m benchmarks.merge_rules
"""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import steps
from benchmarks.measuring import in_new_process, measure, typical
from benchmarks.workload import change_files, load_files, run_from_command_line
from lakewright.table import Table


def partial_upsert(folder: Path, batch: Path) -> None:
    Table.open(folder / "partial").upsert(pq.read_table(batch, columns=["order_id", "seq", "status", "quantity"]))


def bury(folder: Path, count: int) -> None:
    """Add keys and delete them, ten commits each, so that both tables have the same live rows."""
    table = Table.open(folder / "buried")
    rows = pq.read_table(load_files(folder)[0]).slice(0, count)
    rows = rows.set_column(0, "order_id", pc.binary_join_element_wise(rows["order_id"], "x", ""))
    table.upsert(rows)
    for keys in rows.select(["order_id"]).to_batches(count // 10):
        table.delete(pa.table(keys))
    table.maintenance.compact()


def run(folder: Path) -> None:
    rows = sum(pq.read_metadata(file).num_rows for file in load_files(folder))
    batches = change_files(folder)
    copy = typical([steps.measure_bare_copy(folder) for _ in range(3)])
    in_new_process(steps.load, folder, folder / "table")
    shutil.copytree(folder / "table", folder / "buried")
    in_new_process(bury, folder, rows // 10)
    in_new_process(
        steps.load, folder, folder / "partial", {"merge": "partial", "strategies": {"quantity": "increment"}}
    )

    # In turns, so that a busy moment of the machine falls on both.
    turns = [[measure(steps.upsert, folder / name, batch) for name in ("table", "buried")] for batch in batches]
    plain, buried = (typical(list(each)) for each in zip(*turns, strict=True))
    partial = typical([measure(partial_upsert, folder, batch) for batch in batches])
    print("| Step | Seconds | Ratio | Target | Peak MB |\n" + "| --- " * 5 + "|")
    for name, took, peer, against, target in [
        ("Bare pyarrow copy", copy, None, "", None),
        ("`partial` upsert", partial, copy, "the copy", 1.5),
        ("Upsert", plain, None, "", None),
        (f"Upsert beside {rows // 10:,} tombstones", buried, plain, "the upsert", 1.2),
    ]:
        ratio = f"{took.seconds / peer.seconds:.2f} of {against}" if peer else ""
        goal = f"{target}{' MISSED' * (took.seconds > target * peer.seconds)}" if peer else ""
        print(f"| {name} | {took.seconds:.2f} | {ratio} | {goal} | {took.peak_mb:.0f} |")


if __name__ == "__main__":
    run_from_command_line(run, __doc__, batches=5)
