"""Times the upserts of the `orders` workload on table version 6, beside version 9, for both types of table.

    uv run python -m benchmarks.versions

The versions take each batch in turn, each in a new process. Nothing is compacted, so each batch meets more logs.
"""

import shutil
from pathlib import Path

from benchmarks.expected import check_rows, expected_rows
from benchmarks.measuring import Measure, in_new_process, measure, typical
from benchmarks.steps import load, upsert
from benchmarks.workload import change_files, run_from_command_line

VERSIONS = (9, 6)
TARGET = 1.5


def report(name: str, newest: Measure, oldest: Measure) -> None:
    ratio = oldest.seconds / newest.seconds
    cells = [name, f"{newest.seconds:.2f}", f"{oldest.seconds:.2f}", f"{ratio:.2f}"]
    cells += [f"{oldest.cpu_seconds / newest.cpu_seconds:.2f}", f"{TARGET}{' MISSED' if ratio > TARGET else ''}"]
    print("|", " | ".join([*cells, f"{oldest.peak_mb:.0f}"]), "|", flush=True)


def run(folder: Path) -> None:
    changes = change_files(folder)
    expected = in_new_process(expected_rows, folder / "workload")
    print(f"| Upsert | Version 9, seconds | Version 6 | Ratio | By CPU | Target | Peak MB |\n|{' --- |' * 7}")
    for kind in ("merge_on_read", "copy_on_write"):
        for version in VERSIONS:
            in_new_process(load, folder, folder / str(version), {"type": kind, "version": version})
        turns = [[measure(upsert, folder / str(version), batch) for version in VERSIONS] for batch in changes]
        report(f"`{kind}`, median batch", *(typical(list(each)) for each in zip(*turns, strict=True)))
        if kind == "merge_on_read":
            report(f"`{kind}`, last batch", *turns[-1])
        in_new_process(check_rows, folder / "6", expected)
        for version in VERSIONS:
            shutil.rmtree(folder / str(version))
    print("\nThe tables of version 6 equal the expected rows.")


if __name__ == "__main__":
    run_from_command_line(run, __doc__)
