"""Sets the table services against their targets: clustering, a table's ageing, and cleaning a backlog.

    uv run python -m benchmarks.services [clustering] [ageing] [cleaning] [--scratch FOLDER]

With no step named, all three run. `ageing` needs `minio` on PATH.
"""

import argparse
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import lakewright as lw
from benchmarks import orders
from benchmarks.expected import check_rows, expected_rows
from benchmarks.measuring import Measure, in_new_process, measure, print_header, print_row, typical, verdict
from benchmarks.steps import load, measure_bare_copy
from benchmarks.workload import SEED, load_files
from lakewright.format.instants import format_time, parse_time
from lakewright.storage import LocalStorage
from tests.s3.proxy import running_proxy
from tests.s3.server import BUCKET, S3Server, running_minio
from tests.support.tables import SteppingClock

YOUNG_COMMITS, SERVICES_EVERY = 100, 20
KEYS, KEYS_PER_COMMIT = 1000, 20
GROUPS, RETAINED = 1000, 10
MEMORY_LIMIT_MB = 1000


def stepping_clock() -> SteppingClock:
    return SteppingClock(datetime.now(UTC) - timedelta(days=365))


class CountingStorage(LocalStorage):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.sizes: list[int] = []

    def get(self, path: str) -> bytes:
        self.sizes.append(len(content := super().get(path)))
        return content

    def read_range(self, path: str, start: int, size: int) -> pa.Buffer:
        self.sizes.append(len(content := super().read_range(path, start, size)))
        return content


def cluster(folder: Path) -> None:
    lw.Table.open(folder / "table").maintenance.cluster("customer_id")


def query_customers(folder: Path) -> tuple[float, list[list[str]]]:
    """The mean bytes that a new handle reads for one customer's orders, and those orders."""
    read, found = 0, []
    customers = pq.read_table(load_files(folder)[0], columns=["customer_id"])["customer_id"][:5].to_pylist()
    for customer in customers:
        storage = CountingStorage(folder / "table")
        rows = lw.Table.open(storage).scan(where=pc.field("customer_id") == customer).to_arrow()
        found.append(sorted(rows["order_id"].to_pylist()))
        read += sum(storage.sizes)
    return read / len(customers), found


def clustering(folder: Path, given: argparse.Namespace) -> None:
    in_new_process(orders.write, folder / "workload", given.rows, 0, 0, SEED)
    in_new_process(load, folder, folder / "table")
    read_before, found_before = in_new_process(query_customers, folder)
    copies = [measure_bare_copy(folder) for _ in range(2)]
    took = measure(cluster, folder)
    copy = typical([*copies, measure_bare_copy(folder)])
    read_after, found_after = in_new_process(query_customers, folder)
    if found_after != found_before or not all(found_after):
        raise RuntimeError("Clustering changed what a customer's query finds.")
    in_new_process(check_rows, folder / "table", in_new_process(expected_rows, folder / "workload"))

    print_header("Step", "Seconds", "CPU seconds", "Times the copy", "Target", "Peak MB")
    is_met = took.seconds <= 5 * copy.seconds and took.peak_mb < MEMORY_LIMIT_MB
    for name, each, target in (("The copy", copy, ""), ("Clustering", took, verdict(5, is_met))):
        times = (f"{value:.2f}" for value in (each.seconds, each.cpu_seconds, each.seconds / copy.seconds))
        print_row(name, *times, target, f"{each.peak_mb:.0f}")
    print_header("One customer's query: MB read before", "After", "Times fewer", "Target")
    gain = read_before / read_after
    print_row(f"{read_before / 1e6:.1f}", f"{read_after / 1e6:.1f}", f"{gain:.1f}", verdict(10, gain >= 10))


def changes(seed: int) -> Iterator[pa.Table]:
    """A quarter are deletes, so about a quarter of the rest insert a key."""
    rng = random.Random(seed)
    while True:
        yield versions(rng.sample(range(KEYS), KEYS_PER_COMMIT), rng)


def versions(ids: list[int], rng: random.Random) -> pa.Table:
    return pa.table(
        {
            "id": ids,
            "seq": [time.time_ns()] * len(ids),
            "amount": [rng.random() for _ in ids],
            "deleted": [rng.random() < 0.25 for _ in ids],
        }
    )


def grow(folder: Path, commits: int) -> Path:
    """A table of a commit a minute, just after its services ran. It goes on from the oldest that the folder has."""
    done = max((int(path.name) for path in folder.glob("[0-9]*") if int(path.name) <= commits), default=0)
    if done == commits:
        return folder / str(commits)
    root, clock = folder / "growing", stepping_clock()
    shutil.rmtree(root, ignore_errors=True)
    if done:
        table = lw.Table.open(shutil.copytree(folder / str(done), root), clock=clock)
        clock.time = parse_time(table.history()[-1].last_time)
    else:
        load = versions(list(range(KEYS)), random.Random(0))
        contract = {"key": "id", "ordering": "seq", "delete_marker": "deleted"}
        table = lw.Table.create(root, load.schema, type="merge_on_read", clock=clock, **contract)
        table.bulk_insert(load)
    keys = set(table.scan().to_arrow()["id"].to_pylist())
    for number, rows in zip(range(max(done, 1) + 1, commits + 1), changes(commits), strict=False):
        clock.advance(minutes=1)
        table.upsert(rows)
        keys = keys.union(rows["id"].to_pylist()).difference(rows["id"].filter(rows["deleted"]).to_pylist())
        if number % SERVICES_EVERY == 0:
            table.maintenance.auto()
    if sorted(table.scan().to_arrow()["id"].to_pylist()) != sorted(keys):
        raise RuntimeError(f"After {commits} commits the table's keys differ from the expected ones.")
    print(f"{commits - done:,} commits took {time.process_time():.0f} CPU seconds.", file=sys.stderr)
    return root.rename(folder / str(commits))


def upload(table: Path, server: S3Server) -> str:
    url, client = server.new_url(), server.client

    def put(file: Path) -> None:
        key = f"{url.rpartition('/')[2]}/{file.relative_to(table)}"
        client.put_object(Bucket=BUCKET, Key=key, Body=file.read_bytes())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, filter(Path.is_file, table.rglob("*"))))
    return url


def in_turns(urls: dict[str, str], rounds: int) -> Iterator[tuple[tuple[str, str], Callable[[], object]]]:
    """Each step on the two tables back to back, and each table first in every other round."""
    warm, batches = {age: lw.Table.open(url) for age, url in urls.items()}, changes(2)
    steps = {
        "Planning, new handle": lambda age, _: lw.Table.open(urls[age]).scan().close(),
        "Planning, warm handle": lambda age, _: warm[age].scan().close(),
        "Commit, new handle": lambda age, rows: lw.Table.open(urls[age]).upsert(rows),
        "Commit, warm handle": lambda age, rows: warm[age].upsert(rows),
    }
    rows = next(batches)
    for table in warm.values():  # pays for imports and connections
        table.upsert(rows)
        table.scan().close()
    for number in range(rounds):
        for step, act in steps.items():
            rows = next(batches)
            for age in sorted(urls, reverse=bool(number % 2)):
                yield (step, age), partial(act, age, rows)


def ageing(folder: Path, given: argparse.Namespace) -> None:
    for commits in (YOUNG_COMMITS, *range(1000, given.commits, 1000)):  # so that an interrupted run loses little
        in_new_process(grow, given.aged or folder, commits)
    ages = {"young": YOUNG_COMMITS, "old": given.commits}
    tables = {age: in_new_process(grow, given.aged or folder, commits) for age, commits in ages.items()}
    took, requests = defaultdict(list), defaultdict(Counter)
    with running_minio(folder) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(server.environment)
        for name, act in in_turns({age: upload(tables[age], server) for age in ages}, given.rounds):
            started, cpu_started = time.perf_counter(), time.process_time()
            act()
            took[name].append(Measure(time.perf_counter() - started, time.process_time() - cpu_started, 0))
        # The proxy would slow what is timed, so it counts on copies of its own.
        with running_proxy(server.endpoint) as proxy:
            os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
            for name, act in in_turns({age: upload(tables[age], server) for age in ages}, given.rounds):
                proxy.requests.clear()
                act()
                requests[name].update(request.verb for request in proxy.requests)

    print_header("Young, then old", "Milliseconds", "Ratio", "CPU milliseconds", "Requests", "Ratio", "Target")
    for step in dict.fromkeys(step for step, _ in took):
        young, old = typical(took[step, "young"]), typical(took[step, "old"])
        pairs = zip(took[step, "young"], took[step, "old"], strict=True)
        slower = statistics.median(late.seconds / early.seconds for early, late in pairs)
        few, many = (requests[step, age].total() / given.rounds for age in ages)
        print_row(
            step,
            f"{young.seconds * 1000:.0f}, {old.seconds * 1000:.0f}",
            f"{slower:.2f}",
            f"{young.cpu_seconds * 1000:.0f}, {old.cpu_seconds * 1000:.0f}",
            f"{few:.1f}, {many:.1f}",
            f"{many / few:.2f}",
            verdict(1.2, max(slower, many / few) <= 1.2),
        )
    for age in ages:
        sizes = [file.stat().st_size for file in tables[age].rglob("*") if file.is_file()]
        commits = len(lw.Table.open(tables[age]).history(archived=True))
        print(f"\nThe {age} table: {commits:,} instants, {len(sizes)} files, {sum(sizes) / 1e6:.1f} MB.", end="")
    print()


def pile_up(root: Path, files: int) -> None:
    """A copy-on-write table in one folder. A real commit rewrites every file, and is copied under later times."""
    clock, rows = stepping_clock(), pa.table({"id": range(20 * GROUPS), "seq": [1] * 20 * GROUPS})
    table = lw.Table.create(root, rows.schema, key="id", type="copy_on_write", buckets=GROUPS, clock=clock)
    load = table.bulk_insert(rows)
    clock.advance(minutes=1)
    real = table.upsert(rows.set_column(1, "seq", pc.add(rows["seq"], 1)))
    data, instant = list(root.glob(f"*{real.requested}*")), list(root.glob(f".hoodie/timeline/{real.requested}*"))
    previous = real.requested
    for _ in range(-(-files // len(data)) + RETAINED - 2):
        clock.advance(minutes=1)
        requested, completed = (format_time(clock.now() + timedelta(seconds=passed)) for passed in (0, 1))
        for file in data:
            os.link(file, file.with_name(file.name.replace(real.requested, requested)))
        for file in instant:
            name = file.name.replace(f"_{real.completed}", f"_{completed}").replace(real.requested, requested)
            content = file.read_bytes().replace(real.requested.encode(), requested.encode())
            file.with_name(name).write_bytes(content.replace(load.requested.encode(), previous.encode()))
        previous = requested


def open_table(root: Path) -> None:
    lw.Table.open(root)


def clean(root: Path) -> None:
    lw.Table.open(root).maintenance.clean()


def serve_all(root: Path) -> None:
    lw.Table.open(root).maintenance.auto()


def count_rows(root: Path) -> int:
    return lw.Table.open(root).scan().count()


def cleaning(folder: Path, given: argparse.Namespace) -> None:
    in_new_process(pile_up, folder / "backlog", given.files)
    print_header("Step", "Files deleted", "Seconds", "CPU seconds", "Peak MB", "Target")
    for name, step in {"Opening the table": open_table, "`clean`": clean, "`auto`": serve_all}.items():
        root = folder / "backlog"
        if step is not open_table:
            root = shutil.copytree(root, folder / step.__name__, copy_function=os.link)
        before = len(list(root.iterdir()))
        took = measure(step, root)
        deleted = before - len(list(root.iterdir()))
        if step is not open_table and (deleted < given.files or in_new_process(count_rows, root) != 20 * GROUPS):
            raise RuntimeError(f"{name} deleted {deleted} files, or rows were lost.")
        target = "" if step is open_table else verdict(500, took.peak_mb < 500)
        print_row(name, f"{deleted:,}", f"{took.seconds:.1f}", f"{took.cpu_seconds:.1f}", f"{took.peak_mb:.0f}", target)


def main() -> None:
    steps = {step.__name__: step for step in (clustering, ageing, cleaning)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="step")
    parser.add_argument("--scratch", type=Path)
    parser.add_argument("--rows", type=int, default=10_000_000, help="to cluster")
    parser.add_argument("--commits", type=int, default=10_000, help=f"of the old table: a multiple of {SERVICES_EVERY}")
    parser.add_argument("--aged", type=Path, help="keeps the tables for later runs; best on a RAM disk")
    parser.add_argument("--rounds", type=int, default=10, help="of measuring those two")
    parser.add_argument("--files", type=int, default=100_000, help="to clean")
    given = parser.parse_args()
    if unknown := set(given.steps) - set(steps):
        parser.error(f"There is no step {min(unknown)!r}. Choose from: {', '.join(steps)}.")
    for name in given.steps or steps:
        with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
            steps[name](Path(scratch), given)


if __name__ == "__main__":
    main()
