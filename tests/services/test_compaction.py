from datetime import timedelta

import pyarrow.compute as pc
import pytest

import lakewright as lw
from tests.support.faults import Intercepted, is_data_file, once, run_and_kill_before_commit
from tests.support.tables import SteppingClock, batch, create_orders, files_in, order, state

REGIONS = ("eu", "us", "ap")


def loaded(folder, **settings):
    table = create_orders(folder, **settings)
    table.bulk_insert(batch(*(order(f"{region}{n}", 1, region=region) for region in REGIONS for n in range(50))))
    return table


def update(table, region, seq, count=1):
    return table.upsert(batch(*(order(f"{region}{n}", seq, f"s{n}", region) for n in range(count))))


def with_logs(table):
    return {each.partition.removeprefix("region=") for each in table.file_slices() if each.logs}


def test_an_idle_table_is_compacted_once_its_log_is_old_enough(tmp_path):
    clock = SteppingClock()
    table = loaded(tmp_path, clock=clock, compact_after_commits=5, compact_after="15m")
    update(table, "eu", 2)
    clock.advance(minutes=14)
    assert table.maintenance.auto() == []
    clock.advance(minutes=2)

    (served,) = lw.Table.open(table.location, clock=clock).maintenance.auto()

    assert (served.need.service, served.need.reason) == ("compact", "1 slice past `compact_after`")
    assert ("eu0", 2) in state(table, view="read_optimized")


def test_only_the_slices_past_a_threshold_are_due_but_compact_takes_all(tmp_path):
    table = loaded(tmp_path, compact_after_commits=2)
    for region, seq in [("eu", 2), ("eu", 3), ("us", 2)]:
        update(table, region, seq)
    assert table.maintenance.compact(due_only=True).slices == 1
    assert with_logs(table) == {"us"}
    assert lw.Table.open(table.location, compact_after_size=1).maintenance.compact(due_only=True, dry_run=True).slices
    assert table.maintenance.compact().slices == 1


def test_a_budget_of_bytes_goes_to_the_worst_slices(tmp_path):
    table = loaded(tmp_path)
    for region, count in [("eu", 1), ("us", 50), ("ap", 20)]:
        update(table, region, 2, count)
    assert table.maintenance.compact(max_bytes=1, dry_run=True).left == 2
    report = table.maintenance.compact(max_bytes=1)
    assert (report.slices, report.left, with_logs(table)) == (1, 2, {"eu", "ap"})


def test_a_budget_of_time_starts_no_step_that_would_overrun(tmp_path):
    class Slow(lw.Clock):
        seconds = 0

        def elapsed(self):
            return self.seconds

    def spend():
        clock.seconds += 50

    table = create_orders(tmp_path, clock=(clock := Slow()))
    for seq in (1, 2):
        table.upsert(batch(*(order(str(n), seq, region=str(n)) for n in range(20))))
    report = table.maintenance.compact(max_time=timedelta(seconds=60), before_commit=spend)
    assert (clock.seconds, report.slices + report.left) == (50, 20)
    assert report.left == len(with_logs(table)) > 0
    assert table.maintenance.compact(max_time="1h", before_commit=spend).left == len(with_logs(table)) == 0


def test_a_plan_may_be_scheduled_now_and_executed_later_beside_writers(tmp_path):
    table = loaded(tmp_path)
    update(table, "eu", 2)
    plan = table.maintenance.compact(step="schedule").instant
    update(table, "eu", 3)
    update(table, "us", 3)
    assert table.maintenance.compact(step="execute", dry_run=True).slices == 1

    done = lw.Table.open(table.location).maintenance.compact(step="execute")

    assert (plan.state, done.instant.requested) == ("requested", plan.requested)
    assert {("eu0", 2), ("us0", 1)} <= set(state(table, view="read_optimized"))
    assert {("eu0", 3), ("us0", 3)} <= set(state(table))


def test_a_killed_compaction_holds_up_nothing_for_good(tmp_path):
    table = loaded(tmp_path, timeline_commits=2)
    update(table, "eu", 2)
    run_and_kill_before_commit(table, "table.maintenance.compact()")
    for seq in range(3, 9):
        update(table, "us", seq)
    assert "compaction" in table.maintenance.archive(dry_run=True).held_by

    assert [each.need.service for each in table.maintenance.auto()] == ["compact", "archive"]

    assert {each.state for each in table.history()} == {"completed"}
    assert table.maintenance.doctor().findings == ()
    assert {("eu0", 2), ("us0", 8)} <= set(state(table))


@pytest.mark.parametrize("merge", ["event_time", "commit_time"])
def test_log_compaction_keeps_the_base_file_the_rows_and_the_history(tmp_path, merge):
    table = create_orders(tmp_path, merge=merge)
    first = table.bulk_insert(batch(*(order(id, 1) for id in "abcd")))
    for rows in ([order("a", 5)], [order("a", 3), order("b", 2, deleted=True)], [order("c", 2)]):
        table.upsert(batch(*rows))
    (before,) = table.file_slices()

    for seq in (6, 7):
        rows, versions = state(table), state(table, view="all_versions")
        changes = table.changes(since=first.completed, cdc=True).to_arrow()
        assert table.maintenance.compact_logs().slices == 1
        (after,) = table.file_slices()
        assert (after.base, len(after.logs_to_merge)) == (before.base, 1)
        assert (state(table), state(table, view="all_versions")) == (rows, versions)
        assert state(table, where=pc.field("id") == "b") == []
        assert table.changes(since=first.completed, cdc=True).to_arrow() == changes
        assert table.maintenance.compact_logs().slices == 0
        table.upsert(batch(order("d", seq)))

    opened = []
    state(lw.Table.open(Intercepted(table.location, lambda _, path: opened.append(path))))
    assert len({path for path in opened if ".log." in path}) == 2
    table.maintenance.compact()
    assert state(table) == [("a", 5 if merge == "event_time" else 3), ("c", 2), ("d", 7)]


def test_a_write_that_began_before_a_log_compaction_is_not_hidden_by_it(tmp_path):
    table = create_orders(tmp_path, merge="commit_time", buckets=1, concurrency="non_blocking")
    for seq in (1, 2):
        table.upsert(batch(order("a", seq)))
    lw.Table.open(Intercepted(table.location, once(is_data_file, table.maintenance.compact_logs))).upsert(
        batch(order("a", 3))
    )
    assert state(table) == [("a", 3)]


def test_a_killed_log_compaction_is_rolled_back_and_frees_its_slice(tmp_path):
    table = loaded(tmp_path)
    for seq in (2, 3):
        update(table, "eu", seq)
    before = files_in(table)
    assert table.maintenance.compact_logs(dry_run=True).log_files == 2
    assert files_in(table) == before
    run_and_kill_before_commit(table, "table.maintenance.compact_logs()")
    assert table.maintenance.compact().slices == 1
    assert [each.action for each in table.history()[-2:]] == ["rollback", "commit"]
    assert table.maintenance.doctor().findings == ()
