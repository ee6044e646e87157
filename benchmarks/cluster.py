"""One one-core Dask worker against two on the `orders` workload, and what a task costs the coordinator.

    uv run python -m benchmarks.cluster [--rows 10000000]

The tables lie on a local disk. The scheduler and this process run on whichever core is free.
"""

import os
import re
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple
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
from tests.dask.servers import LoopbackCluster

TARGET = 1.7
LOAD, COMPACTION, CLUSTERING, UPSERT = "Load from files", "Compaction", "Clustering, sorted", "Copy-on-write upsert"


class Took(NamedTuple):
    seconds: float
    coordinator_cpu: float
    workers_cpu: float


def timed(step: Callable[[], object], cluster: LoopbackCluster) -> Took:
    workers = [psutil.Process(worker.pid) for worker in cluster.workers.values()]

    def clocks() -> tuple[float, float, float]:
        return time.perf_counter(), time.process_time(), sum(sum(each.cpu_times()[:2]) for each in workers)

    os.sync()
    started = clocks()
    step()
    return Took(*(now - then for now, then in zip(clocks(), started, strict=True)))


@contextmanager
def stopped(cluster: LoopbackCluster) -> Iterator[None]:
    """Even an idle one takes a tenth of a core."""
    with ExitStack() as waking:
        for process in (*cluster.workers.values(), cluster.scheduler):
            process.send_signal(signal.SIGSTOP)
            waking.callback(process.send_signal, signal.SIGCONT)
        yield


def on(cluster: LoopbackCluster) -> dict[str, object]:
    return {"dask": cluster.address, "min_size": 0}


def a_round(folder: Path, clusters: Sequence[LoopbackCluster], expected: Fingerprint | None) -> dict[str, list[Took]]:
    """Two clusters take each step in turn, so that the machine's speed drifts little between them."""
    files, (first, *rest) = ds.dataset(load_files(folder)), map(pq.read_table, change_files(folder))
    places = [folder / f"table-{number}" for number in range(len(clusters))]

    def in_turn(step: Callable[[Table], object]) -> list[Took]:
        took = []
        for place, cluster, other in zip(places, clusters, reversed(clusters), strict=True):
            with stopped(other):
                took.append(timed(partial(step, Table.open(place, executor=on(cluster))), cluster))
        return took

    def check_and_remove(changes_left: Sequence[pa.Table]) -> None:
        for place in places:
            if expected:
                if changes_left:
                    Table.open(place).upsert(pa.concat_tables(changes_left))
                in_new_process(check_rows, place, expected)
            shutil.rmtree(place)

    for place in places:
        Table.create(place, files.schema, **steps.CONTRACT)
    took = {LOAD: in_turn(lambda table: table.bulk_insert(files))}
    for place in places:
        steps.warm_upserts(place, change_files(folder))
    took[COMPACTION] = in_turn(lambda table: table.maintenance.compact())
    took[CLUSTERING] = in_turn(lambda table: table.maintenance.cluster("customer_id"))
    check_and_remove(())

    for place in places:
        steps.clone(folder / "copy-on-write", place)
    took[UPSERT] = in_turn(lambda table: table.upsert(first))
    check_and_remove(rest)
    return took


def print_speed_ups(rounds: Sequence[dict[str, list[Took]]]) -> None:
    names = "One worker, s", "Two workers, s", "Speed-up", "Target", "Workers' CPU s", "Workers busy"
    print_header("Step", *names, "Coordinator CPU s")
    for step in rounds[0]:
        pairs = [each[step] for each in rounds]
        one, two = (Took(*map(median, zip(*runs, strict=True))) for runs in zip(*pairs, strict=True))
        speed_up = median(alone.seconds / together.seconds for alone, together in pairs)
        print_row(
            step,
            *map(figure, (one.seconds, two.seconds, speed_up)),
            verdict(TARGET, speed_up >= TARGET),
            f"{figure(one.workers_cpu)}, {figure(two.workers_cpu)}",
            f"{one.workers_cpu / one.seconds:.0%}, {two.workers_cpu / two.seconds / 2:.0%}",
            figure(two.coordinator_cpu),
        )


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


def cost_per_task(folder: Path, cluster: LoopbackCluster, count: int) -> None:
    table, scheduler = with_tiny_slices(folder / "tiny", count, on(cluster)), psutil.Process(cluster.scheduler.pid)
    sizes, submit = [], cluster.client.__class__.submit

    def measuring_size(client: object, function: object, parcel: dask.Parcel, **options: object) -> object:
        sizes.append(len(parcel.content))
        return submit(client, function, parcel, **options)

    before = sum(scheduler.cpu_times()[:2])
    with patch.object(cluster.client.__class__, "submit", measuring_size):
        seconds, cpu_seconds, _ = timed(table.maintenance.compact, cluster)
    assert len(sizes) == table.scan().to_arrow().num_rows == count
    print_header("Tasks", "Coordinator CPU ms a task", "Scheduler CPU ms a task", "Wall ms a task", "Bytes a task")
    totals = cpu_seconds, sum(scheduler.cpu_times()[:2]) - before, seconds
    print_row(count, *(figure(1000 * total / count) for total in totals), max(sizes))


def run(folder: Path, rounds: int, tasks: int) -> None:
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise SystemExit("This needs two cores.")
    expected = in_new_process(expected_rows_of_large, folder / "workload")
    in_new_process(steps.load, folder, folder / "copy-on-write", {"type": "copy_on_write"})
    with LoopbackCluster(folder) as one, LoopbackCluster(folder) as two:
        for count, cluster in enumerate((one, two), 1):
            cluster.staff(count, cores)
            warm_up(folder, on(cluster))
        took = []
        for number in range(rounds):
            progress(f"Round {number + 1}")
            took.append(a_round(folder, (one, two), None if number else expected))
        print_speed_ups(took)
        workers = *one.workers.values(), *two.workers.values()
        statuses = (Path(f"/proc/{worker.pid}/status").read_text() for worker in workers)
        peak_mb = max(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses) * 1024 / 1e6
        print(f"\nThe table has {steps.size_mb(folder / 'copy-on-write'):.0f} MB. A worker's peak: {peak_mb:.0f} MB.")
        cost_per_task(folder, two, tasks)
    print("\nWith one worker and with two, the first round's tables equal the expected rows.")


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--tasks", type=int, default=500, help="for the cost of one (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="whose medians count (default: %(default)s)")
    given = parser.parse_args()
    with scratch_with_orders(given) as scratch:
        run(scratch, given.rounds, given.tasks)
