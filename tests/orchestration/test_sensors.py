import time
from datetime import timedelta
from itertools import islice, takewhile
from types import SimpleNamespace

import dagster as dg
import pytest

from dagster_lakewright import LakewrightTranslator, build_definitions, event_budget, ingestion
from dagster_lakewright.fleet import Fleet
from dagster_lakewright.jobs import services, tables
from dagster_lakewright.local.runs import RunFailedError
from dagster_lakewright.sensors import build_chunk_sensor
from lakewright.config.project import load_project
from lakewright.project import Project
from tests.monitoring.webhook import Webhook
from tests.orchestration.shop import DEFAULTS, Shop


@pytest.fixture
def tick(shop, instance):
    """Evaluate a sensor and record its events, as the daemon does."""
    cursors = {}

    def tick(sensor):
        definitions = build_definitions(shop.file)
        sensor = definitions.resolve_sensor_def(sensor) if isinstance(sensor, str) else sensor
        options = {"resources": definitions.resources, "definitions": definitions}
        with dg.build_sensor_context(instance, cursors.get(sensor.name), **options) as context:
            result = sensor.evaluate_tick(context)
        cursors[sensor.name] = result.cursor
        for event in result.asset_events:
            instance.report_runless_asset_event(event)
        return result

    return tick


@pytest.fixture
def later(monkeypatch):
    """Let the sensors see so many more seconds pass."""
    return lambda seconds, now=time.time: monkeypatch.setattr(time, "time", lambda: now() + seconds)


def changes(result):
    return {(each.asset_key.path[0], each.check_name): each.passed for each in result.asset_events}


def launch(shop, instance, request, job):
    job = build_definitions(shop.file).resolve_job_def(job)
    return job.execute_in_process(request.run_config, instance=instance, tags=request.tags)


def started(shop, instance, job):
    """A run that Dagster shows as started, and that has no process."""
    job = build_definitions(shop.file).resolve_job_def(job)
    run = instance.create_run_for_job(job, tags=job.run_tags)
    instance.report_dagster_event(dg.DagsterEvent(dg.DagsterEventType.RUN_START.value, job.name), run.run_id)
    return run


@pytest.mark.slow
def test_a_dead_writer_s_instant_turns_the_check_red_is_rolled_back_and_is_alerted(loaded, instance, tick):
    with Webhook() as hook:
        loaded.configure(alerts={"notify": hook.url})
        assert list(changes(tick("table_checks")).values()) == [True] * 20
        assert (changes(tick("table_checks")), tick("dead_instants").run_requests) == ({}, [])

        instant = loaded.plant_inflight("orders")
        result = tick("table_checks")
        assert changes(result) == {("orders", "stuck_instant"): False}
        assert instant in result.asset_events[0].description
        tick("alerts")

        (request,) = tick("dead_instants").run_requests
        launch(loaded, instance, request, "rollback")
        assert tick("dead_instants").run_requests == [], "the last look at the table came before the rollback"
        assert changes(tick("table_checks")) == {("orders", "stuck_instant"): True}
        tick("alerts")

    assert [instant in each["message"] for each in hook.messages if "rolled back" in each["title"]] == [True]
    assert "stuck instant" in hook.titles[0]
    with Project.open(loaded.file) as project:
        assert project.runs("orders")[-1].reason == "the sensor dead_instants found it due"


@pytest.mark.slow
def test_results_are_reported_again_when_a_later_commit_would_hide_them(loaded, runs, tick):
    tick("table_checks")
    loaded.change("orders", "1.csv", (4, 1, "new"))

    runs.ingest()

    assert {table for table, _ in changes(tick("table_checks"))} == {"orders"}


@pytest.mark.slow
def test_a_stream_shows_its_results_again_once_another_s_have_replaced_them(loaded, instance, tick, monkeypatch):
    tick("table_checks")
    context = SimpleNamespace(instance=instance, run=started(loaded, instance, "ingest"))
    monkeypatch.setattr(ingestion.checks, "seconds_between_sweeps", lambda fleet: 0.001)
    with Project.open(loaded.file) as project:
        fleet = Fleet(project.config, LakewrightTranslator())
        results, deadline = ingestion._check_results(context, fleet, project, {"orders"}), time.monotonic() + 120
        results = filter(None, takewhile(lambda _: time.monotonic() < deadline, results))
        shown = list(islice(results, len(project.table_config("orders").checks)))
        for result in shown:
            ingestion._store(context, result)

        instance.report_runless_asset_event(shown[2])

        assert next(results) == shown[2]


@pytest.mark.slow
def test_a_stream_with_no_budget_left_still_shows_a_red_check_at_once(loaded, instance, tick, monkeypatch):
    loaded.plant_inflight("orders")
    tick("table_checks")
    monkeypatch.setattr(event_budget, "BURST", 0)
    context = SimpleNamespace(instance=instance, run=started(loaded, instance, "ingest"))
    monkeypatch.setattr(ingestion.checks, "seconds_between_sweeps", lambda fleet: 0.001)
    with Project.open(loaded.file) as project:
        results = ingestion._check_results(context, Fleet(project.config, LakewrightTranslator()), project, {"orders"})
        first = next(filter(None, islice(results, 10**6)))

    assert (first.check_name, first.passed) == ("stuck_instant", False)


def test_a_broken_table_turns_red_with_its_error_as_text_and_does_not_stop_the_rest(loaded, tick):
    (loaded.folder / "lake" / "customers" / ".hoodie" / "hoodie.properties").write_bytes(b"\xff\x00 not properties")

    result = tick("table_checks")

    (red,) = (each for each in result.asset_events if not each.passed)
    assert (red.asset_key.path, red.check_name) == (["customers"], "reachable")
    assert all(line.startswith("    ") for line in red.description.splitlines())
    assert changes(result)["orders", "reachable"]


def test_a_service_starts_when_a_table_s_health_calls_for_it(loaded, instance, tick):
    loaded.configure(defaults=DEFAULTS | {"compact_after_commits": 2})
    for seq, expected in ((2, 0), (3, 1)):
        loaded.change("orders", f"{seq}.csv", (1, seq, "paid"))
        loaded.ingest("orders")
        tick("table_checks")
        requests = tick("due_services").run_requests
        assert len(requests) == expected

    launch(loaded, instance, requests[0], "maintain")

    assert loaded.rows("orders", "read_optimized")[0] == (1, 3, "paid")
    with Project.open(loaded.file) as project:
        assert project.runs("orders")[-1].reason == "1 slice past `compact_after_commits`"


@pytest.mark.slow
def test_many_due_tables_share_steps_and_one_s_failure_spares_its_neighbours(tmp_path, instance, monkeypatch):
    for module in (services, tables):
        monkeypatch.setattr(module, "TABLES_PER_GROUP", 2)
    shop = Shop(tmp_path, "abc", defaults=DEFAULTS | {"compact_after_commits": 1})
    for table in "abc":
        for seq in (1, 2):
            shop.change(table, f"{seq}.csv", (1, seq, "paid"))
            shop.ingest(table)
    shop.damage_logs("a")
    config = {"ops": {"maintain": {"config": {"tables": ["a", "b", "c"], "services": ["compact"]}}}}
    job = build_definitions(shop.file).resolve_job_def("maintain")

    run = job.execute_in_process(config, instance=instance, tags={services.REASON_TAG: "due"}, raise_on_error=False)

    assert run.get_failed_step_keys() == {"maintain[1_to_2]"}
    assert [shop.rows(table, "read_optimized") for table in "bc"] == [[(1, 2, "paid")]] * 2
    assert [alert.table for alert in shop.alerts()] == ["a"]


@pytest.mark.slow
def test_the_alert_of_a_failed_service_clears_once_the_table_no_longer_needs_it(loaded, tick):
    loaded.configure(defaults=DEFAULTS | {"compact_after_commits": 1})
    for table in ("orders", "customers"):
        loaded.change(table, "1.csv", (1, 2, "paid"), (7, 2, "paid"))
        loaded.ingest(table)

    def alerted_after_compacting(table):
        with Project.open(loaded.file) as project:
            project.upkeep(table).auto()
        tick("table_checks")
        tick("due_services")
        return {alert.table for alert in loaded.alerts()}

    with Project.open(loaded.file) as project:
        for table in ("orders", "customers", None):
            project.monitor.run_failed("maintain", "The disk was full.", table=table)

    assert alerted_after_compacting("orders") == {"customers", None}
    assert alerted_after_compacting("customers") == set()


@pytest.mark.slow
def test_the_sensor_does_not_cluster_a_table_that_was_clustered_within_the_hour(loaded, runs, tick):
    runs.job("cluster", tables=["orders"])
    loaded.configure(defaults=DEFAULTS | {"sort_by": "status"})
    tick("table_checks")

    (request,) = tick("due_services").run_requests

    assert request.run_config["ops"]["maintain"]["config"]["tables"] == ["customers"]


@pytest.mark.slow
def test_each_pool_has_one_stream_and_one_whose_process_is_gone_is_replaced(shop, instance, tick, later):
    constant = {"workload": "constant", "sources": {"drops": {"files": "changes/*.csv"}}}
    shop.configure(tables={"a": constant, "b": constant | {"pool": "hot"}}, pools={"hot": {}, "unused": {}})

    def wanted():
        return [request.job_name for request in tick("keep_streaming").run_requests]

    assert wanted() == ["stream_default", "stream_hot"]
    alive, dead = started(shop, instance, "stream_default"), started(shop, instance, "stream_hot")
    (shop.folder / "other").mkdir()
    strangers = started(Shop(shop.folder / "other"), instance, "ingest")
    assert wanted() == []

    with Project.open(shop.file, alive.run_id) as project, project.present():
        later(60)
        tick("dead_runs")
        assert wanted() == [], "one silent tick proves nothing"
        tick("dead_runs")

    assert wanted() == ["stream_hot"]
    assert [instance.get_run_by_id(run.run_id).is_failure for run in (alive, dead, strangers)] == [False, True, False]


@pytest.mark.slow
def test_a_failed_run_is_alerted_once_and_cleared_by_the_next_that_succeeds(loaded, runs, instance, tick):
    killed = started(loaded, instance, "clean")
    instance.report_run_failed(killed, "Its process was killed.")
    bad = loaded.change("orders", "bad.csv", ("", 2, "no key"))
    with pytest.raises(RunFailedError, match="orders"):
        runs.ingest()

    tick("alerts")

    alerts = {(each.subject, each.table): each for each in loaded.alerts()}
    assert alerts.keys() == {("job ingest", "orders"), ("job clean", None)}
    assert (alerts["job clean", None].cause, alerts["job clean", None].run_id) == (
        "Its process was killed.",
        killed.run_id,
    )
    bad.unlink()
    runs.ingest()
    runs.clean()
    tick("alerts")
    assert loaded.alerts() == []


def test_partitions_follow_the_files_of_the_initial_load(shop, instance, tick):
    def files():
        return [key.rpartition("/")[2] for key in instance.get_dynamic_partitions("orders_load_chunks")]

    tick("load_chunks")
    assert files() == ["a.csv", "b.csv"]

    shop.export("orders", "c.csv", (4, 1, "new"))
    (shop.folder / "exports" / "orders" / "a.csv").unlink()
    (shop.folder / "exports" / "customers" / "a.csv").unlink()
    tick("load_chunks")
    assert files() == ["b.csv", "c.csv"]


def test_a_tick_that_runs_out_of_time_leaves_the_other_tables_to_the_next(shop, tick):
    fleet = Fleet(load_project(shop.file), LakewrightTranslator())
    sensor = build_chunk_sensor(fleet, ["orders", "customers"], budget=timedelta(0))

    assert [tick(sensor).cursor for _ in range(3)] == ["customers", "orders", "customers"]
