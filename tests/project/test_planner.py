import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from lakewright.control.deferrals import Deferral
from lakewright.project.reports import as_json
from lakewright.project.windows.planner import MAX_DEFERRALS, Measurement, Work, plan

GIB = 2**30
HOUR = timedelta(hours=1)
START = datetime(2026, 3, 1, tzinfo=UTC)


def work(table, gib, benefit, service="compact"):
    """Until a run has been measured, a GiB is taken to need 51 seconds."""
    return Work(table, service, "due", int(gib * GIB), 0, benefit)


def names(steps):
    return [f"{step.work.table}.{step.work.service}" for step in steps]


def test_the_most_benefit_per_second_comes_first_and_what_will_not_fit_is_carried():
    planned = plan(HOUR, [work("large", 40, 100), work("dull", 30, 10), work("quick", 1, 20), work("tiny", 0.1, 0.01)])

    assert names(planned.steps) == ["quick.compact", "large.compact", "tiny.compact"]
    assert names(planned.carried) == ["dull.compact"]
    assert planned.seconds == pytest.approx(2107, abs=1)


def test_a_tables_steps_stay_together_and_in_their_order():
    needs = [work("a", 1, 1, "cluster"), work("a", 0, 1000, "clean"), work("b", 1, 100), work("b", 0, 1, "archive")]

    assert names(plan(HOUR, needs).steps) == ["a.cluster", "a.clean", "b.compact", "b.archive"]


def test_estimates_follow_the_tables_own_runs_or_else_the_fleets():
    measured = [Measurement("slow", "compact", GIB, 0, 1000), Measurement("fast", "compact", GIB, 0, 10)]
    needs = [*(work(table, 2, 1) for table in ("slow", "fast", "new")), work("new", 2, 1, "cluster")]

    steps = plan(2 * HOUR, needs, measured).steps

    assert dict(zip(names(steps), (step.seconds for step in steps), strict=True)) == pytest.approx(
        {"slow.compact": 2000, "fast.compact": 21, "new.compact": 1000, "new.cluster": 103}, rel=0.05
    )


def test_tiny_runs_say_little_about_large_work():
    measured = [Measurement("a", "compact", 2000, 2, 0.2 + number / 100) for number in range(10)]

    assert 40 < plan(HOUR, [work("a", 1, 1)], measured).steps[0].seconds < 80


def test_work_larger_than_a_window_gets_the_time_that_the_rest_leaves():
    small, huge = plan(HOUR, [work("huge", 1000, 1), work("small", 1, 1)]).steps

    assert (small.share, huge.seconds > 3600) == (None, True)
    assert small.seconds + huge.share == pytest.approx(0.9 * 3600)


def test_a_window_with_no_time_left_starts_nothing():
    assert plan(timedelta(0), [work("a", 0, 1)]).steps == ()


@pytest.mark.parametrize("seed", range(10))
def test_no_table_waits_for_ever_however_much_better_the_others_work_is(seed):
    chance = random.Random(seed)
    needs = [work(f"t{n}", chance.choice([0.1, 20, 60, 63, 500]), 10 ** chance.uniform(0, 12)) for n in range(20)]

    for night in range(100):
        planned = plan(HOUR, needs)
        assert planned.seconds <= 3600
        needs = [replace(step.work, wait=None) for step in planned.steps]
        for step in planned.carried:
            wait = step.work.wait or Deferral(START + timedelta(days=night), 0)
            needs.append(replace(step.work, wait=Deferral(wait.since, wait.windows + 1)))
            assert wait.windows < MAX_DEFERRALS + 20


def test_a_deferral_is_an_object_in_json():
    assert as_json(Deferral(datetime(2027, 1, 1, tzinfo=UTC), 2)) == {
        "since": "2027-01-01T00:00:00+00:00",
        "windows": 2,
    }
