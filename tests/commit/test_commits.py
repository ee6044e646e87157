"""A commit is whole or invisible, whatever fails and whoever else writes."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import lakewright as lw
from tests.support.faults import Intercepted, is_commit_point, is_data_file, once, run_and_kill_before_commit
from tests.support.tables import TABLE_TYPES, SteppingClock, batch, create_orders, files_in, order, state

CHANGES = batch(order("a", 2), order("b", 2, deleted=True), order("c", 2))


def loaded(folder, type="merge_on_read", **settings):
    table = create_orders(folder, type, **settings)
    table.bulk_insert(batch(order("a", 1), order("b", 1)))
    return table


def fail():
    raise lw.StorageError("The disk is full.")


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_write_that_fails_at_any_storage_call_is_whole_or_leaves_nothing(tmp_path, type):
    outcomes = set()
    for failing in itertools.count():
        table = loaded(tmp_path / str(failing), type)
        before, calls = files_in(table), itertools.count()
        hook = once(lambda *_, calls=calls, failing=failing: next(calls) == failing, fail)
        try:
            move = lw.CheckpointMove("drops", None, "1", {"list.json": b"[]"})
            lw.Table.open(Intercepted(table.location, hook)).upsert(CHANGES, checkpoint=move)
        except lw.StorageError:
            outcomes.add("failed")
            assert {path: content for path, content in files_in(table).items() if "list.json" not in path} == before
            table.upsert(CHANGES, checkpoint=move)
        else:
            outcomes.add("committed")
            assert (state(table), table.checkpoints()) == ([("a", 2), ("c", 2)], {"drops": "1"})
        if next(calls) <= failing:
            break
    assert outcomes == {"failed", "committed"}


def test_a_commit_whose_reply_is_lost_is_found_to_have_landed(tmp_path):
    table = loaded(tmp_path)
    commit = lw.Table.open(Intercepted(table.location, after=once(is_commit_point, fail))).upsert(CHANGES)
    assert table.history()[-1] == commit
    assert state(table) == [("a", 2), ("c", 2)]


def test_an_interrupt_just_after_the_commit_point_takes_nothing_back(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    table = loaded(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        lw.Table.open(Intercepted(table.location, after=once(is_commit_point, interrupt))).upsert(CHANGES)
    assert state(table) == [("a", 2), ("c", 2)]


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_killed_write_is_invisible_blocks_nobody_and_is_rolled_back_by_cleaning(tmp_path, type):
    table = loaded(tmp_path, type)
    run_and_kill_before_commit(table, "table.upsert(batch(order('a', 9), order('b', 9, deleted=True), order('c', 9)))")
    dead = table.history()[-1]
    assert (dead.state, state(table)) == ("inflight", [("a", 1), ("b", 1)])
    with pytest.raises(lw.ConfigError, match="has not completed"):
        table.scan(as_of=dead.requested)

    table.upsert(batch(order("b", 2)))
    assert table.maintenance.clean(dry_run=True).rolled_back == (dead.requested,)
    assert table.maintenance.clean().rolled_back == (dead.requested,)

    assert state(table) == [("a", 1), ("b", 2)]
    assert [path for path in files_in(table) if dead.requested in path] == []
    assert table.history()[-1].action == "rollback"


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_two_writers_of_one_new_key_leave_one_row(tmp_path, type):
    table = create_orders(tmp_path, type)
    hook = once(is_data_file, lambda: table.upsert(batch(order("k", 1), order("theirs", 1))))
    lw.Table.open(Intercepted(table.location, hook)).upsert(batch(order("k", 2)))
    assert state(table) == [("k", 2), ("theirs", 1)]
    assert {instant.state for instant in table.history()} == {"completed"}


def test_two_runs_of_one_source_commit_its_rows_once(tmp_path):
    table = create_orders(tmp_path)
    move = lw.CheckpointMove("drops", None, "1")
    hook = once(is_data_file, lambda: table.upsert(batch(order("a", 1)), checkpoint=move))
    with pytest.raises(lw.CheckpointConflictError):
        lw.Table.open(Intercepted(table.location, hook)).upsert(batch(order("a", 1)), checkpoint=move)
    assert len(table.history()) == 1


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_services_during_a_write_neither_roll_it_back_nor_lose_it(tmp_path, type):
    table = loaded(tmp_path, type)
    table.upsert(batch(order("b", 1)))

    def services():
        table.maintenance.compact()
        assert table.maintenance.clean(retain_commits=1).rolled_back == ()

    lw.Table.open(Intercepted(table.location, once(is_data_file, services))).upsert(CHANGES)
    assert state(table) == [("a", 2), ("c", 2)]


def test_racing_writers_and_services_lose_no_acknowledged_row(tmp_path):
    table = loaded(tmp_path)

    def write(name):
        for seq in range(2, 8):
            table.upsert(batch(order("a", seq), order(f"{name}{seq}", seq)))

    def maintain():
        for _ in range(6):
            table.maintenance.compact()
            table.maintenance.clean(retain_commits=1)

    with ThreadPoolExecutor(4) as pool:
        for work in [*(pool.submit(write, name) for name in "xyz"), pool.submit(maintain)]:
            work.result()
    assert state(table) == [("a", 7), ("b", 1), *((f"{name}{seq}", seq) for name in "xyz" for seq in range(2, 8))]


def test_instant_times_keep_rising_when_the_clock_steps_back(tmp_path):
    clock = SteppingClock()
    table = loaded(tmp_path, merge="commit_time", clock=clock)
    clock.advance(hours=-1)
    table.upsert(batch(order("a", 0)))
    first, second = table.history()
    assert first.requested < first.completed < second.requested < second.completed
    assert state(table) == [("a", 0), ("b", 1)]
