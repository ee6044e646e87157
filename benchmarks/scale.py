"""Times `orders` at two sizes, the second ten times the first, with batches of the same size for both.

    uv run python -m benchmarks.scale

By default that is 10 and 100 million rows, which takes about 20 GB of disk.
"""

import shutil
from pathlib import Path

from benchmarks import steps
from benchmarks.expected import check_rows, expected_rows_of_large
from benchmarks.measuring import (
    Measure,
    figure,
    in_new_process,
    measure,
    print_header,
    print_row,
    progress,
    typical,
    verdict,
    warm,
)
from benchmarks.workload import change_files, command_line, scratch_with_orders

GROWTH = 10
MEMORY_LIMIT_MB = 2000
TARGETS = {"Load": 12, "Upsert": 2, "First upsert of a new process": 2, "Snapshot read": 12, "Compaction": 12}


def run(folder: Path) -> dict[str, Measure]:
    table, batches, took = folder / "table", change_files(folder), {}

    def record(step: str, runs: list[Measure]) -> None:
        took[step] = typical(runs)
        progress(f"{step}: {' '.join(figure(run.seconds) for run in runs)} s, {took[step].peak_mb:.0f} MB")

    record("Load", [measure(steps.load, folder, table)])
    cold = steps.clone(table, folder / "cold")
    record("Upsert", in_new_process(steps.warm_upserts, table, batches))
    record("First upsert of a new process", [in_new_process(steps.first_upsert, cold, batch) for batch in batches])
    shutil.rmtree(cold)
    record("Snapshot read", in_new_process(warm, 1, steps.read, table))
    record("Compaction", [measure(steps.compact, table)])
    return took


def main() -> None:
    given = command_line(__doc__).parse_args()
    took = {}
    for rows in (given.rows, GROWTH * given.rows):
        with scratch_with_orders(given, rows) as folder:
            progress(f"The workload of {rows:,} rows is ready")
            took[rows] = run(folder)
            expected = in_new_process(expected_rows_of_large, folder / "workload")
            in_new_process(check_rows, folder / "table", expected)
            progress(f"The compacted table equals the {expected[0]:,} expected rows")

    print_header("Step", *(f"Seconds at {rows:,}" for rows in took), "Ratio", "Target", "Peak MB", "Target")
    for step, target in TARGETS.items():
        small, large = (each[step] for each in took.values())
        ratio = large.seconds / small.seconds
        times = figure(small.seconds), figure(large.seconds), figure(ratio), verdict(target, ratio <= target)
        is_bounded = max(small.peak_mb, large.peak_mb) < MEMORY_LIMIT_MB
        print_row(step, *times, f"{small.peak_mb:.0f}, {large.peak_mb:.0f}", verdict(MEMORY_LIMIT_MB, is_bounded))


if __name__ == "__main__":
    main()
