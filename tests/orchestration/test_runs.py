import dagster as dg
import pytest

from dagster_lakewright.local.runs import LocalRuns, RunFailedError, run_all_jobs
from lakewright.project import Project
from tests.orchestration.shop import Shop


def commits(runs, table):
    records = runs.instance.fetch_materializations(dg.AssetKey(table), limit=100, ascending=True).records
    return [{name: entry.value for name, entry in r.asset_materialization.metadata.items()} for r in records]


def test_all_jobs_take_a_project_from_its_files_to_compacted_tables(shop):
    shop.change("orders", "1.csv", (1, 2, "paid"), (4, 1, "new"))

    finished = run_all_jobs(shop.file)

    assert [run.title for run in finished] == ["load orders", "load customers", "ingest", "window nightly", "clean"]
    assert shop.rows("orders", "read_optimized") == [(1, 2, "paid"), (2, 1, "new"), (3, 1, "new"), (4, 1, "new")]
    assert finished[3].totals["log_files_compacted"] == 1
    with Project.open(shop.file) as project:
        assert {entry.dagster_run_id for entry in project.runs("customers")} >= {finished[1].run_id, finished[3].run_id}


def test_several_chunks_load_in_one_commit_and_a_repeat_changes_nothing(shop, runs):
    first, repeat = runs.load("orders"), runs.load("orders")

    assert (first.commits, repeat.commits) == (1, 0)
    assert len(shop.instants("orders")) == len(commits(runs, "orders")) == 1
    assert len(runs.instance.get_materialized_partitions(dg.AssetKey(["orders", "initial_load"]))) == 2


def test_each_commit_is_a_materialization_with_its_instant_rows_and_bytes(shop, runs):
    runs.load("orders")
    shop.change("orders", "1.csv", (1, 2, "paid"), (2, 2, "paid"), (4, 1, "new"))

    runs.ingest()

    load, change = commits(runs, "orders")
    assert [load["instant"], change["instant"]] == shop.instants("orders")
    assert (load["rows_inserted"], change["rows_inserted"], change["rows_updated"]) == (3, 1, 2)
    with Project.open(shop.file) as project:
        summaries = [instant.summary for instant in project.table("orders").history(summaries=True)]
    assert [load["bytes_written"], change["bytes_written"]] == [summary.bytes_written for summary in summaries]


def test_one_run_that_commits_twice_has_two_materializations(tmp_path):
    shop = Shop(tmp_path, tables=())
    sources = {name: {"files": f"changes/{name}/*.csv"} for name in ("east", "west")}
    shop.configure(tables={"orders": {"sources": sources}})
    shop.change("east", "1.csv", (1, 1, "new"))
    shop.change("west", "1.csv", (2, 1, "new"))

    with LocalRuns.open(shop.file) as runs:
        runs.ingest()

        assert [commit["source"] for commit in commits(runs, "orders")] == ["east", "west"]


def test_an_ingest_that_comes_before_the_load_shows_the_chunks_it_took(shop, runs):
    shop.change("orders", "1.csv", (1, 2, "paid"))

    runs.ingest()

    assert [commit["source"] for commit in commits(runs, "orders")] == ["initial_load", "drops"]
    chunks = runs.instance.get_materialized_partitions(dg.AssetKey(["orders", "initial_load"]))
    assert chunks == {"exports/orders/a.csv", "exports/orders/b.csv"}


def test_each_run_reads_the_project_file_afresh(loaded, runs):
    runs.clean()
    loaded.configure(cleaning={"retain": "soon"})

    with pytest.raises(RunFailedError, match=r"cleaning\.retain"):
        runs.clean()


def test_an_ingest_with_nothing_new_succeeds_and_materializes_nothing(loaded, runs):
    run = runs.ingest()

    assert runs.instance.get_run_by_id(run.run_id).is_success
    assert commits(runs, "orders") == []


def test_a_table_that_fails_to_ingest_spares_the_others(loaded, runs):
    loaded.change("customers", "bad.csv", ("", 2, "no key"))
    loaded.change("orders", "1.csv", (1, 2, "paid"))

    with pytest.raises(RunFailedError, match=r"ingest__customers: .*'id'"):
        runs.ingest()

    assert loaded.rows("orders")[0] == (1, 2, "paid")


def test_a_table_that_fails_in_a_window_is_resumed_and_spares_the_others(loaded, runs):
    for table, key in (("customers", 7), ("orders", 1)):
        loaded.change(table, "1.csv", (key, 2, "changed"))
        loaded.ingest(table)
    loaded.damage_logs("customers")

    with pytest.raises(RunFailedError, match="nightly__customers"):
        runs.window("nightly")

    assert loaded.paused_by("customers") is None
    assert loaded.rows("orders", "read_optimized")[0] == (1, 2, "changed")


def test_maintenance_is_observed_on_the_table_and_is_no_materialization(loaded, runs):
    loaded.change("orders", "1.csv", (1, 2, "paid"))
    loaded.ingest("orders")

    runs.window("nightly")

    (record,) = runs.instance.fetch_observations(dg.AssetKey("orders"), limit=10).records
    assert record.asset_observation.metadata["compaction_instant"].value == loaded.instants("orders")[-1]
    assert commits(runs, "orders") == []


def test_maintenance_before_any_table_exists_succeeds_and_creates_none(shop, runs):
    assert runs.window("nightly").totals == runs.clean().totals == {}
    assert not (shop.folder / "lake").exists()


def test_the_control_database_s_password_is_nowhere_in_dagster_s_storage(shop, monkeypatch):
    monkeypatch.setenv("CONTROL", "nosuchdatabase://operator:hunter2@127.0.0.1/control")
    shop.configure(control="${CONTROL}")

    with LocalRuns.open(shop.file) as runs, pytest.raises(RunFailedError, match="control"):
        runs.ingest()

    stored = b"".join(path.read_bytes() for path in (shop.folder / ".lakewright").rglob("*") if path.is_file())
    assert b"ingest__orders" in stored
    assert b"hunter2" not in stored
