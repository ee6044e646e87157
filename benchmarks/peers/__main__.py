"""Times a workload on lakewright, Hudi on Spark, delta-rs and bare pyarrow, checks their rows, and draws the chart.

    uv run --group benchmarks python -m benchmarks.peers [--dataset orders|fact|dim|partitions]

Spark needs Java 17, Maven and 16 GB of memory. docs/benchmarks.md gives the method.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks.datasets import DATASETS, ORDERS
from benchmarks.measuring import CORES, progress
from benchmarks.peers import ours, spark
from benchmarks.peers.figures import DELTA, ENGINES, LIMIT, OURS, SIZE, SPARK_BUCKET, SPARK_DEFAULT, Figures
from benchmarks.peers.report import print_report
from benchmarks.peers.work import Work
from benchmarks.workload import SEED, command_line, scratch_with
from tests.spark.judge import REFERENCE

REPOSITORY = Path(__file__).parents[2]
README_CHART = REPOSITORY / "docs/images/speed.svg"


def _engines(text: str) -> set[str]:
    names = set(text.split(","))
    if unknown := names - set(ENGINES):
        raise argparse.ArgumentTypeError(f"There is no engine {min(unknown)!r}. Choose from: {', '.join(ENGINES)}.")
    return names | {OURS, LIMIT} if names & {OURS, LIMIT} else names


@contextmanager
def _attempt(engine: str, work: Work, figures: Figures) -> Iterator[Path]:
    """A folder for the engine's tables. Its failure is recorded, and the other engines still run."""
    try:
        with tempfile.TemporaryDirectory(dir=work.folder) as tables:
            yield Path(tables)
    except Exception:
        figures.add_failure(engine, traceback.format_exc())


def _run(engines: set[str], work: Work, figures: Figures, rounds: int) -> None:
    work.write_single_rows()
    with spark.judge(work.folder) as judge:
        for engine in [engine for engine in (SPARK_BUCKET, SPARK_DEFAULT) if engine in engines]:
            with _attempt(engine, work, figures) as tables:
                figures.setting["Hudi"] = REFERENCE
                spark.warm_up(judge, engine, tables / "warm-up")
                spark.run(judge, engine, work, tables, figures)
            if engine in figures.failures:
                judge.stop()
    if DELTA in engines:
        with _attempt(DELTA, work, figures) as tables:
            from benchmarks.peers import delta

            figures.setting["deltalake"] = version("deltalake")
            delta.run(work, tables, figures)
    if OURS in engines:
        with _attempt(OURS, work, figures) as tables:
            ours.run(work, tables, figures, rounds)


def _measure(given: argparse.Namespace) -> Figures:
    if hasattr(os, "sched_setaffinity"):  # every engine inherits it
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    file = given.save or REPOSITORY / time.strftime(".cache/benchmarks/peers-%Y%m%d-%H%M%S.json")
    file.parent.mkdir(parents=True, exist_ok=True)
    dataset = DATASETS[given.dataset]
    given.rows, given.batches = given.rows or dataset.rows, given.batches or dataset.batches
    setting = {"dataset": dataset.name, "rows": given.rows, "batches": given.batches, "full": given.full}
    figures = Figures(file, setting | {"Python": platform.python_version(), "pyarrow": version("pyarrow")})
    progress(f"The raw figures go to {file}")
    write = partial(dataset.generate, given.rows, given.batches, SEED)
    with scratch_with(given, f"{dataset.name}-{given.rows}-{given.batches}", write) as folder:
        _run(given.engines, Work(folder, given.full, dataset), figures, given.rounds)
    return figures


def main() -> None:
    parser = command_line(__doc__, rows=0, batches=0)
    parser.add_argument("--dataset", choices=DATASETS, default=ORDERS.name, help="it has its own default of rows")
    parser.add_argument("--rounds", type=int, default=3, help="of lakewright and bare pyarrow (default: %(default)s)")
    parser.add_argument("--engines", type=_engines, default=set(ENGINES), help=f"some of: {','.join(ENGINES)}")
    parser.add_argument("--full", action="store_true", help="time every batch on every table; takes over an hour")
    parser.add_argument("--save", type=Path, metavar="JSON", help="for the raw figures (default: in .cache/benchmarks)")
    parser.add_argument("--show", type=Path, nargs="+", metavar="JSON", help="measure nothing, and report saved runs")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="default: the README's, if the run is whole")
    given = parser.parse_args()
    figures = Figures.read(*given.show) if given.show else _measure(given)
    print_report(figures)
    is_default_size = [figures.setting[name] for name in SIZE] == [ORDERS.name, ORDERS.rows, ORDERS.batches]
    is_whole = is_default_size and set(figures.runs) == set(ENGINES) and not figures.failures
    if file := given.chart or (README_CHART if is_whole else None):
        from benchmarks.peers.chart import draw

        draw(figures, file)
        progress(f"The chart is in {file}")
    sys.exit(1 if figures.failures else 0)


if __name__ == "__main__":
    main()
