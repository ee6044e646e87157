from pathlib import Path

import pytest

import lakewright as lw
from tests.support.faults import Intercepted, is_data_file, once, run_and_kill_before_commit
from tests.support.tables import TABLE_TYPES, SteppingClock, batch, create_orders, files_in, order, state

GOOD = [("a", 1), ("b", 1)]


@pytest.fixture(params=TABLE_TYPES)
def table(request, tmp_path):
    table = create_orders(tmp_path, request.param, small_file_limit=0)
    table.upsert(batch(order("a", 1), order("dead", 5, deleted=True)))
    table.upsert(batch(order("b", 1)), checkpoint=lw.CheckpointMove("topic", None, "2"))
    return table


def spoil(table):
    table.upsert(batch(order("a", 9, deleted=True), order("b", 9)), checkpoint=lw.CheckpointMove("topic", "2", "4"))
    table.upsert(batch(order("dead", 9), order("c", 9, region="us")))
    table.maintenance.compact()
    table.maintenance.cluster()


def assert_goes_on_from_the_good_state(table):
    assert (state(table), table.checkpoints()) == (GOOD, {"topic": "2"})
    table.upsert(batch(order("a", 2), order("dead", 4)), checkpoint=lw.CheckpointMove("topic", "2", "3"))
    for _ in range(2):
        assert state(lw.Table.open(table.location)) == [("a", 2), ("b", 1)]
        table.maintenance.clean(retain_commits=1)
        table.maintenance.archive(1)
        assert table.maintenance.doctor().findings == ()


def test_a_savepoint_outlasts_cleaning_and_a_restore_rewinds_rows_checkpoints_and_tombstones(table):
    saved = table.maintenance.savepoint(comment="before the deploy").commit
    spoil(table)
    later = table.maintenance.savepoint().commit
    table.upsert(batch(order("b", 10)))
    table.maintenance.clean(retain_versions=1)
    assert "savepoint" in table.maintenance.archive(1).held_by
    assert state(table, as_of=saved) == GOOD
    files = files_in(table)

    foretold = table.maintenance.restore(saved, dry_run=True)
    assert files_in(table) == files
    report = table.maintenance.restore(saved, agreed=foretold)

    assert (report.discarded, report.files, report.savepoints) == (foretold.discarded, foretold.files, (later,))
    assert [each.summary.operation for each in report.discarded[:2]] == ["upsert", "upsert"]
    assert [(each.commit, each.comment) for each in table.maintenance.savepoints()] == [(saved, "before the deploy")]
    assert table.maintenance.restore(saved).instant is None
    table.maintenance.release_savepoint(saved)
    assert_goes_on_from_the_good_state(table)


def test_any_commit_that_is_not_cleaned_can_be_restored_even_from_the_archive(table):
    good = table.history()[-1]
    for seq in (7, 8, 9):
        table.upsert(batch(order("b", seq), order("a", seq, deleted=True)))
        table.maintenance.archive(1)
    table.maintenance.restore(good.requested)
    assert [each.action for each in table.history(archived=True)][2:] == ["restore"]
    assert_goes_on_from_the_good_state(table)


def test_a_restore_to_a_cleaned_or_unknown_commit_is_refused_with_nothing_touched(table):
    good = table.history()[-1].requested
    spoil(table)
    table.maintenance.clean(retain_commits=1)
    files = files_in(table)
    for time, message in [(good, "cleaning has removed"), ("20200101000000000", "no completed commit")]:
        for call in (table.maintenance.restore, table.maintenance.savepoint):
            with pytest.raises(lw.TimeRangeError, match=message):
                call(time)
    with pytest.raises(lw.ConfigError, match="has no savepoint"):
        table.maintenance.release_savepoint(good)
    assert files_in(table) == files


def test_a_restore_discards_no_commit_that_its_dry_run_did_not_show(table):
    good = table.history()[0].requested
    agreed = table.maintenance.restore(good, dry_run=True)
    table.upsert(batch(order("c", 1)))
    with pytest.raises(lw.WriteConflictError, match="new commits since the dry run"):
        table.maintenance.restore(good, agreed=agreed)
    assert len(state(table)) == 3


def test_a_restore_that_fails_half_way_is_whole_for_readers_and_finished_unaided(table):
    def refuse(method, path):
        if method == "delete" and path.startswith("region="):
            raise lw.StorageError("refused")

    good = table.history()[-1].requested
    spoil(table)
    with pytest.raises(lw.StorageError):
        lw.Table.open(Intercepted(table.location, refuse)).maintenance.restore(good)
    assert state(table) == GOOD
    assert table.maintenance.auto()[0].need.service == "rollback"
    assert not list(Path(table.location, "region=us").glob("*.parquet"))
    assert_goes_on_from_the_good_state(table)


def test_work_under_way_starts_again_from_the_restored_table(table):
    good = table.history()[-1].requested
    spoil(table)
    run_and_kill_before_commit(table, "table.upsert(batch(order('x', 1)))")
    hook = once(is_data_file, lambda: table.maintenance.restore(good))
    lw.Table.open(Intercepted(table.location, hook)).upsert(batch(order("a", 3), order("b", 10)))
    assert state(table) == [("a", 3), ("b", 10)]
    assert table.maintenance.doctor().findings == ()


def test_a_datetime_restores_the_table_as_it_was_read_then(tmp_path):
    clock = SteppingClock()
    table = create_orders(tmp_path, clock=clock)
    table.upsert(batch(order("a", 1)))
    times = []

    def overtake():
        table.upsert(batch(order("b", 1, region="us")))
        clock.advance(minutes=1)
        times.append(clock.now())
        clock.advance(minutes=1)

    lw.Table.open(Intercepted(table.location, once(is_data_file, overtake)), clock=clock).upsert(batch(order("a", 2)))
    table.maintenance.restore(times[0])
    assert state(table) == GOOD


def test_a_reader_of_changes_that_saw_a_discarded_commit_is_told_to_start_again(table):
    good = table.history()[-1]
    seen = table.upsert(batch(order("c", 1)))
    table.maintenance.restore(good.requested)
    table.upsert(batch(order("d", 1)))
    with pytest.raises(lw.TimeRangeError, match="discarded commits"):
        table.changes(since=seen.completed)
    assert table.changes(since=good.completed).to_arrow()["id"].to_pylist() == ["d"]
