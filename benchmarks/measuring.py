"""Runs a step in a new process on two cores, takes its time and peak memory, and prints tables of them."""

import multiprocessing
import os
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

CORES = 2
_STARTED = time.monotonic()


@dataclass(frozen=True)
class Measure:
    seconds: float
    cpu_seconds: float
    peak_mb: float


def _peak_mb() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, `ru_maxrss` starts from the peak of the parent process.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def timed_cold(step: Callable[..., object], *arguments: object) -> Measure:
    """The step pays for whatever it is the first to import."""
    pa.set_cpu_count(CORES)
    started, cpu_started = time.perf_counter(), time.process_time()
    step(*arguments)
    return Measure(time.perf_counter() - started, time.process_time() - cpu_started, _peak_mb())


def timed(step: Callable[..., object], *arguments: object) -> Measure:
    pa.array([0])  # pyarrow imports pandas at its first conversion, if pandas is installed
    return timed_cold(step, *arguments)


def in_new_process(step: Callable[..., Any], *arguments: object) -> Any:
    os.sync()  # or the last step's dirty pages would be written in this one's time
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(step, *arguments).result()


def measure(step: Callable[..., object], *arguments: object) -> Measure:
    return in_new_process(timed, step, *arguments)


def typical(measures: list[Measure]) -> Measure:
    """The median times, and the highest peak."""
    return Measure(
        statistics.median(each.seconds for each in measures),
        statistics.median(each.cpu_seconds for each in measures),
        max(each.peak_mb for each in measures),
    )


def warm(runs: int, step: Callable[..., object], *arguments: object) -> list[Measure]:
    """That many runs in this process, after one that is not counted."""
    return [timed(step, *arguments) for _ in range(runs + 1)][1:]


def progress(text: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - _STARTED), 60)
    print(f"[{minutes:2}:{seconds:02}] {text}", file=sys.stderr, flush=True)


def print_header(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n|{' --- |' * len(names)}")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def verdict(target: object, is_met: bool) -> str:
    return f"{target}{'' if is_met else ' MISSED'}"


def figure(value: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"
