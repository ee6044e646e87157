"""Commits a second of one writer and of four, and what a one-row commit costs in requests and among many partitions.

Run it from the repository as `python -m benchmarks.writers`, with `minio` on PATH.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier

import pyarrow as pa

import lakewright as lw
from tests.s3.proxy import running_proxy
from tests.s3.server import S3Server, running_minio

KEYS = 100
WRITERS = 4
PARTITIONS = (20, 2000)


def rows(count: int = KEYS) -> pa.Table:
    return pa.table({"id": range(count), "seq": [time.time_ns()] * count})


def loaded_table(location: str) -> lw.Table:
    table = lw.Table.create(location, rows().schema, key="id", ordering="seq", type="merge_on_read")
    table.bulk_insert(rows())
    return table


def write_for(location: str, seconds: float, start: Barrier) -> int:
    """How many commits were acknowledged within the time."""
    table = lw.Table.open(location)
    table.upsert(rows())  # pays for imports and connections
    start.wait(timeout=300)
    end, commits = time.monotonic() + seconds, 0
    while True:
        table.upsert(rows())
        if time.monotonic() > end:
            return commits
        commits += 1


def commits_of_each(location: str, writers: int, seconds: float) -> list[int]:
    table = loaded_table(location)
    for _ in range(WRITERS - writers):  # so that every run starts from as many commits
        table.upsert(rows())
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lakewright.table", "lakewright.storage.s3.storage", "pandas", "polars"])
    with context.Manager() as manager, ProcessPoolExecutor(writers, context) as processes:
        start = manager.Barrier(writers)
        running = [processes.submit(write_for, location, seconds, start) for _ in range(writers)]
        return [each.result() for each in running]


def compare_writers(name: str, root: str, seconds: float) -> None:
    (alone,) = commits_of_each(f"{root}/alone", 1, seconds)
    together = commits_of_each(f"{root}/together", WRITERS, seconds)
    share = f"{sum(together) / alone:.0%}" if alone else "too short to tell"
    print(f"| {name} | {alone / seconds:.1f} | {sum(together) / seconds:.1f} | {share} | {min(together)} |", flush=True)


def count_requests(server: S3Server) -> None:
    verbs = ["GET", "LIST", "HEAD", "PUT", "POST", "DELETE"]
    print(f"\n| One-row commit | {' | '.join(verbs)} | All |\n|{' --- |' * (len(verbs) + 2)}")
    with running_proxy(server.endpoint) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
        warm = loaded_table(server.new_url())
        for _ in range(3):
            warm.upsert(rows(1))
        for name, handle in {"Warm handle": lambda: warm, "New handle": lambda: lw.Table.open(warm.location)}.items():
            proxy.requests.clear()
            handle().upsert(rows(1))
            counts = Counter(request.verb for request in proxy.requests)
            print(f"| {name} | {' | '.join(str(counts[verb]) for verb in verbs)} | {counts.total()} |")


def compare_partitions(name: str, root: str, commits: int = 15) -> None:
    """Give two warm handles the same one-row commits in turn, each in a partition that it has not written yet."""

    def in_partitions(ids: range, count: int) -> pa.Table:
        return pa.table({"id": ids, "seq": [time.time_ns()] * len(ids), "part": [id % count for id in ids]})

    tables, schema = {}, in_partitions(range(1), 1).schema
    for count in PARTITIONS:
        contract = {"key": "id", "ordering": "seq", "partition_by": "part", "type": "merge_on_read"}
        tables[count] = table = lw.Table.create(f"{root}/{count}", schema, **contract)
        table.bulk_insert(in_partitions(range(5 * count), count))
        table.upsert(in_partitions(range(1), count))
    for what, first_id in (("update", 1), ("insert", 10**6)):
        seconds: dict[int, list[float]] = {count: [] for count in PARTITIONS}
        for id in range(first_id, first_id + commits):
            for count, table in tables.items():
                row, began = in_partitions(range(id, id + 1), count), time.perf_counter()
                table.upsert(row)
                seconds[count].append(time.perf_counter() - began)
        few, many = (1000 * statistics.median(seconds[count]) for count in PARTITIONS)
        print(f"| {name}, {what} | {few:.1f} | {many:.1f} | {many / few:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="of each of the four measurements")
    parser.add_argument("parts", nargs="*", default=["rates", "requests", "partitions"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, running_minio(Path(folder)) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(server.environment)  # before the fork server starts, which keeps its environment
        if "rates" in given.parts:
            print("| Storage | One writer, commits/s | Four together | Share (target 70%) | Fewest commits of one |")
            print("| --- | --- | --- | --- | --- |")
            compare_writers("Local disk", folder, given.seconds)
            compare_writers("MinIO", server.new_url(), given.seconds)
        if "partitions" in given.parts:
            print("\n| One row | ms among 20 partitions | Among 2,000 | Ratio (target 2) |\n| --- | --- | --- | --- |")
            compare_partitions("Local disk", folder)
            compare_partitions("MinIO", server.new_url())
        if "requests" in given.parts:
            count_requests(server)


if __name__ == "__main__":
    main()
