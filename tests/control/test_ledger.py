from datetime import timedelta

import pytest

from lakewright.control.database import ControlDatabase
from lakewright.control.ledger import Run, TableLedger
from lakewright.errors import DataError
from tests.control.clocks import wait_until


@pytest.fixture
def ledger(database, clock):
    return TableLedger(database, "orders", "/lake/orders", clock, dagster_run_id="run-1")


def outcomes(ledger):
    return [run.outcome for run in ledger.runs(10)]


def test_a_run_is_recorded_with_its_times_instant_and_counts(ledger, clock):
    with ledger.record("ingest", "drops") as run:
        assert outcomes(ledger) == ["running"]
        clock.sleep(2)
        run.instant, run.counts = "20260301100000000", {"bytes_written": 2**40}

    assert ledger.runs(10) == [
        Run(
            table="orders",
            kind="ingest",
            label="drops",
            dagster_run_id="run-1",
            started_at=clock.start,
            ended_at=clock.start + timedelta(seconds=2),
            outcome="succeeded",
            instant="20260301100000000",
            counts={"bytes_written": 2**40},
            error=None,
        )
    ]


@pytest.mark.parametrize(
    ("error", "outcome", "text"),
    [
        (DataError("a null key in \udcff\0.csv"), "failed", r"a null key in \udcff\x00.csv"),
        (RuntimeError("password=hunter2"), "failed", "RuntimeError"),
        (KeyboardInterrupt(), "interrupted", None),
    ],
)
def test_a_run_that_raises_is_recorded_with_only_our_own_messages(ledger, error, outcome, text):
    with pytest.raises(type(error)), ledger.record("load"):
        raise error

    assert [(run.outcome, run.error) for run in ledger.runs(10)] == [(outcome, text)]


def test_a_run_that_stops_answering_reads_as_lost_until_it_ends_after_all(ledger, clock):
    with ledger.record("compaction"):
        clock.sleep(30)
        assert outcomes(ledger) == ["lost"]

    assert outcomes(ledger) == ["succeeded"]


def test_the_next_run_stores_that_a_silent_one_is_lost(database, ledger, clock):
    with ledger.record("window"):
        clock.sleep(30)
        with ledger.record("ingest"), database.transaction() as connection:
            stored = connection.exec_driver_sql("SELECT outcome FROM lakewright_runs ORDER BY id").scalars().all()

    assert stored == ["lost", "running"]


def test_a_long_run_that_is_alive_reads_as_running(database, clock):
    ledger = TableLedger(database, "orders", "/lake/orders", clock, lease_time=timedelta(seconds=0.1))
    with ledger.record("compaction"):
        clock.sleep(3600)

        wait_until(lambda: outcomes(ledger) == ["running"])


def test_an_idle_run_leaves_no_entry(ledger):
    with ledger.record("ingest") as run:
        run.idle = True

    assert ledger.runs(10) == []


def test_the_latest_runs_come_oldest_first(ledger):
    for kind in ("load", "ingest", "window"):
        with ledger.record(kind):
            pass

    assert [run.kind for run in ledger.runs(2)] == ["ingest", "window"]


def test_work_that_is_done_does_not_fail_because_the_ledger_is_gone(tmp_path, clock, caplog):
    ledger = TableLedger(ControlDatabase("sqlite:///control.db", tmp_path), "orders", "/lake/orders", clock)

    with ledger.record("ingest"):
        (tmp_path / "control.db").unlink()

    assert "was not recorded" in caplog.text
