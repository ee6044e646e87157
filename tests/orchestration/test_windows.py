from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import dagster as dg
import pytest
from dagster._core.storage.tags import SCHEDULED_EXECUTION_TIME_TAG
from dagster._utils.schedules import schedule_execution_time_iterator

from dagster_lakewright import build_definitions
from dagster_lakewright.local.runs import RunFailedError
from dagster_lakewright.workspace import definitions_of
from lakewright.control.leases import TableLeases
from lakewright.project import Project
from tests.orchestration.shop import RARELY, Shop

STEPS = ("stop_writers", "run_services", "restart_writers")


@pytest.fixture
def changed(loaded):
    for table, key in (("customers", 7), ("orders", 1)):
        loaded.change(table, "1.csv", (key, 2, "changed"))
        loaded.ingest(table)
    return loaded


def steps(instance, run_id, kind=dg.DagsterEventType.STEP_SUCCESS):
    return [entry.step_key for entry in instance.all_logs(run_id, of_type=kind)]


def test_a_table_is_stopped_served_and_restarted_before_the_next_is_stopped(changed, runs):
    run = runs.window("nightly")

    turns = [f"{step}[{table}]" for table in ("1_customers", "2_orders") for step in STEPS]
    assert steps(runs.instance, run.run_id) == ["plan", *turns]
    (record,) = runs.instance.fetch_observations(dg.AssetKey("orders"), limit=10).records
    assert record.asset_observation.metadata["compact_instant"].value == changed.instants("orders")[-1]
    assert runs.instance.get_latest_materialization_event(dg.AssetKey("orders")) is None
    with Project.open(changed.file) as project:
        assert [(each.outcome, each.dagster_run_id) for each in project.window_runs("nightly")] == [
            ("succeeded", run.run_id)
        ]
        assert project.live_runs() == set()


def test_tables_with_no_work_get_no_step_and_none_is_created(shop, runs):
    assert steps(runs.instance, runs.window("nightly").run_id) == ["plan"]
    assert runs.clean().totals == {}
    assert not (shop.folder / "lake").exists()


@pytest.mark.slow
def test_a_window_that_does_not_pause_has_one_step_for_a_table(changed, runs):
    changed.configure(windows={"nightly": {"cron": RARELY, "services": "compact", "pause_writers": False}})

    result = definitions_of(changed.file).resolve_job_def("nightly").execute_in_process(instance=runs.instance)

    assert steps(runs.instance, result.run_id) == ["plan", "run_services[1_customers]", "run_services[2_orders]"]


@pytest.mark.slow
def test_a_failed_table_is_resumed_and_alerted_and_re_execution_pauses_it_again(changed, runs):
    repair = changed.damage_logs("customers")

    with pytest.raises(RunFailedError, match=r"run_services\[1_customers\]"):
        runs.window("nightly")

    assert changed.paused_by("customers") is None
    assert changed.rows("orders", "read_optimized")[0] == (1, 2, "changed")
    (failed,) = runs.instance.get_runs()
    assert [(each.subject, each.table, each.run_id) for each in changed.alerts()] == [
        ("job nightly", "customers", failed.run_id)
    ]

    repair()
    job = dg.build_reconstructable_job("tests.orchestration.shop", "job_of", (str(changed.file), "nightly"))
    options = dg.ReexecutionOptions.from_failure(failed.run_id, runs.instance)
    with dg.execute_job(job, runs.instance, reexecution_options=options, raise_on_error=True) as again:
        assert steps(runs.instance, again.run_id) == ["run_services[1_customers]", "restart_writers[1_customers]"]
    assert "Pausing the writers" in [entry.user_message for entry in runs.instance.all_logs(again.run_id)]
    assert changed.rows("customers", "read_optimized") == [(7, 2, "changed")]
    assert (changed.paused_by("customers"), changed.alerts()) == (None, [])


@pytest.mark.slow
def test_a_fault_of_storage_is_retried_after_the_other_tables(changed, runs):
    changed.configure(windows={"nightly": {"cron": RARELY, "services": "compact", "retries": 1}})
    changed.refuse_writes("customers")

    with pytest.raises(RunFailedError):
        runs.window("nightly")

    (run,) = runs.instance.get_runs()
    assert steps(runs.instance, run.run_id, dg.DagsterEventType.STEP_RESTARTED) == ["run_services[1_customers]"]
    assert changed.rows("orders", "read_optimized")[0] == (1, 2, "changed")


def scheduled(shop, instance, ago):
    job, due = definitions_of(shop.file).resolve_job_def("nightly"), datetime.now(UTC) - ago
    return job.execute_in_process(instance=instance, tags={SCHEDULED_EXECUTION_TIME_TAG: due.isoformat()}), due


@pytest.mark.slow
def test_a_window_that_begins_late_ends_its_duration_after_it_was_due(changed, instance, monkeypatch):
    deadlines, paused = set(), TableLeases.paused

    def noting(leases, activity, deadline, *others, **options):
        deadlines.add(deadline)
        return paused(leases, activity, deadline, *others, **options)

    monkeypatch.setattr(TableLeases, "paused", noting)

    _, due = scheduled(changed, instance, ago=timedelta(hours=3))

    assert deadlines == {due + timedelta(hours=4)}


@pytest.mark.slow
def test_a_window_that_is_over_before_it_begins_touches_nothing_and_counts_as_not_run(changed, instance):
    result, _ = scheduled(changed, instance, ago=timedelta(hours=5))

    assert steps(instance, result.run_id) == ["plan"]
    assert changed.rows("orders", "read_optimized")[0] == (1, 1, "new")
    with Project.open(changed.file) as project:
        assert project.window_runs("nightly") == []


@pytest.mark.parametrize(
    ("since", "starts"),
    [
        ("2026-03-28", ["03-28 02:30 +0100", "03-29 03:00 +0200", "03-30 02:30 +0200"]),
        ("2026-10-24", ["10-24 02:30 +0200", "10-25 02:30 +0100", "10-26 02:30 +0100"]),
    ],
)
def test_a_window_starts_once_on_the_nights_when_the_clocks_change(tmp_path, since, starts):
    shop = Shop(tmp_path, windows={"nightly": {"cron": "30 2 * * *", "timezone": "Europe/Paris"}})
    schedule = build_definitions(shop.file).resolve_schedule_def("nightly")
    start = datetime.fromisoformat(since).replace(tzinfo=ZoneInfo("Europe/Paris")).timestamp()

    ticks = schedule_execution_time_iterator(start, schedule.cron_schedule, schedule.execution_timezone)

    assert [f"{next(ticks):%m-%d %H:%M %z}" for _ in starts] == starts
