"""The benchmarks' checks and verdicts, on a few thousand rows. No time is asserted."""

import importlib
import pkgutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import benchmarks
from benchmarks import measuring, orders, steps
from benchmarks.expected import expected_rows, expected_rows_of_large, rows_of
from benchmarks.peers import ours
from benchmarks.peers.figures import DELTA, LIMIT, OURS, SPARK_BUCKET, SPARK_DEFAULT, STEPS, Figures
from benchmarks.peers.report import print_report
from benchmarks.peers.work import Work
from benchmarks.workload import load_files


@pytest.fixture
def work(tmp_path):
    orders.write(tmp_path / "workload", 2000, 2, 400, seed=7)
    work = Work(tmp_path)
    work.write_single_rows()
    return work


@pytest.fixture
def in_this_process(monkeypatch):
    for module in (measuring, ours):
        monkeypatch.setattr(module, "in_new_process", lambda step, *arguments: step(*arguments))
    monkeypatch.setattr(measuring, "CORES", pa.cpu_count())
    monkeypatch.setattr(ours, "READS", 1)
    monkeypatch.setattr(ours, "STARTS", 1)


def test_every_benchmark_imports():
    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__, "benchmarks.")]

    assert len([importlib.import_module(name) for name in names]) > 10


def test_ranking_only_the_changed_keys_gives_the_expected_rows(work):
    workload = work.folder / "workload"

    assert expected_rows_of_large(workload) == expected_rows(workload) == expected_rows(workload, batches=2)
    assert expected_rows(workload) != expected_rows(workload, batches=1)


def test_a_wrong_value_a_lost_row_and_a_doubled_row_are_counted(work):
    loaded = f"FROM {rows_of(load_files(work.folder))}"
    key = pq.read_table(load_files(work.folder)[0])["order_id"][5]
    changed = f"SELECT * REPLACE (if(order_id = '{key}', 99, quantity) AS quantity) {loaded}"

    assert work.compare(0, loaded) == {"rows": 2000, "extra": 0, "missing": 0}
    assert work.compare(0, changed) == {"rows": 2000, "extra": 1, "missing": 1}
    assert work.compare(0, f"{loaded} LIMIT 1999") == {"rows": 1999, "extra": 0, "missing": 1}
    assert work.compare(0, f"{loaded} UNION ALL ({loaded} LIMIT 1)") == {"rows": 2001, "extra": 1, "missing": 0}


@pytest.mark.slow
@pytest.mark.usefixtures("in_this_process")
def test_our_run_saves_every_step(work):
    ours.run(work, work.folder, Figures(work.folder / "figures.json"))

    saved = Figures.read(work.folder / "figures.json")
    assert set(saved.runs[OURS]) == {*STEPS, "start_up"}
    assert set(saved.runs[LIMIT]) == set(saved.runs[OURS]) - {"one_row"}
    assert set(saved.rows[OURS]) == {"unmerged", "compacted", "copy-on-write"}


@pytest.mark.slow
@pytest.mark.usefixtures("in_this_process")
def test_our_run_fails_if_a_batch_is_lost(work, monkeypatch):
    monkeypatch.setattr(steps, "first_upsert", lambda table, batch: 1.0)

    with pytest.raises(RuntimeError, match="not the expected ones"):
        ours.run(work, work.folder, Figures(None))


def test_targets_count_sparks_better_index(capsys):
    figures = Figures(None)
    figures.add_runs(OURS, "upsert", [measuring.Measure(seconds, 0, 400 * seconds) for seconds in (0.5, 1, 3)])
    for engine, seconds in {LIMIT: 20, SPARK_DEFAULT: 70, SPARK_BUCKET: 16, DELTA: 25}.items():
        figures.add_runs(engine, "upsert", [seconds])

    print_report(figures)

    verdicts = "0.050 (0.05: met) | 16.0 (30: **MISSED**) | 25.0 (20: met) | 1,200 (1,000: **MISSED**)"
    assert verdicts in capsys.readouterr().out
