import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import lakewright as lw
from tests.support.faults import Intercepted, is_data_file, once, run_and_kill_before_commit
from tests.support.tables import TABLE_TYPES, SteppingClock, batch, create_orders, files_in, order, state


@pytest.fixture
def clock():
    return SteppingClock()


@pytest.fixture
def table(tmp_path, clock):
    table = create_orders(tmp_path, clock=clock)
    table.bulk_insert(batch(order("a", 1), order("b", 1, region="us")))
    table.upsert(batch(order("a", 2)))
    return table


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_service_with_nothing_to_do_succeeds_and_leaves_no_instant(tmp_path, type):
    table = create_orders(tmp_path, type)
    for _ in range(2):
        history = table.history()
        assert table.maintenance.compact() == lw.CompactionReport()
        assert table.maintenance.clean() == lw.CleaningReport()
        assert table.history() == history
        table.upsert(batch(order("a", 1)))


def test_a_dry_run_changes_nothing_and_foretells_the_run(table):
    before = files_in(table)
    foretold = table.maintenance.compact(dry_run=True)
    assert files_in(table) == before
    done = table.maintenance.compact()
    assert (foretold.slices, foretold.log_files, foretold.bytes_read) == (1, 1, done.bytes_read)

    before = files_in(table)
    foretold = table.maintenance.clean(retain_commits=1, dry_run=True)
    assert files_in(table) == before
    done = table.maintenance.clean(retain_commits=1)
    assert (foretold.files, foretold.bytes) == (done.files, done.bytes)
    assert sum(len(before[path]) for path in before.keys() - files_in(table).keys()) == done.bytes > 0


def test_a_write_during_a_compaction_joins_the_new_slice(table):
    move = lw.CheckpointMove("drops", None, "7")
    hook = once(is_data_file, lambda: table.upsert(batch(order("a", 3), order("c", 3)), checkpoint=move))
    lw.Table.open(Intercepted(table.location, hook)).maintenance.compact()
    table.maintenance.clean(retain_commits=1)
    assert state(table, view="read_optimized") == [("a", 2), ("b", 1), ("c", 3)]
    assert state(table) == [("a", 3), ("b", 1), ("c", 3)]
    assert table.checkpoints() == {"drops": "7"}


def test_a_running_compaction_is_not_taken_over(table):
    def second_compaction():
        with pytest.raises(lw.BusyError, match="Another process is running the compaction"):
            table.maintenance.compact()

    assert table.maintenance.compact(before_commit=second_compaction).slices == 1


def test_a_killed_compaction_is_finished_by_the_next(table):
    run_and_kill_before_commit(table, "table.maintenance.compact()")
    killed = table.history()[-1]
    table.upsert(batch(order("a", 3)))
    assert (killed.action, killed.state) == ("compaction", "inflight")
    assert state(table, view="read_optimized") == [("a", 1), ("b", 1)]

    table.maintenance.compact()

    assert state(table, view="read_optimized") == [("a", 3), ("b", 1)]
    assert state(table, as_of=killed.requested) == [("a", 2), ("b", 1)]
    assert {instant.state for instant in table.history()} == {"completed"}


def test_a_killed_cleaning_is_finished_by_the_next(table):
    table.maintenance.compact()
    run_and_kill_before_commit(table, "table.maintenance.clean(retain_commits=1)")
    with pytest.raises(lw.ConfigError, match="cleaning has removed"):
        table.scan(as_of=table.history()[0].requested)
    table.maintenance.clean()
    assert {instant.state for instant in table.history()} == {"completed"}
    assert state(table) == [("a", 2), ("b", 1)]


def test_cleaning_keeps_the_retained_commits_readable_and_refuses_earlier_ones(tmp_path):
    table = create_orders(tmp_path, "copy_on_write")
    commits = [table.upsert(batch(order("a", seq))) for seq in range(5)]
    report = table.maintenance.clean(retain_commits=2)
    assert (report.files, report.earliest_retained) == (3, commits[3].requested)
    assert state(table, as_of=commits[3].requested) == [("a", 3)]
    with pytest.raises(lw.ConfigError, match=f"earliest time that can be read is {commits[3].requested}"):
        table.scan(as_of=commits[2].requested)


def test_a_file_stays_until_the_retention_has_passed_since_it_was_superseded(table, clock):
    clock.advance(days=100)
    query = table.scan()
    table.maintenance.compact()
    clock.advance(hours=11)
    assert table.maintenance.clean(retain=timedelta(hours=12)).files == 0
    assert query.count() == 2
    clock.advance(hours=2)
    assert table.maintenance.clean(retain=timedelta(hours=12)).files == 2


def test_a_slow_compaction_counts_as_recent_when_it_completes(table):
    scans = []

    def many_writes():
        for seq in range(3, 7):
            table.upsert(batch(order("b", seq, region="us")))
        scans.append(table.scan())

    table.maintenance.compact(before_commit=many_writes)
    table.maintenance.clean(retain_commits=2)
    assert scans[0].count() == 2


def test_a_compaction_that_keeps_failing_shows_as_stuck(table, clock):
    with pytest.raises(ZeroDivisionError):
        table.maintenance.compact(before_commit=lambda: 1 / 0)
    clock.advance(hours=1)
    assert [each.action for each in table.maintenance.health(stuck_after=timedelta(minutes=30)).stuck] == ["compaction"]


def test_cleaning_spares_what_a_savepoint_needs(table):
    saved = table.history()[-1]
    Path(table.location, f".hoodie/timeline/{saved.requested}_{saved.completed}.savepoint").touch()
    table.maintenance.compact()
    assert table.maintenance.clean(retain_commits=1).files == 0


@pytest.mark.parametrize(
    "retention", [{"retain_commits": 0}, {"retain": timedelta(0)}, {"retain_commits": 1, "retain": timedelta(1)}]
)
def test_a_retention_that_makes_no_sense_is_refused(table, retention):
    with pytest.raises(lw.ConfigError, match="retain"):
        table.maintenance.clean(**retention)


def test_another_engines_write_is_stuck_after_a_while_and_rolled_back_once_its_heart_stops(tmp_path):
    clock = SteppingClock(datetime.now(UTC))
    table = create_orders(tmp_path, clock=clock)
    began = f"{clock.now() - timedelta(hours=1):%Y%m%d%H%M%S}000"
    for name in (f"timeline/{began}.deltacommit.inflight", f".heartbeat/{began}"):
        Path(table.location, ".hoodie", name).parent.mkdir(exist_ok=True)
        Path(table.location, ".hoodie", name).touch()

    assert table.maintenance.health(stuck_after=timedelta(hours=2)).stuck == ()
    assert [each.requested for each in table.maintenance.health(stuck_after=timedelta(minutes=30)).stuck] == [began]
    assert table.maintenance.clean().rolled_back == ()
    silent_since = (clock.now() - timedelta(minutes=11)).timestamp()
    os.utime(Path(table.location, ".hoodie/.heartbeat", began), (silent_since, silent_since))
    assert table.maintenance.clean().rolled_back == (began,)
    assert table.maintenance.health(stuck_after=timedelta(minutes=30)).stuck == ()
