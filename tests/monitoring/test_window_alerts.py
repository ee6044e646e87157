from datetime import datetime, timedelta

import pytest
from dagster._utils.schedules import schedule_execution_time_iterator


def watch(watched, time, **window):
    watched.configure(windows={"nightly": {"cron": "0 0 * * *", "duration": "1h", "services": "compact"} | window})
    assert kinds_at(watched, time) == []


def kinds_at(watched, time=None):
    if time:
        watched.clock.set(time)
    watched.monitor.check_windows()
    return [alert.kind for alert in watched.monitor.alerts()]


@pytest.mark.slow
def test_a_window_that_never_began_is_missed_until_it_runs(watched):
    watch(watched, "2100-01-01T12:00Z")
    assert kinds_at(watched, "2100-01-02T00:14Z") == []
    for time in ("2100-01-02T00:16Z", "2100-01-03T00:01Z", "2100-01-03T00:16Z"):
        assert kinds_at(watched, time) == ["window_missed"]
    watched.monitor.deliver()
    assert "due at 2100-01-02 00:00 UTC" in watched.last_body
    assert "Its tables: orders, returns." in watched.last_body
    watched.project.run_window("nightly")
    assert kinds_at(watched) == []
    watched.monitor.deliver()
    assert watched.hook.titles == ["Alert: window missed, window nightly", "Cleared: window missed, window nightly"]


def test_a_changed_schedule_is_not_held_against_the_past(watched):
    watch(watched, "2100-01-01T01:00Z")
    watch(watched, "2100-01-01T12:00Z", cron="0 6 * * *")


@pytest.mark.parametrize(
    ("cron", "day_before"),
    [
        ("30 2 * * *", "2030-03-09"),
        ("30 1 * * *", "2030-11-02"),
        ("0 4 * * *", "2030-03-09"),
        ("0 4 * * *", "2030-11-02"),
    ],
    ids=["skipped", "repeated", "after spring", "after autumn"],
)
def test_as_the_clocks_change_a_window_is_due_when_dagster_starts_it(empty, cron, day_before):
    noon = datetime.fromisoformat(f"{day_before}T17:00Z")
    tick = next(schedule_execution_time_iterator(noon.timestamp(), cron, "America/New_York")).astimezone(noon.tzinfo)
    watch(empty, noon.isoformat(), cron=cron, timezone="America/New_York")
    assert kinds_at(empty, (tick + timedelta(minutes=14)).isoformat()) == []
    assert kinds_at(empty, (tick + timedelta(minutes=16)).isoformat()) == ["window_missed"]
    empty.clock.set(tick.isoformat())
    empty.project.run_window("nightly")
    assert kinds_at(empty, (tick + timedelta(hours=3)).isoformat()) == []


def test_a_window_that_runs_out_of_time_has_overrun_until_one_finishes(watched):
    watch(watched, "2100-01-01T12:00Z")
    watched.project.run_window("nightly", lambda step: "Paus" in step and watched.clock.skip(hours=2))
    assert kinds_at(watched) == ["window_overrun"]
    (alert,) = watched.monitor.alerts()
    assert "Work is left on: orders, returns." in alert.cause
    assert alert.run_id == "run-1"
    watched.project.run_window("nightly")
    assert kinds_at(watched) == []
