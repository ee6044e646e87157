"""Times the `orders` workload on MinIO with 30 ms added to each request, beside the same with none.

    uv run python -m benchmarks.object_storage [--rows 10000000]

It needs `minio` on PATH. The server, the proxy that adds the delay and the engine share the machine's cores.
Each step runs in a new process. Its S3 client is set up before the time starts: a fixed cost would flatter the ratio.
"""

import multiprocessing
import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks import steps
from benchmarks.expected import Fingerprint, check_rows, expected_rows
from benchmarks.latency import DelayingProxy, Traffic, delaying
from benchmarks.measuring import Measure, figure, in_new_process, print_header, print_row, progress, timed, verdict
from benchmarks.workload import change_files, run_from_command_line
from lakewright.storage import open_storage
from lakewright.table import Table
from tests.s3.server import S3Server, running_minio

DELAY_SECONDS = 0.03
TARGET = 1.5
FEW_KEYS = 100
LOAD, READ, COMPACTION = "Load", "Snapshot read", "Compaction"
KINDS = ("GET", "LIST", "HEAD", "PUT", "POST", "DELETE")


def _connect(url: str) -> None:
    open_storage(url).now()


@cache
def _handle(url: str) -> Table:
    return Table.open(url)


def _upsert(url: str, batch: Path, count: int | None = None) -> Measure:
    """A process's first call opens the table, and its later ones use that handle."""
    rows = pq.read_table(batch)[:count]
    return timed(lambda: _handle(url).upsert(rows))


@dataclass
class Series:
    """One table's steps, all through one proxy."""

    proxy: DelayingProxy
    url: str
    results: dict[str, tuple[Measure, Traffic]] = field(default_factory=dict)

    @contextmanager
    def _new_process(self) -> Iterator[ProcessPoolExecutor]:
        os.sync()
        os.environ["AWS_ENDPOINT_URL"] = self.proxy.endpoint
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(_connect, self.url).result()
            self.proxy.take_traffic()
            yield process

    def step(self, name: str, step: Callable[..., object], *arguments: object) -> None:
        progress(f"{name}, with {self.proxy.delay * 1000:.0f} ms")
        with self._new_process() as process:
            self.results[name] = process.submit(timed, step, *arguments).result(), self.proxy.take_traffic()

    def few_keys(self, batch: Path) -> None:
        """These rows come again with their batch, so the table ends the same."""
        with self._new_process() as process:
            measure = process.submit(_upsert, self.url, batch, FEW_KEYS).result()
            self.results[f"Upsert of {FEW_KEYS} keys, first of a process"] = measure, self.proxy.take_traffic()

    def upserts(self, batches: list[Path]) -> None:
        progress(f"Upserts, with {self.proxy.delay * 1000:.0f} ms")
        with self._new_process() as process:
            first, *later = [
                (process.submit(_upsert, self.url, batch).result(), self.proxy.take_traffic()) for batch in batches
            ]
        self.results["Upsert, first of a process"] = first
        if later:
            self.results["Upsert, median of the rest"] = sorted(later, key=lambda e: e[0].seconds)[len(later) // 2]


def _check(server: S3Server, both: list[Series], expected: Fingerprint) -> None:
    os.environ["AWS_ENDPOINT_URL"] = server.endpoint
    for series in both:
        in_new_process(check_rows, series.url, expected)


def _report(near: Series, far: Series) -> None:
    print_header("Step", "Seconds, no delay", f"With {DELAY_SECONDS * 1000:.0f} ms", "Ratio", "Target", "Peak MB")
    for name, (delayed, _) in far.results.items():
        prompt = near.results[name][0]
        ratio, peak = delayed.seconds / prompt.seconds, max(prompt.peak_mb, delayed.peak_mb)
        target = verdict(TARGET, ratio <= TARGET) if name in (LOAD, READ, COMPACTION) else ""
        print_row(name, figure(prompt.seconds), figure(delayed.seconds), figure(ratio), target, f"{peak:.0f}")
    print_header("Step", "Requests", *KINDS, "MB sent", "MB received")
    for name, (_, traffic) in far.results.items():
        kinds = Counter(request.kind for request in traffic.requests)
        sizes = (figure(size / 1e6) for size in (traffic.bytes_up, traffic.bytes_down))
        print_row(name, len(traffic.requests), *(kinds[kind] for kind in KINDS), *sizes)


def run(folder: Path) -> None:
    expected = in_new_process(expected_rows, folder / "workload")
    with (
        running_minio(folder) as server,
        delaying(server.endpoint, 0) as prompt,
        delaying(server.endpoint, DELAY_SECONDS) as delayed,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(server.environment)
        both = [Series(proxy, server.new_url()) for proxy in (prompt, delayed)]
        for series in both:
            series.step(LOAD, steps.load, folder, series.url)
        for series in both:
            series.few_keys(change_files(folder)[0])
            series.upserts(change_files(folder))
        _check(server, both, expected)
        for series in both:
            series.step(READ, steps.read, series.url)
        for series in both:
            series.step(COMPACTION, steps.compact, series.url)
        _check(server, both, expected)
    _report(*both)
    print("\nBoth tables equal the expected rows, before and after compaction.")


if __name__ == "__main__":
    run_from_command_line(run, __doc__)
