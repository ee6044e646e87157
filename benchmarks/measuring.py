"""Runs a step in a new process on two cores, and takes its time and peak memory."""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

CORES = 2


@dataclass(frozen=True)
class Measure:
    seconds: float
    cpu_seconds: float
    peak_mb: float


def timed(step: Callable[..., None], *arguments: object) -> Measure:
    pa.set_cpu_count(CORES)
    pa.array([0])  # pyarrow imports pandas at its first conversion, if pandas is installed
    started, cpu_started = time.perf_counter(), time.process_time()
    step(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measure(time.perf_counter() - started, time.process_time() - cpu_started, peak / 1e6)


def in_new_process(step: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(step, *arguments).result()


def measure(step: Callable[..., None], *arguments: object) -> Measure:
    return in_new_process(timed, step, *arguments)


def typical(measures: list[Measure]) -> Measure:
    """The median times, and the highest peak."""
    return Measure(
        statistics.median(each.seconds for each in measures),
        statistics.median(each.cpu_seconds for each in measures),
        max(each.peak_mb for each in measures),
    )


def warm(step: Callable[..., None], *arguments: object) -> Measure:
    """The typical of five runs in this process, after one that is not counted."""
    return typical([timed(step, *arguments) for _ in range(6)][1:])


def run_from_command_line(run: Callable[[Path, int, int], None], description: str | None) -> None:
    """Call `run` with a scratch folder, and the workload's rows and batches."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--batches", type=int, default=10)
    parser.add_argument("--scratch", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
        run(Path(scratch), given.rows, given.batches)
