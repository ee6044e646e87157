"""lakewright, with the bare limit measured just before each step, since a shared machine's speed drifts."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import steps
from benchmarks.measuring import in_new_process, measure, warm
from benchmarks.peers.figures import LIMIT, OURS, Figures
from benchmarks.peers.work import ONE_ROW_SEQ, Work
from lakewright.format import layout
from lakewright.table import Table

READS, STARTS = 3, 11


def _compare(work: Work, batches: int, table: Path) -> dict[str, int]:
    return work.compare(batches, "FROM scan", scan=Table.open(table).scan().to_reader())


def _count_single_rows(table: Path) -> int:
    return len(Table.open(table).scan(columns=["seq"], where=f"seq = {ONE_ROW_SEQ}").to_arrow())


def _seconds_to_run(*command: Path | str) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def _start_up(figures: Figures) -> None:
    commands = {OURS: (Path(sys.executable).with_name("lakewright"), "--help")}
    commands[LIMIT] = (sys.executable, "-c", "import pyarrow")
    turns = [{engine: _seconds_to_run(*command) for engine, command in commands.items()} for _ in range(STARTS)]
    for engine in commands:
        figures.add_runs(engine, "start_up", [turn[engine] for turn in turns])


def run(work: Work, tables: Path, figures: Figures, rounds: int = 1) -> None:
    for _ in range(rounds):
        _round(work, tables, figures)
    _start_up(figures)


def _round(work: Work, tables: Path, figures: Figures) -> None:
    def copy_for(*names: str) -> None:
        copy = steps.measure_bare_copy(work.folder)
        for name in names:
            figures.add_runs(LIMIT, name, [copy])

    def check(table: Path, state: str, batches: list[Path]) -> None:
        figures.add_rows(OURS, state, found := in_new_process(_compare, work, len(batches), table))
        if found["extra"] or found["missing"]:
            raise RuntimeError(f"The {state} table's rows are not the expected ones: {found}.")

    table = tables / "merge-on-read"
    copy_for("load")
    figures.add_runs(OURS, "load", [measure(steps.load, work.folder, table, work.dataset.contract)])
    figures.add_size(OURS, "loaded", steps.size_mb(table))
    figures.add_size(OURS, "index", steps.size_mb(table / layout.KEYS))
    cold, one_row = (steps.clone(table, tables / name) for name in ("cold", "one-row"))

    copy_for("upsert", "first_upsert")
    figures.add_runs(OURS, "upsert", in_new_process(steps.warm_upserts, table, work.batches))
    figures.add_size(OURS, "unmerged", steps.size_mb(table))
    figures.add_runs(OURS, "first_upsert", [in_new_process(steps.first_upsert, cold, each) for each in work.batches])
    figures.add_runs(OURS, "one_row", in_new_process(steps.warm_upserts, one_row, work.single_rows))
    if in_new_process(_count_single_rows, one_row) != len(work.single_rows):
        raise RuntimeError("A one-row commit is not in the table.")

    figures.add_runs(LIMIT, "read", in_new_process(warm, READS, steps.bare_read, work.folder))
    figures.add_runs(OURS, "read", in_new_process(warm, READS, steps.read, table))
    # This checks the unmerged read and the new processes. The other table is checked once it is compacted.
    check(cold, "unmerged", work.batches)

    copy_for("compaction")
    figures.add_runs(OURS, "compaction", [measure(steps.compact, table)])
    check(table, "compacted", work.batches)
    for done in (table, cold, one_row):
        shutil.rmtree(done)

    table, batches = tables / "copy-on-write", work.copy_on_write_batches
    in_new_process(steps.load, work.folder, table, {"type": "copy_on_write", **work.dataset.contract})
    copy_for("copy_on_write")
    figures.add_runs(OURS, "copy_on_write", in_new_process(steps.warm_upserts, table, batches))
    check(table, "copy-on-write", batches)
    shutil.rmtree(table)
