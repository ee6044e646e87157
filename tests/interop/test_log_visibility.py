"""Spark misses a log that follows an uncommitted base file in its group, so no commit may leave one there."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.execution.threads import Executor
from lakewright.format.file_names import DataFileName
from tests.execution.doubling import Doubling
from tests.support.faults import Intercepted, is_data_file, once, run_and_kill_before_commit
from tests.support.foreign import foreign_table
from tests.support.tables import batch, create_orders, order, state

COLUMNS = pa.schema({"id": pa.int64(), "seq": pa.int64(), "value": pa.string()})
ONE_BUCKET = {"hoodie.index.type": "BUCKET", "hoodie.bucket.index.num.buckets": 1}
CHANGE_THE_UNORDERED_ROW = "import pyarrow; table.upsert(pyarrow.table({'id': [1], 'seq': [5], 'value': ['dead']}))"


def change(id, seq):
    return pa.table({"id": [id], "seq": [seq], "value": ["changed"]}, COLUMNS)


def log_counts(table):
    return [len(each.logs) for each in table.file_slices()]


@contextmanager
def paused_at_its_first_file(table, work):
    """Gives the function that lets `work` go on, and waits for its end."""
    arrived, released = threading.Event(), threading.Event()
    pause = once(is_data_file, lambda: (arrived.set(), released.wait(60)))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(work, lw.Table.open(Intercepted(table.location, pause)))
        assert arrived.wait(60)
        try:
            yield lambda: (released.set(), running.result())
        finally:
            released.set()


@pytest.fixture(params=["large", "bucket"])
def unordered(request, tmp_path):
    """A file that writers log to whatever is pending, and that a change of its row 1 rewrites all the same."""
    is_large = request.param == "large"
    value = random.Random(0).randbytes(9 * 2**20 if is_large else 1).hex()
    rows = [{"id": 1, "seq": None, "value": "stored"}, {"id": 2, "seq": 1, "value": value}]
    file_id = "f1e2d3c4" if is_large else "00000000"  # adopting takes a number there for a bucket's
    path = foreign_table(tmp_path, COLUMNS, [(str(row["id"]), "", row, file_id) for row in rows])
    lw.adopt(path, options={} if is_large else ONE_BUCKET)
    return lw.Table.open(path)


def test_a_large_file_or_a_bucket_beside_a_dead_writes_base_file(unordered):
    run_and_kill_before_commit(unordered, CHANGE_THE_UNORDERED_ROW)
    unordered.upsert(change(2, 2))
    assert (state(unordered), log_counts(unordered)) == ([(1, None), (2, 2)], [0])
    unordered.upsert(change(2, 3))
    assert (state(unordered), log_counts(unordered)) == ([(1, None), (2, 3)], [1])


@pytest.mark.parametrize("unordered", ["large"], indirect=True)
def test_a_load_that_began_without_the_lock_rewrites_no_large_file(unordered):
    created, logged, race = [], [], once(is_data_file, lambda: unordered.upsert(change(3, 1)))
    storage = Intercepted(unordered.location, lambda *call: (race(*call), is_data_file(*call) and created.append(call)))
    loader = lw.Table.open(storage, memory_budget=2**17)
    loader.upsert(change(3, 2))  # it loses a race, and so holds the lock for its next write
    created.clear()

    def batches():
        yield from pa.table([range(10, 6000), [1] * 5990, ["new"] * 5990], COLUMNS).to_batches(500)
        logged.append(unordered.upsert(change(2, 2)).requested)
        yield from change(1, 5).to_batches()

    loader.bulk_insert(pa.RecordBatchReader.from_batches(COLUMNS, batches()))

    rewrites = [DataFileName.parse(path).instant for _, path in created if path.startswith("f1e2d3c4")]
    assert min(rewrites) > logged[0]
    assert state(unordered, where="id < 10") == [(1, 5), (2, 2), (3, 2)]


def test_a_large_file_or_a_bucket_beside_a_write_that_died_meanwhile(unordered):
    dies = once(is_data_file, lambda: run_and_kill_before_commit(unordered, CHANGE_THE_UNORDERED_ROW))
    lw.Table.open(Intercepted(unordered.location, dies)).upsert(change(2, 2))
    assert (state(unordered), log_counts(unordered)) == ([(1, None), (2, 2)], [0])


def test_a_large_file_or_a_bucket_takes_a_log_beside_a_dead_write_that_only_logged(unordered):
    run_and_kill_before_commit(unordered, CHANGE_THE_UNORDERED_ROW.replace("[1]", "[2]"))
    unordered.upsert(change(2, 2))
    assert (state(unordered), log_counts(unordered)) == ([(1, None), (2, 2)], [1])


def test_nobody_can_commit_while_a_large_file_or_a_bucket_is_rewritten(unordered):
    lock, was_free = Intercepted(unordered.location).table_lock(None, None), []

    def try_the_lock(method, path):
        if is_data_file(method, path):
            was_free.append(lock.acquire(timeout=0))
            if was_free[-1]:
                lock.release()

    lw.Table.open(Intercepted(unordered.location, try_the_lock)).upsert(change(1, 1))
    assert (was_free, state(unordered), log_counts(unordered)) == ([False], [(1, 1), (2, 1)], [0])
    assert {instant.state for instant in unordered.history()} == {"completed"}


def test_no_log_is_committed_behind_a_dead_writes_base_file(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1)))
    run_and_kill_before_commit(table, "table.upsert(batch(order('new', 1)))")
    table.upsert(batch(order("a", 2)))
    assert (state(table), [each.logs for each in table.file_slices()]) == ([("a", 2)], [()])
    table.upsert(batch(order("a", 3)))
    assert (state(table), [len(each.logs) for each in table.file_slices()]) == ([("a", 3)], [1])


def test_no_log_is_committed_behind_the_base_file_of_a_write_that_began_meanwhile(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1)))
    dies = once(is_data_file, lambda: run_and_kill_before_commit(table, "table.upsert(batch(order('a', 3)))"))
    lw.Table.open(Intercepted(table.location, dies)).upsert(batch(order("a", 2)))
    assert (state(table), [each.logs for each in table.file_slices()]) == ([("a", 2)], [()])


def test_a_rewrite_that_needs_the_lock_never_goes_to_a_worker(unordered):
    cluster = Doubling()
    unordered = lw.Table.open(unordered.location, executor=Executor(cluster=cluster))
    unordered.upsert(change(1, 1))
    assert (cluster.sent, state(unordered), log_counts(unordered)) == ([], [(1, 1), (2, 1)], [0])


def test_a_file_that_was_compacted_meanwhile_and_then_rewritten_by_a_dead_write(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1)))
    table.upsert(batch(order("a", 2)))
    with paused_at_its_first_file(table, lambda handle: handle.maintenance.compact()) as finish:

        def meanwhile():
            finish()
            run_and_kill_before_commit(table, "table.upsert(batch(order('a', 9)))")

        lw.Table.open(Intercepted(table.location, once(is_data_file, meanwhile))).upsert(batch(order("a", 3)))
    assert (state(table), log_counts(table)) == ([("a", 3)], [0])


def test_a_file_that_was_small_when_a_pending_write_began(tmp_path):
    table = lw.Table.create(tmp_path / "t", COLUMNS, key="id", ordering="seq", type="merge_on_read")
    table.upsert(change(1, 1))
    large = pa.table({"id": [2], "seq": [1], "value": [random.Random(0).randbytes(9 * 2**20).hex()]})
    with (
        paused_at_its_first_file(table, lambda handle: handle.upsert(large)) as finish_growing,
        paused_at_its_first_file(table, lambda handle: handle.upsert(change(1, 3))) as finish_rewriting,
    ):
        finish_growing()
        table.upsert(change(1, 2))
        assert (state(table), log_counts(table)) == ([(1, 2), (2, 1)], [0])
        finish_rewriting()
    assert state(table) == [(1, 3), (2, 1)]


def test_a_base_file_that_arrived_after_its_write_was_taken_back(tmp_path):
    table, late = create_orders(tmp_path), []
    table.upsert(batch(order("a", 1)))

    def time_out(method, path):
        if is_data_file(method, path):
            late.append(path)
            raise lw.StorageError("timed out")

    with pytest.raises(lw.StorageError):
        lw.Table.open(Intercepted(table.location, time_out)).upsert(batch(order("new", 1)))
    shutil.copy(Path(table.location, table.file_slices()[0].base.path), Path(table.location, late[0]))

    table.upsert(batch(order("a", 2)))
    assert (state(table), log_counts(table)) == ([("a", 2)], [0])


def test_a_write_that_a_restore_discarded_may_still_be_rewriting(tmp_path):
    table = create_orders(tmp_path)
    first = table.upsert(batch(order("a", 1)))
    table.maintenance.savepoint(first.requested)
    with paused_at_its_first_file(table, lambda handle: handle.upsert(batch(order("new", 1)))) as finish:
        table.maintenance.restore(first.requested)
        table.upsert(batch(order("a", 2)))
        assert log_counts(table) == [0]
        finish()
    assert state(table) == [("a", 2), ("new", 1)]
