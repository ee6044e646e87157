from datetime import timedelta

import dagster as dg
import pytest

from dagster_lakewright.local.runs import LocalRuns, RunFailedError, run_all_jobs
from dagster_lakewright.workspace import definitions_of
from lakewright.monitoring import schedules
from lakewright.project import Project
from tests.orchestration.shop import Shop, job_of


def commits(runs, table):
    records = runs.instance.fetch_materializations(dg.AssetKey(table), limit=100, ascending=True).records
    return [{name: entry.value for name, entry in r.asset_materialization.metadata.items()} for r in records]


def test_all_jobs_take_a_project_from_its_files_to_compacted_tables(shop):
    shop.change("orders", "1.csv", (1, 2, "paid"), (4, 1, "new"))

    finished = run_all_jobs(shop.file)

    assert [run.title for run in finished] == ["load orders", "load customers", "ingest", "window nightly", "clean"]
    assert shop.rows("orders", "read_optimized") == [(1, 2, "paid"), (2, 1, "new"), (3, 1, "new"), (4, 1, "new")]
    assert finished[3].totals["compact_log_files"] == 1
    with Project.open(shop.file) as project:
        assert {entry.dagster_run_id for entry in project.runs("customers")} >= {finished[1].run_id, finished[4].run_id}


@pytest.mark.slow
def test_several_chunks_load_in_one_commit_and_a_repeat_changes_nothing(shop, runs):
    first, repeat = runs.load("orders"), runs.load("orders")

    assert (first.commits, repeat.commits) == (1, 0)
    assert len(shop.instants("orders")) == len(commits(runs, "orders")) == 1
    assert len(runs.instance.get_materialized_partitions(dg.AssetKey(["orders", "initial_load"]))) == 2


@pytest.mark.slow
def test_a_bad_chunk_fails_alone(shop, runs):
    shop.export("orders", "a2.csv").write_text("number,seq,status\n9,1,no key column\n")

    with pytest.raises(RunFailedError, match=r"a2\.csv"):
        runs.load("orders")

    loaded = runs.instance.get_materialized_partitions(dg.AssetKey(["orders", "initial_load"]))
    assert loaded == {"exports/orders/a.csv", "exports/orders/b.csv"}
    assert len(shop.rows("orders")) == 3


def test_each_commit_is_a_materialization_with_its_instant_rows_and_bytes(shop, runs):
    runs.load("orders")
    shop.change("orders", "1.csv", (1, 2, "paid"), (2, 2, "paid"), (4, 1, "new"))

    runs.ingest()

    load, change = commits(runs, "orders")
    assert [load["instant"], change["instant"]] == shop.instants("orders")
    assert (load["rows_inserted"], change["rows_inserted"], change["rows_updated"]) == (3, 1, 2)
    assert (change["rows"], change["lag"], change["log_files"], change["seconds"] > 0) == (3, 0, 1, True)
    assert [(column.name, column.type) for column in change["dagster/column_schema"].columns] == [
        ("id", "int64"),
        ("seq", "int64"),
        ("status", "string"),
    ]
    with Project.open(shop.file) as project:
        summaries = [instant.summary for instant in project.table("orders").history(summaries=True)]
    assert [load["bytes_written"], change["bytes_written"]] == [summary.bytes_written for summary in summaries]


@pytest.mark.slow
def test_one_run_that_commits_twice_has_two_materializations(tmp_path):
    shop = Shop(tmp_path, tables=())
    sources = {name: {"files": f"changes/{name}/*.csv"} for name in ("east", "west")}
    shop.configure(tables={"orders": {"sources": sources}})
    shop.change("east", "1.csv", (1, 1, "new"))
    shop.change("west", "1.csv", (2, 1, "new"))

    with LocalRuns.open(shop.file) as runs:
        runs.ingest()

        assert [commit["source"] for commit in commits(runs, "orders")] in (["east", "west"], ["west", "east"])


@pytest.mark.slow
def test_the_scheduled_ingest_leaves_constant_tables_to_their_pool_s_bounded_run(shop, instance):
    tables = {name: {"sources": {"drops": {"files": f"changes/{name}/*.csv"}}} for name in ("slow", "hot", "broken")}
    for name in ("hot", "broken"):
        tables[name]["workload"] = "constant"
    shop.configure(tables=tables, pools={"default": {"run_for": "1s"}})
    for name in tables:
        shop.change(name, "1.csv", ("" if name == "broken" else 1, 1, "new"))

    def materialized(job):
        run_id = job_of(shop.file, job).execute_in_process(instance=instance).run_id
        entries = instance.all_logs(run_id, of_type=dg.DagsterEventType.ASSET_MATERIALIZATION)
        return [entry.asset_materialization.asset_key.path[0] for entry in entries]

    assert materialized("ingest") == ["slow"]
    assert materialized("stream_default") == ["hot"]
    assert [(alert.subject, alert.table) for alert in shop.alerts()] == [("job stream_default", "broken")]


@pytest.mark.slow
def test_materializing_tables_by_hand_shows_only_the_one_that_failed_as_failed(loaded, instance):
    loaded.change("customers", "bad.csv", ("", 2, "no key"))
    job = definitions_of(loaded.file).resolve_implicit_global_asset_job_def()

    keys = [dg.AssetKey("orders"), dg.AssetKey("customers")]
    result = job.execute_in_process(instance=instance, asset_selection=keys, raise_on_error=False)

    assert not result.success
    assert [event.asset_key for event in result.get_asset_materialization_events()] == keys[:1]


@pytest.mark.slow
def test_each_run_reads_the_project_file_afresh(loaded, runs):
    runs.clean()
    loaded.configure(cleaning={"retain": "soon"})

    with pytest.raises(RunFailedError, match=r"cleaning\.retain"):
        runs.clean()


def test_an_ingest_with_nothing_new_succeeds_and_materializes_nothing(loaded, runs):
    run = runs.ingest()

    assert runs.instance.get_run_by_id(run.run_id).is_success
    assert commits(runs, "orders") == []


@pytest.mark.slow
def test_a_table_that_fails_to_ingest_spares_the_others(loaded, runs):
    loaded.change("customers", "bad.csv", ("", 2, "no key"))
    loaded.change("orders", "1.csv", (1, 2, "paid"))

    with pytest.raises(RunFailedError, match=r"ingest: customers: "):
        runs.ingest()

    assert loaded.rows("orders")[0] == (1, 2, "paid")


@pytest.mark.slow
def test_an_ingest_leaves_a_paused_table_to_the_next_run_once_that_is_due(loaded, runs, monkeypatch):
    monkeypatch.setattr(schedules, "firings", lambda cron, zone, now: iter([now + timedelta(seconds=0.1)]))
    for table in ("orders", "customers"):
        loaded.change(table, "1.csv", (9, 1, "new"))

    with Project.open(loaded.file) as project, project.paused("orders", "a long window"):
        runs.ingest()

    assert [(9, 1, "new") in loaded.rows(table) for table in ("orders", "customers")] == [False, True]


@pytest.mark.slow
def test_the_control_database_s_password_is_nowhere_in_dagster_s_storage(shop, monkeypatch):
    monkeypatch.setenv("CONTROL", "nosuchdatabase://operator:hunter2@127.0.0.1/control")
    shop.configure(control="${CONTROL}")

    with LocalRuns.open(shop.file) as runs, pytest.raises(RunFailedError, match="control"):
        runs.ingest()

    stored = b"".join(path.read_bytes() for path in (shop.folder / ".lakewright").rglob("*") if path.is_file())
    assert b"STEP_FAILURE" in stored
    assert b"hunter2" not in stored


def test_a_bad_line_reaches_neither_dagsters_log_nor_the_control_database(loaded, runs):
    loaded.change("orders", "bad.csv", (1, 2, '"4111-1111'))

    with pytest.raises(RunFailedError, match=r"bad\.csv: line 2 has a quote that is not closed") as failure:
        runs.ingest()

    log = "".join(str(entry) for run in runs.instance.get_runs() for entry in runs.instance.all_logs(run.run_id))
    control = b"".join(file.read_bytes() for file in loaded.file.parent.rglob("control.db*"))
    for stored in (str(failure.value), log, control.decode(errors="ignore")):
        assert "quote that is not closed" in stored
        assert "4111-1111" not in stored
