"""The lease and its fence, with each pause and fault placed by hand."""

import json
from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakewright as lw
from lakewright.format import records
from lakewright.format.dialects import DIALECTS
from lakewright.storage.base import LEASE_FILE
from tests.simulation.world import EXPIRY_SECONDS, Process, World
from tests.support.tables import ORDERS, batch, order, state

EXPIRY = timedelta(seconds=EXPIRY_SECONDS)


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr("pyarrow.cpu_count", lambda: 1)
    return World(0)


@pytest.fixture
def table(world):
    process = Process(world, "owner")
    table = lw.Table.create(process.storage, ORDERS, key="id", ordering="seq", type="merge_on_read", clock=process)
    for seq in (1, 2, 3):
        table.upsert(batch(order("a", seq)))
    return table


def opened(process):
    return lw.Table.open(process.storage, clock=process, lock_expiry=EXPIRY)


def lock_of(process):
    return process.storage.table_lock(process, EXPIRY)


def on_call(process, when, action, after=False):
    """Run `action` once, before or after the first storage call for which `when(verb, path)` holds."""
    call, waiting = process.call, [action]

    def intercepted(verb, path, *arguments):
        due = waiting.pop() if waiting and when(verb, path) else lambda: None
        if not after:
            due()
        result = call(verb, path, *arguments)
        if after:
            due()
        return result

    process.call = intercepted


def is_data(verb, path):
    return verb == "create" and not path.startswith(".hoodie")


def is_completion(verb, path):
    return verb == "put_if_absent" and "/timeline/" in path and "_" in path


def test_a_held_lock_is_renewed_and_a_dead_holders_expires(world):
    waits = []

    def hold_then_die(process):
        lock_of(process).acquire(0)
        process.sleep(5 * EXPIRY_SECONDS)

    def wait(process):
        started = world.time
        waits.append(lock_of(process).acquire(1000) and world.time - started)

    Process(world, "holder").start(hold_then_die)
    Process(world, "waiter").start(wait, 1)
    world.run()
    assert 5 * EXPIRY_SECONDS < waits[0] < 6 * EXPIRY_SECONDS


def test_waiters_take_turns_with_a_holder_that_comes_straight_back(world):
    turns = []

    def work(process):
        for _ in range(5):
            lock = lock_of(process)
            lock.acquire(1000)
            turns.append(process.name)
            process.sleep(1)
            lock.release()

    for name in "abc":
        Process(world, name).start(work)
    world.run()
    assert all(len(set(turns[start : start + 3])) == 3 for start in range(13))


def test_a_lock_that_spark_holds_is_never_written_to(world):
    process = Process(world, "ours")
    sparks = json.dumps({"expired": False, "validUntil": int(world.time * 1000) + 300_000, "owner": "spark"}).encode()
    process.storage.touch(LEASE_FILE, sparks)
    assert not lock_of(process).acquire(299)
    assert process.storage.get(LEASE_FILE) == sparks
    assert lock_of(process).acquire(2)


def test_a_commit_recorded_in_the_lock_is_finished_by_the_next_holder(world, table):
    sleeper, seen = Process(world, "sleeper"), []
    on_call(sleeper, is_completion, lambda: sleeper.pause(100))

    def other(process):
        opened(process).upsert(batch(order("k", 1), order("other", 1)))
        seen.append(state(table))

    sleeper.start(lambda process: opened(process).upsert(batch(order("k", 2))))
    Process(world, "other").start(other, 5)
    world.run()
    assert seen == [state(table)] == [[("a", 3), ("k", 2), ("other", 1)]]


def test_a_holder_that_lost_the_lock_before_its_commit_point_checks_again(world, table):
    sleeper = Process(world, "sleeper")

    def after_the_last_check(verb, path):
        wrote = any(is_data(*call[1:]) for call in world.trace)
        return wrote and verb == "replace_if_match" and world.trace[-1][2].endswith("hoodie.properties")

    on_call(sleeper, after_the_last_check, lambda: sleeper.pause(100))
    sleeper.start(lambda process: opened(process).upsert(batch(order("k", 2))))
    Process(world, "other").start(lambda process: opened(process).upsert(batch(order("k", 1))), 5)
    world.run()
    assert (sleeper.silenced, state(table)) == (1, [("a", 3), ("k", 2)])


@pytest.mark.parametrize(("wait", "rolled_back"), [(Process.sleep, 0), (Process.pause, 1)], ids=["slow", "silent"])
def test_only_a_silent_write_is_rolled_back_and_it_then_writes_again(world, table, wait, rolled_back):
    writer, reports = Process(world, "writer"), []
    on_call(writer, is_data, lambda: wait(writer, 100), after=True)
    writer.start(lambda process: opened(process).upsert(batch(order("a", 4))))
    Process(world, "services").start(lambda process: reports.append(opened(process).maintenance.rollback()), 50)
    world.run()
    assert (len(reports[0].rolled_back), len(reports[0].live)) == (rolled_back, 1 - rolled_back)
    assert state(table) == [("a", 4)]


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(("wait", "loser"), [(Process.sleep, "second"), (Process.pause, "first")])
def test_two_runs_of_one_compaction_commit_once(world, table, wait, loser, after):
    first, stopped = Process(world, "first"), []
    on_call(first, is_data, lambda: wait(first, 100), after)

    def compact(process):
        try:
            opened(process).maintenance.compact()
        except lw.RetryableError:
            stopped.append(process.name)

    first.start(compact)
    Process(world, "second").start(compact, 2)
    world.run()
    compaction = table.history()[-1]
    assert (stopped, len(table.history()), compaction.state) == ([loser], 4, "completed")
    assert state(table, view="read_optimized") == [("a", 3)]
    assert len([path for path in world.objects if compaction.requested in path and "/timeline/" not in path]) == 1


def test_a_commit_whose_outcome_cannot_be_learnt_is_reported_as_unknown(world, table):
    process = Process(world, "cut off")

    def cut_off(*_):
        raise lw.StorageError("No route to the store.")

    def from_now_on():
        process.call = cut_off
        cut_off()

    on_call(process, is_completion, from_now_on)
    with pytest.raises(lw.CommitUnknownError, match="lakewright rollback"):
        opened(process).upsert(batch(order("a", 4)))
    assert table.maintenance.rollback().rolled_back == ()
    assert state(table) == [("a", 4)]


def test_an_upload_that_lands_after_a_first_write_failed_is_invisible_and_cleaned(world):
    process, late = Process(world, "writer"), {}
    table = lw.Table.create(process.storage, ORDERS, key="id", clock=process)

    def time_out():
        late.update({path: stored for path, stored in world.objects.items() if is_data("create", path)})
        raise lw.StorageError("The request timed out.")

    on_call(process, is_data, time_out, after=True)
    with pytest.raises(lw.StorageError):
        table.upsert(batch(order("a", 1)))
    table.upsert(batch(order("a", 2)))
    ghosts = [path for path in late if path.endswith(".parquet")]
    world.objects.update(late)
    assert (len(ghosts), state(table)) == (1, [("a", 2)])
    table.maintenance.clean()
    assert ghosts[0] not in world.objects


@pytest.mark.parametrize("of", ["a dead compaction", "a completed commit"])
def test_a_rollback_that_another_engine_planned_deletes_no_live_file(world, table, of):
    if of == "a dead compaction":
        with pytest.raises(ZeroDivisionError):
            table.maintenance.compact(before_commit=lambda: 1 / 0)
    target = table.history()[-1]
    plan = {"instantToRollback": {"commitTime": target.requested, "action": target.action}, "RollbackRequests": []}
    planned = f".hoodie/timeline/{int(target.requested) + 5}.rollback.requested"
    Process(world, "spark").storage.touch(planned, records.encode(records.ROLLBACK_PLAN, plan))
    table.maintenance.compact()
    table.maintenance.clean()
    assert state(table, view="read_optimized") == [("a", 3)]
    assert {instant.state for instant in table.history()} == {"completed"}


def test_a_commit_that_was_archived_before_its_writer_woke_is_not_taken_back(world):
    writer, other = Process(world, "writer"), Process(world, "other")
    table = lw.Table.create(other.storage, ORDERS, key="id", type="merge_on_read", small_file_limit=0, clock=other)

    def archive_and_fail():
        world.time += 100
        table.upsert(batch(order("b", 1)))
        first, folder = table.history()[0], ".hoodie/timeline"
        entry = {"instantTime": first.requested, "completionTime": first.completed, "action": first.action}
        entry |= {"metadata": other.storage.get(f"{folder}/{DIALECTS[9].file_name(first)}"), "plan": b"", "version": 1}
        name = f"{first.requested}_{first.requested}_0.parquet"
        with other.storage.create(f"{folder}/history/{name}") as sink:
            pq.write_table(pa.Table.from_pylist([entry]), sink)
        files = [{"fileName": name, "fileLen": len(other.storage.get(f"{folder}/history/{name}"))}]
        other.storage.touch(f"{folder}/history/manifest_1", json.dumps({"files": files}).encode())
        other.storage.touch(f"{folder}/history/_version_", b"1")
        for path in [path for path in world.objects if path.startswith(f"{folder}/{first.requested}")]:
            other.storage.delete(path)
        raise lw.StorageError("The connection was reset.")

    on_call(writer, is_completion, archive_and_fail, after=True)
    commit = opened(writer).upsert(batch(order("a", 1)))
    assert commit not in table.history()
    assert state(table) == [("a", 1), ("b", 1)]


def test_many_dead_writes_are_rolled_back_in_one_run(world, table):
    dead = [str(int(table.history()[-1].completed) + number) for number in range(1, 26)]
    for time in dead:
        Process(world, "spark").storage.touch(f".hoodie/timeline/{time}.deltacommit.requested")
    world.time += 601
    assert table.maintenance.rollback().rolled_back == tuple(dead)
    assert {instant.state for instant in table.history()} == {"completed"}
