"""One one-core Dask worker against two on the `orders` workload, and what a task costs the coordinator.

    uv run python -m benchmarks.cluster [--rows 10000000]

The tables lie on a local disk. The scheduler and this process run on whichever core is free.
"""

import os
import re
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from benchmarks import steps
from benchmarks.expected import Fingerprint, check_rows, expected_rows_of_large
from benchmarks.measuring import figure, in_new_process, print_header, print_row, progress, verdict
from benchmarks.workload import change_files, command_line, load_files, scratch_with_orders
from lakewright.execution import dask
from lakewright.table import Table
from tests.cluster.servers import LoopbackCluster

TARGET = 1.7
LOADS = 3  # its time depends most on how fast the kernel finds pages for the scratch files


def timed(step: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and this process's CPU seconds."""
    os.sync()
    started, cpu_started = time.perf_counter(), time.process_time()
    step()
    return time.perf_counter() - started, time.process_time() - cpu_started


def a_tables_life(folder: Path, executor: dict[str, object], expected: Fingerprint) -> dict[str, tuple[float, float]]:
    files, loads = ds.dataset(load_files(folder)), []
    for _ in range(LOADS):
        shutil.rmtree(folder / "table", ignore_errors=True)
        table = Table.create(folder / "table", files.schema, executor=executor, **steps.CONTRACT)
        loads.append(timed(partial(table.bulk_insert, files)))
    took = {"Load from files": sorted(loads)[LOADS // 2]}
    for batch in change_files(folder):
        steps.upsert(table.location, batch)
    took["Compaction"] = timed(table.maintenance.compact)
    took["Clustering, sorted"] = timed(lambda: table.maintenance.cluster("customer_id"))
    in_new_process(check_rows, table.location, expected)
    shutil.rmtree(table.location)

    table = Table.open(steps.clone(folder / "copy-on-write", folder / "table"), executor=executor)
    first, *rest = map(pq.read_table, change_files(folder))
    took["Copy-on-write upsert"] = timed(lambda: table.upsert(first))
    if rest:
        Table.open(table.location).upsert(pa.concat_tables(rest))
    in_new_process(check_rows, table.location, expected)
    shutil.rmtree(table.location)
    return took


def with_tiny_slices(location: Path, count: int, executor: dict[str, object]) -> Table:
    """Each has one row and one log."""
    rows = pa.table({"id": range(count), "part": range(count)})
    table = Table.create(location, rows.schema, key="id", partition_by="part", type="merge_on_read")
    table.bulk_insert(rows)
    table.upsert(rows)
    return Table.open(location, executor=executor)


def warm_up(folder: Path, executor: dict[str, object]) -> None:
    """So that no step pays for a worker's imports."""
    table = with_tiny_slices(folder / "warm", 8, executor)
    table.maintenance.compact()
    pq.write_table(table.scan().to_arrow(), folder / "warm.parquet")
    table.bulk_insert(ds.dataset([folder / "warm.parquet"] * 8))
    table.maintenance.cluster("id")
    shutil.rmtree(table.location)


def cost_per_task(folder: Path, cluster: LoopbackCluster, executor: dict[str, object], count: int) -> None:
    table, scheduler = with_tiny_slices(folder / "tiny", count, executor), psutil.Process(cluster.scheduler.pid)
    sizes, submit = [], cluster.client.__class__.submit

    def measuring_size(client: object, function: object, parcel: dask.Parcel, **options: object) -> object:
        sizes.append(len(parcel.content))
        return submit(client, function, parcel, **options)

    before = sum(scheduler.cpu_times()[:2])
    with patch.object(cluster.client.__class__, "submit", measuring_size):
        seconds, cpu_seconds = timed(table.maintenance.compact)
    assert len(sizes) == table.scan().to_arrow().num_rows == count
    print_header("Tasks", "Coordinator CPU ms a task", "Scheduler CPU ms a task", "Wall ms a task", "Bytes a task")
    totals = cpu_seconds, sum(scheduler.cpu_times()[:2]) - before, seconds
    print_row(count, *(figure(1000 * total / count) for total in totals), max(sizes))


def run(folder: Path, tasks: int) -> None:
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise SystemExit("This needs two cores.")
    expected = in_new_process(expected_rows_of_large, folder / "workload")
    in_new_process(steps.load, folder, folder / "copy-on-write", {"type": "copy_on_write"})
    with LoopbackCluster(folder) as cluster:
        executor, took = {"dask": cluster.address, "min_size": 0}, []
        for count, core in enumerate(cores, 1):
            progress(f"Workers: {count}")
            cluster.staff(count, [core])
            warm_up(folder, executor)
            took.append(a_tables_life(folder, executor, expected))
        print_header("Step", "One worker, s", "Two workers, s", "Speed-up", "Target", "Coordinator CPU s")
        for name, (one, _) in took[0].items():
            two, cpu = took[1][name]
            print_row(name, *map(figure, (one, two, one / two)), verdict(TARGET, one / two >= TARGET), figure(cpu))
        statuses = (Path(f"/proc/{worker.pid}/status").read_text() for worker in cluster.workers.values())
        peak_mb = max(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses) * 1024 / 1e6
        print(f"\nThe table has {steps.size_mb(folder / 'copy-on-write'):.0f} MB. A worker's peak: {peak_mb:.0f} MB.")
        cost_per_task(folder, cluster, executor, tasks)
    print("\nWith one worker and with two, both tables equal the expected rows.")


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--tasks", type=int, default=500, help="for the cost of one (default: %(default)s)")
    given = parser.parse_args()
    with scratch_with_orders(given) as scratch:
        run(scratch, given.tasks)
