import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta

import pytest

from lakewright.errors import BusyError, ClusterError, CorruptTableError, RetryableError, StorageError
from lakewright.project import Project
from tests.control.clocks import wait_until
from tests.project.shop import fill, statuses

# The project's clock is asked the time just before the commit, to verify the pause.
WINDOW_THAT_DIES_BEFORE_ITS_COMMIT = """
import os, signal, sys
from pathlib import Path
from lakewright.clock import Clock
from lakewright.project import Project

class Fatal(Clock):
    def now(self):
        if len(list(Path(sys.argv[1]).parent.glob("lake/orders/*.parquet"))) > 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().now()

Project.open(sys.argv[1], clock=Fatal()).run_window("nightly")
"""


def nightly(shop, clock, settings=None, **window):
    shop.configure(windows={"nightly": {"cron": "0 0 * * *", "duration": "1h", **window}}, **settings or {})
    return Project.open(shop.file, clock=clock)


def compaction_of_orders(report):
    return report.tables[0].reports["compact"]


def test_a_window_compacts_while_the_table_is_paused_and_resumes_it_before_the_next(shop, project):
    fill(shop, project)
    steps = []

    report = project.run_window("nightly", lambda step: steps.append((step, *project.pauses(["orders", "returns"]))))

    first, second = steps[1][0].partition(":")[0], steps[4][0].partition(":")[0]
    assert steps[1:] == [
        step
        for table in (first, second)
        for step in [
            (f"{table}: Pausing the writers",),
            (f"{table}: Running compact: window 'nightly' names it", table),
            (f"{table}: Resumed the writers",),
        ]
    ]
    assert compaction_of_orders(report).slices == 1
    assert statuses(project.table("orders"), view="read_optimized") == {"a": "paid", "b": "created"}
    assert [(run.outcome, run.counts["tables"]) for run in project.window_runs("nightly")] == [("succeeded", 2)]


def test_an_ingest_that_starts_during_a_window_commits_after_it(shop, project):
    fill(shop, project)
    shop.drop("orders", "b,2,paid")
    waits, ingests = [], []

    with Project.open(shop.file) as writer, ThreadPoolExecutor(1) as pool:

        def start_the_ingest(step):
            if step.startswith("orders: Running"):
                ingests.append(pool.submit(list, writer.ingest("orders", waits.append)))
                wait_until(lambda: waits)

        compaction = compaction_of_orders(project.run_window("nightly", start_the_ingest))
        (batch,) = ingests[0].result()

    assert batch.instant.requested > compaction.instant.completed
    assert statuses(project.table("orders")) == {"a": "paid", "b": "paid"}


@pytest.mark.slow
def test_a_window_gets_in_between_two_batches_of_an_ingest(shop, project, clock):
    fill(shop, project)
    shop.drop("orders", "a,3,shipped")
    shop.drop("orders", "a,4,delivered")
    batches = project.ingest("orders")
    next(batches)

    assert compaction_of_orders(project.run_window("nightly")).log_files == 2

    assert clock.seconds_passed == 0
    assert len(list(batches)) == 1
    assert statuses(project.table("orders"))["a"] == "delivered"


def test_one_tables_failure_spares_the_others_and_resumes_its_writers(shop, project):
    fill(shop, project)
    shop.damage_a_log_file("orders")

    report = project.run_window("nightly")

    assert {table: type(error) for table, error in report.failures.items()} == {"orders": CorruptTableError}
    assert [(done.table, done.reports["compact"].slices) for done in report.tables] == [("returns", 1)]
    assert project.paused_by("orders") is None
    assert [run.outcome for run in project.runs("orders", kinds=["window"])] == ["failed"]
    assert [run.outcome for run in project.window_runs("nightly")] == ["failed"]


def test_a_window_that_runs_out_of_time_commits_nothing_and_the_next_one_catches_up(shop, project, clock):
    fill(shop, project)

    report = project.run_window("nightly", lambda step: clock.sleep(3600) if "Running" in step else None)

    ((table, error),) = report.failures.items()
    assert (type(error), f"ended before its work on table {table!r}" in str(error)) == (RetryableError, True)
    assert [(each.results, each.carried) for each in report.tables] == [((), ("compact",))]
    assert project.window_runs("nightly")[0].counts["overran"] == 2
    assert statuses(project.table("orders"), view="read_optimized")["a"] == "created"

    assert project.run_window("nightly").failures == {}
    assert statuses(project.table("orders"), view="read_optimized")["a"] == "paid"


@pytest.mark.slow
def test_writers_come_back_after_a_window_is_killed_in_mid_compaction(shop, project, clock):
    fill(shop, project)
    shop.drop("orders", "b,2,paid")

    killed = subprocess.run([sys.executable, "-c", WINDOW_THAT_DIES_BEFORE_ITS_COMMIT, shop.file], check=False)

    assert killed.returncode == -signal.SIGKILL
    clock.catch_up()
    died_at = clock.now()
    assert project.paused_by("orders") is not None
    assert len(list(project.ingest("orders"))) == 1
    assert clock.now() - died_at <= timedelta(seconds=30.25)
    clock.sleep(30)
    assert [run.outcome for run in project.runs("orders", limit=3)] == ["lost", "lost", "succeeded"]

    assert project.run_window("nightly").failures == {}
    orders = project.table("orders")
    assert {instant.state for instant in orders.history()} == {"completed"}
    assert statuses(orders, view="read_optimized") == {"a": "paid", "b": "paid"}


def test_by_default_a_window_pauses_only_the_tables_for_which_a_service_is_due(shop, clock):
    defaults = {"type": "merge_on_read", "key": "id", "ordering": "seq", "compact_after_commits": 2}
    with nightly(shop, clock, {"defaults": defaults}) as project:
        fill(shop, project)
        shop.drop("orders", "b,2,paid")
        list(project.ingest("orders"))
        steps = []

        (step,) = project.plan_window("nightly").steps
        orders, returns = project.run_window("nightly", steps.append).tables

        assert (step.work.table, step.work.service, step.work.files) == ("orders", "compact", 3)
        assert (orders.reports["compact"].log_files, returns.results) == (2, ())
        assert not any(step.startswith("returns") for step in steps)
        assert project.runs("orders")[-1].reason == "window 'nightly': 1 slice past `compact_after_commits`"


def test_a_named_service_takes_up_what_the_one_before_it_left(shop, clock):
    settings = {"cleaning": {"retain_versions": 1}}
    with nightly(shop, clock, settings, tables=["returns"], services=["compact", "clean"]) as project:
        fill(shop, project)

        (returns,) = project.run_window("nightly").tables

        assert (returns.table, returns.reports["clean"].files) == ("returns", 2)
        assert project.health("orders").log_files == 1


@pytest.mark.slow
def test_work_that_will_not_fit_is_carried_and_the_next_plan_knows_how_long_it_waited(shop, clock):
    with nightly(shop, clock, duration="2s", services=["compact"]) as project:
        fill(shop, project)

        (left,) = (each for each in project.run_window("nightly").tables if each.carried)

        (step,) = project.plan_window("nightly").steps
        assert (step.work.table, step.work.wait.windows) == (left.table, 1)
        assert step.seconds > 1
        assert not any(each.carried for each in project.run_window("nightly").tables)
        shop.drop(left.table, "a,3,shipped")
        list(project.ingest(left.table))
        (step,) = project.plan_window("nightly").steps
        assert (step.work.wait, step.seconds < 1) == (None, True)


def test_a_window_keeps_only_its_own_latest_savepoint(shop, clock):
    with nightly(shop, clock, tables=["orders"], services=["savepoint", "compact"]) as project:
        list(project.load("orders"))
        mine = project.upkeep("orders").run("savepoint").report.commit
        for seq in (2, 3):
            shop.drop("orders", f"a,{seq},paid")
            (batch,) = project.ingest("orders")
            project.run_window("nightly")

        assert project.health("orders").savepoints == (mine, batch.instant.requested)


def test_a_window_that_does_not_pause_works_beside_the_writers(shop, clock):
    with nightly(shop, clock, tables=["orders"], services=["compact"], pause_writers=False) as project:
        fill(shop, project)
        shop.drop("orders", "b,2,paid")
        batches = []

        project.run_window(
            "nightly", lambda step: batches.extend(project.ingest("orders") if "Running" in step else ())
        )

        assert (len(batches), clock.seconds_passed) == (1, 0)
        assert statuses(project.table("orders"), view="read_optimized") == {"a": "paid", "b": "paid"}


@pytest.mark.slow
@pytest.mark.parametrize(("failures", "waited", "failed"), [(2, 6, []), (3, 6, ["orders"])])
def test_a_passing_fault_is_retried_with_backoff_and_the_writers_run_meanwhile(
    shop, project, clock, failures, waited, failed
):
    fill(shop, project)
    steps = []

    def flaky(step):
        steps.append(step)
        if step.startswith("orders: Running") and steps.count(step) <= failures:
            raise StorageError("The store is slow.") if steps.count(step) == 1 else ClusterError("No worker.")

    report = project.run_window("nightly", flaky)

    assert (list(report.failures), clock.seconds_passed) == (failed, waited)
    assert steps.count("orders: Resumed the writers") == 3
    assert steps[-1].startswith("orders")


@pytest.mark.slow
def test_a_pause_by_hand_outlives_its_process_and_a_window_and_stops_no_service(shop, project, clock):
    fill(shop, project)
    shop.drop("orders", "b,2,paid")
    with Project.open(shop.file, clock=clock) as operator:
        operator.pause("orders", "bad data upstream")
    clock.sleep(86_400)

    assert compaction_of_orders(project.run_window("nightly")).slices == 1
    with pytest.raises(BusyError, match=r"bad data upstream.*lakewright resume orders"):
        list(project.ingest("orders"))

    assert [project.resume("orders"), project.resume("orders")] == [True, False]
    assert len(list(project.ingest("orders"))) == 1


def test_a_pause_by_hand_can_end_by_itself(project, clock):
    project.pause("orders", duration=timedelta(hours=2))
    clock.sleep(7199)
    assert project.paused_by("orders")
    clock.sleep(1)
    assert project.paused_by("orders") is None


def test_a_window_that_begins_late_still_ends_on_time(shop, project, clock):
    fill(shop, project)
    due = clock.now() - project.window_config("nightly").duration + timedelta(minutes=1)

    report = project.window_run("nightly", due).run(lambda step: clock.sleep(61) if "Running" in step else None)

    assert ["The window ended" in str(error) for error in report.failures.values()] == [True]
    assert not any(each.results for each in report.tables)


def test_a_table_that_another_has_paused_is_served_after_the_others(shop, project, clock):
    fill(shop, project)
    first, second = project.plan_window("nightly").tables
    served = []

    def watch(step):
        if "Running" in step:
            served.append(step.partition(":")[0])
            migration.close()

    with ExitStack() as migration:
        migration.enter_context(project.paused(first, "a migration"))
        report = project.run_window("nightly", watch)

    assert (served, report.failures) == ([second, first], {})
