import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from lakewright.errors import ConfigError, CorruptTableError, RetryableError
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

Project.open(sys.argv[1], clock=Fatal()).maintain("nightly", "orders")
"""


def test_a_window_compacts_while_the_table_is_paused_and_then_resumes(shop, project):
    fill(shop, project)
    steps = []

    done = project.maintain("nightly", "orders", lambda step: steps.append((step, bool(project.paused_by("orders")))))

    assert steps == [("Pausing the writers", False), ("Compacting", True), ("Resumed the writers", False)]
    assert (done.compaction.slices, done.cleaning) == (1, None)
    assert statuses(project.table("orders"), view="read_optimized") == {"a": "paid", "b": "created"}


def test_an_ingest_that_starts_during_a_window_commits_after_it(shop, project):
    fill(shop, project)
    shop.drop("orders", "b,2,paid")
    waits, ingests = [], []

    with Project.open(shop.file) as writer, ThreadPoolExecutor(1) as pool:

        def start_the_ingest(step):
            if step == "Compacting":
                ingests.append(pool.submit(list, writer.ingest("orders", waits.append)))
                wait_until(lambda: waits)

        compaction = project.maintain("nightly", "orders", start_the_ingest).compaction
        (batch,) = ingests[0].result()

    assert batch.instant.requested > compaction.instant.completed
    assert statuses(project.table("orders")) == {"a": "paid", "b": "paid"}


def test_a_window_gets_in_between_two_batches_of_an_ingest(shop, project, clock):
    fill(shop, project)
    shop.drop("orders", "a,3,shipped")
    shop.drop("orders", "a,4,delivered")
    batches = project.ingest("orders")
    next(batches)

    assert project.maintain("nightly", "orders").compaction.log_files == 2

    assert clock.seconds_passed == 0
    assert len(list(batches)) == 1
    assert statuses(project.table("orders"))["a"] == "delivered"


def test_one_tables_failure_spares_the_others_and_resumes_its_writers(shop, project):
    fill(shop, project)
    shop.damage_a_log_file("orders")

    report = project.run_window("nightly")

    assert {table: type(error) for table, error in report.failures.items()} == {"orders": CorruptTableError}
    assert [(done.table, done.compaction.slices) for done in report.tables] == [("returns", 1)]
    assert project.paused_by("orders") is None
    assert [run.outcome for run in project.runs("orders", limit=2)] == ["failed", "failed"]


def test_a_window_that_runs_out_of_time_commits_nothing_and_the_next_one_catches_up(shop, project, clock):
    fill(shop, project)

    report = project.run_window("nightly", lambda step: clock.sleep(3600) if step == "orders: Compacting" else None)

    assert [type(error) for error in report.failures.values()] == [RetryableError, RetryableError]
    assert "ended before its work on table 'orders'" in str(report.failures["orders"])
    assert "ended before it reached table 'returns'" in str(report.failures["returns"])
    assert statuses(project.table("orders"), view="read_optimized")["a"] == "created"

    assert project.run_window("nightly").failures == {}
    assert statuses(project.table("orders"), view="read_optimized")["a"] == "paid"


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


def test_a_window_runs_the_services_it_lists_on_the_tables_it_lists(shop):
    shop.configure(windows={"tidy": {"cron": "0 0 * * *", "tables": ["returns"], "services": ["clean"]}})
    with Project.open(shop.file) as project:
        fill(shop, project)

        (done,) = project.run_window("tidy").tables

        assert (done.table, done.compaction, done.cleaning.files) == ("returns", None, 0)
        with pytest.raises(ConfigError, match="not in window 'tidy'"):
            project.maintain("tidy", "orders")
